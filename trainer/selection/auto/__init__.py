"""The `auto` selector: trains candidate models and combines the useful ones into an ensemble."""
