"""Models that embed a heterogeneous network of users, items, tags and words."""
