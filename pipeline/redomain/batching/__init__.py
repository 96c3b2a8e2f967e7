"""Samples, augments and uploads batches of cached images."""
