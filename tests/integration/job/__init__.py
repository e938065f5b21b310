"""Tests of `trainer.job` and of the training commands."""
