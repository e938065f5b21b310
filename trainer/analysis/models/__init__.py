"""Analyses of individual models, registered by model name."""
