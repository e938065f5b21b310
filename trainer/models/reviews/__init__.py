"""Rating models that use review text, and their text-free baselines."""
