"""Readers that locate input files, detect their format and stream them as validated Arrow batches."""
