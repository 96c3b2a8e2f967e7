"""Commands that act on a workflow directory or render its results."""
