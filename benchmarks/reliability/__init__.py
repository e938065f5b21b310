"""Benchmarks of recovery from faults, and of long-running servers."""
