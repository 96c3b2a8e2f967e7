# FVD's protocol (§4.2 and §4.3). docs/papers.md lists what the paper leaves unspecified.
seeds: [0, 1, 2, 3, 4]
split:
  rule: official
  val_share: 0.1  # used if the dataset has no official split lists
train:
  backbone: resnet18
  freeze_batchnorm: false
  epochs: 40
  batch_size: 32
  batch_per_domain: true
  class_subsets: false
  optimizer: sgd
  lr: 0.01
  lr_decay_at: [0.75]
  weight_decay: 5e-4
  selection: best
  validate_every: 0.025
  augment: {crop_scale: 0.8, jitter: 0.4}
for:
  vlcs:
    split: {rule: stratified, val_share: 0.3}
    train: {backbone: alexnet}
  digits_dg:
    train:
      backbone: digits_cnn
      image_size: 32
      epochs: 50
      batch_size: 128
      batch_per_domain: false
      lr: 0.05
      lr_decay_at: [0.4, 0.8]
      selection: last
      validate_every: 0.02
      augment: {crop_scale: 1, flip: false, jitter: 0, grayscale: 0}
    stage2:
      fvd: {warm_up: 0.1}
