"""Scorers, the SavedModel export and the embedded server."""
