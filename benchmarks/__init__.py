"""Benchmarks of Hearsay and other recommender libraries on public data."""

from configs import set_environment_defaults

set_environment_defaults()  # Before any submodule imports TensorFlow.
