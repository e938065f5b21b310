"""Tests of `trainer.report` and `trainer.analysis`."""
