"""Tests of the Beam pipeline and the split."""
