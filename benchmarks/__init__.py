"""Speed and memory benchmarks, as ratios within one run. See docs/speed.md for the results."""
