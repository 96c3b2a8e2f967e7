# FVD's Table 1.
title: FVD and its baselines, on each backbone
protocol: fvd
rows:
  - {method: erm, name: backbone, sweep: {train.backbone: [alexnet, resnet18, resnet50]}}
  - {method: jigen, name: backbone, sweep: {train.backbone: [alexnet, resnet18]}}
  - {method: mmld, name: backbone, sweep: {train.backbone: [alexnet, resnet18]}}
  - {method: fvd, name: backbone, sweep: {train.backbone: [alexnet, resnet18, resnet50]}}
demo_rows:
  - {method: erm, name: backbone, sweep: {train.backbone: [small_cnn, digits_cnn]}}
  - {method: fvd, name: backbone, sweep: {train.backbone: [small_cnn, digits_cnn]}}
published: fvd_table1
