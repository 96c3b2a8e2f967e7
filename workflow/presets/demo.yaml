# Embedded digits in four styles and a small network: no download, minutes on 2 cores.
data: demo
methods: [erm, fvd, htcl, htcl+style]
seeds: [0, 1]
train:
  backbone: small_cnn
  image_size: 24
  freeze_batchnorm: false
  steps: 100
  lr: 3e-3
  validate_every: 0.1
  augment: {crop_scale: 0.8, flip: false}
stage1:
  htcl: {backbone: small_cnn, pretrain_epochs: 2, round_epochs: 1}
  eiil: {backbone: small_cnn}
  ipirm: {backbone: small_cnn}
  kerhrm: {backbone: small_cnn}
  mmld: {backbone: small_cnn}
  shortcut: {backbone: small_cnn}
  xrm: {backbone: small_cnn}
  style: {backbone: small_cnn}
compute:
  threads: 1
