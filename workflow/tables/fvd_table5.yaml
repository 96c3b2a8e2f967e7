# FVD's Table 5. A `new_share` below 1 makes the memory bank a moving average.
title: FVD and its alternatives
protocol: fvd
rows:
  - erm
  - disetg
  - {method: feataug, name: moving average, settings: {stage2.feataug.new_share: 0.5}}
  - feataug
  - {method: fvd, name: moving average, settings: {stage2.fvd.new_share: 0.5}}
  - fvd
published: fvd_table5
