"""File system, CSV and logging helpers."""
