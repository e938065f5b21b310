"""Tests that run complete jobs and commands."""
