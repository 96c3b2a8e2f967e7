# FVD's Table 2.
title: FVD and its baselines
data: [vlcs]
protocol: fvd
rows: [erm, jigen, mmld, fvd]
demo_rows: [erm, fvd]
published: fvd_table2
