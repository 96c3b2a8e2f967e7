# HTCL's Figure 3.
title: The features from which each labeller made its domains
rows: [erm+eiil, erm+kerhrm, erm+htcl]
draw: labeller_features
