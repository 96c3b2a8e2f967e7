# FVD's Figure 3.
title: Features of the sources and of the unseen domain
protocol: fvd
rows: [erm, fvd]
draw: model_features
