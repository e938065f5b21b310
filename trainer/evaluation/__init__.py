"""Metrics on held-out data, and the checks that a model must pass before publication."""
