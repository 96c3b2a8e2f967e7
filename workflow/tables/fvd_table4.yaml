# FVD's Table 4.
title: FVD and its baselines
data: [digits_dg]
protocol: fvd
rows: [erm, jigen, fvd]
demo_rows: [erm, fvd]
published: fvd_table4
