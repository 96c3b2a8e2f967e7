# HTCL's Table 5.
title: HTCL's sensitivity to its settings
rows:
  - erm
  - {method: htcl+htcl, name: T1, sweep: {stage1.htcl.rounds: [1, 3, 5, 7, 9]}}
  - {method: htcl+htcl, name: λ1, sweep: {stage1.htcl.heterogeneity_weight: [0, 0.001, 0.01, 0.1, 1]}}
  - {method: htcl+htcl, name: λcont, sweep: {stage2.htcl.contrastive_weight: [0.5, 1, 1.5, 2, 2.5]}}
published: table5
