# Tests three explanations of FVD's published gain. Copy it to custom/, and pass --tables fvd_checks.
title: FVD and plain training, with choices that the paper leaves open
protocol: fvd
rows:
  - {method: erm, settings: {train.keep_snapshots: true}}
  - {method: fvd, settings: {train.keep_snapshots: true}}
  - {method: erm, name: slow backbone, settings: &slow {train.lr: 0.001, train.head_lr_factor: 10}}
  - {method: fvd, name: slow backbone λ, settings: *slow, sweep: {stage2.fvd.weight: [0.1, 1, 2]}}
  - {method: erm, name: BatchNorm per source, settings: {train.batchnorm_per_domain: true}}
  - {method: fvd, name: BatchNorm per source, settings: {train.batchnorm_per_domain: true}}
