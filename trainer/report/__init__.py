"""Renders results as a self-contained HTML page and as console text."""
