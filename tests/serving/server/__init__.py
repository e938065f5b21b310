"""Tests of the embedded server and its client."""
