"""Keras layers and tensor operations that several models share."""
