# HTCL's Figure 1, with a labeller's actual output instead of the schematic.
title: Shape is the class, and colour varies
draw: toy
