"""Builds the module that is exported from a fitted ranker."""
