"""Tests of scorers and exported signatures."""
