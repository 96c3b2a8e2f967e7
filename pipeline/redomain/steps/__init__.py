"""The pipeline's steps. Each is a Python function and a command."""
