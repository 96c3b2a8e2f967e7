# HTCL's settings, scaled down so that a run takes minutes on a CPU.
methods: [erm, groupdro, coral, mmd, mtl, fvd, htcl, htcl+style, recommended]
train:
  backbone: resnet18
  image_size: 112
  steps: 400
  validate_every: 0.05
stage1:
  htcl: {pretrain_epochs: 1, round_epochs: 1}
  eiil: {epochs: 1}
stage2:
  recommended: {lr_factor: 3}
for:
  digits_dg:
    train: {augment: {flip: false}}
