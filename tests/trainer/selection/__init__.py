"""Tests of `trainer.selection`."""
