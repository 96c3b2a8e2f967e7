# HTCL's Table 2, and two controls.
title: HTCL without each of its parts
rows:
  - erm
  - htcl+htcl
  - {method: htcl+given, name: without stage 1}
  - {method: htcl+kmeans, name: k-means for the generator}
  - method: htcl+htcl
    name: without the contrastive term
    settings: {stage2.htcl.contrastive_weight: 0}
  - {method: htcl+random, name: random domains}
compare_with: htcl
published: table2
