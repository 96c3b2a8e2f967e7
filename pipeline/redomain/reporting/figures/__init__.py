"""Draws the papers' figures with Matplotlib."""
