"""Tests of model configs, version policies and multi-model serving."""
