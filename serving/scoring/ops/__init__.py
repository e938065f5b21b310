"""Sparse and top-k operations, built only from ops that TF Serving has."""
