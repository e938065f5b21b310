"""Analyses of a trained model. Each returns typed results, which `trainer.report` renders."""
