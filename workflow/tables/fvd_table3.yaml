# FVD's Table 3.
title: FVD and its baselines
data: [office_home]
protocol: fvd
rows: [erm, jigen, rsc, fvd]
demo_rows: [erm, fvd]
published: fvd_table3
