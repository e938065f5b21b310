"""Encoders of item text and images."""
