"""Collaborative filtering models, which learn from interactions alone."""
