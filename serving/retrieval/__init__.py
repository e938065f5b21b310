"""Top-k recommendations, approximate search and explanations on top of a scorer."""
