# A frozen backbone, whose features are cached. Only an adapter and the head train, in seconds.
methods: [erm, groupdro, coral, mmd, mtl, fvd, htcl, htcl+style, recommended]
train:
  backbone: vit_small_patch14_dinov2.lvd142m
  image_size: 112
  freeze_backbone: true
  steps: 300
  lr: 1e-3
  weight_decay: 1e-3
  validate_every: 0.1
stage1:
  htcl: {backbone: vit_small_patch14_dinov2.lvd142m, pretrain_epochs: 1, round_epochs: 1}
  eiil: {backbone: vit_small_patch14_dinov2.lvd142m, epochs: 1}
stage2:
  recommended: {head_images: 10000}
