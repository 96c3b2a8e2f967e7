# FVD's Figure 5.
like: fvd_lambda
draw: sweep
