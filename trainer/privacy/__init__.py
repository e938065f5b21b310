"""Rules that keep the activity of a single followed account out of responses."""
