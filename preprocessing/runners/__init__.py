"""Runs Beam pipelines locally, on Dask or on a remote runner."""
