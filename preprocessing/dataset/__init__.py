"""The stored dataset format, its reader, and the training data that models receive."""
