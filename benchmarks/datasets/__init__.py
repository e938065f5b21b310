"""Public and synthetic datasets, as files that Hearsay and its peers can read."""
