# Where domain labels pay: each class mostly comes from one hidden domain.
title: Accuracy where a shortcut fails
data: [pacs]
draws_shortcut: true
group_metrics: true
settings: {seeds: [0, 1, 2]}
rows: [
  erm, recommended,
  groupdro+shortcut, groupdro+xrm, groupdro+htcl, groupdro+eiil, groupdro+random, groupdro+oracle,
  coral+shortcut, coral+xrm, coral+htcl, coral+eiil, coral+random, coral+oracle,
  mmd+shortcut, mmd+xrm, mmd+htcl, mmd+eiil, mmd+random, mmd+oracle,
  mtl+shortcut, mtl+xrm, mtl+htcl, mtl+eiil, mtl+random, mtl+oracle,
  htcl+shortcut, htcl+xrm, htcl+htcl, htcl+eiil, htcl+random, htcl+oracle,
  logit_adjustment+shortcut, logit_adjustment+xrm, logit_adjustment+htcl,
  logit_adjustment+eiil, logit_adjustment+random, logit_adjustment+oracle,
  group_balance+shortcut, group_balance+xrm, group_balance+htcl,
  group_balance+eiil, group_balance+random, group_balance+oracle,
  dfr+shortcut, dfr+xrm, dfr+htcl, dfr+eiil, dfr+random, dfr+oracle,
]
demo_rows: [erm, recommended]
