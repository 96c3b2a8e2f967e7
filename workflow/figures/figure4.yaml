# HTCL's Figure 4.
like: table5
draw: sweep
