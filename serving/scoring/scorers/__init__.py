"""The built-in implementations of the `Scorer` protocol."""
