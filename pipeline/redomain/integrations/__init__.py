"""Interfaces for external Python code: datasets, loaded models and argument checks."""
