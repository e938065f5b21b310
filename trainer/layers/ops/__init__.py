"""Tensor operations that have no weights."""
