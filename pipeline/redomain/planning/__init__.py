"""Builds the job graph from settings and table specifications."""
