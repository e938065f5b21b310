"""Benchmarks of accuracy and privacy."""
