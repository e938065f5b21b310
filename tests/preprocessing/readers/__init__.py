"""Tests of file formats and row validation."""
