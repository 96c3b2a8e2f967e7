# HTCL's Table 3: each competing labeller with its original kind of stage 2, then all with HTCL's.
title: Ways to divide the images, in and out of domain
rows: [
  erm,
  irm+eiil, irm+ipirm, irm+kerhrm, irm+random,
  htcl+htcl, htcl+eiil, htcl+ipirm, htcl+kerhrm, htcl+mmld, htcl+style, htcl+given, htcl+random,
]
in_domain: true
published: table3
