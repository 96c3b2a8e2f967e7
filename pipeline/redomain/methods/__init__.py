"""Stage 2 training objectives, one per module."""
