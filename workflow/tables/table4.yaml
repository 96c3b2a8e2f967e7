# HTCL's Table 4, extended with the labellers `style` and `random`.
title: Accuracy on each unseen domain, with the given and with new domain labels
rows: [
  erm+given,
  groupdro+given, groupdro, groupdro+style, groupdro+random,
  coral+given, coral, coral+style, coral+random,
  mmd+given, mmd, mmd+style, mmd+random,
  mtl+given, mtl, mtl+style, mtl+random,
]
labeller: htcl
compare_with: given
published: table4
