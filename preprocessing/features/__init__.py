"""Features derived from training data, and their caches."""
