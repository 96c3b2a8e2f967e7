# The `recommended` method on the most accurate backbone that 2 cores can train in 15 minutes.
methods: [recommended]
seeds: [0]
split:
  val_share: 0.1
train:
  backbone: vit_base_patch14_dinov2.lvd142m
  image_size: 168
  steps: 320
  batch_size: 16
  class_subsets: false
  lr: 1e-5
  validate_every: 0.5  # so SWAD averages the second half of the run
  validation_images: 200
stage1:
  htcl: {pretrain_epochs: 1, round_epochs: 1}
  eiil: {epochs: 1}
for:
  digits_dg:
    train: {augment: {flip: false}}
