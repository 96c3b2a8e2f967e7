# The data for FVD's Figure 5.
title: FVD's sensitivity to λ
protocol: fvd
rows:
  - erm
  - {method: fvd, name: λ, sweep: {stage2.fvd.weight: [0, 0.1, 0.5, 1, 2]}}
published: fvd_lambda
