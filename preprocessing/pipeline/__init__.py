"""The Beam pipeline that builds a dataset from input tables."""
