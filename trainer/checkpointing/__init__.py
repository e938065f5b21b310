"""Stored training state: checkpoints, transferable weights and selection records."""
