"""Propagation and attention over interaction graphs and knowledge graphs."""
