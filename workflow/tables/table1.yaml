# HTCL's Table 1, and two controls. The setting `methods` selects among its rows, or adds others.
title: Accuracy on each unseen domain
data: [pacs, vlcs, office_home, terra_incognita]
rows: [
  erm, irm, groupdro, mixup, mldg, coral, mmd, dann, cdann, mtl, sagnet, arm, vrex, rsc, cad,
  causirl_coral, causirl_mmd, htcl,
  fvd, htcl+style,
]
follows_methods: true
published: table1
