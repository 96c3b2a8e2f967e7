# FVD's Figure 4.
title: The images nearest to prototypes and to variations
protocol: fvd
rows: [fvd]
draw: neighbours
