"""Renders results as tables, HTML pages and figures."""
