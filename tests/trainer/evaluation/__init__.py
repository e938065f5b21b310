"""Tests of metrics, batched ranking and tasks."""
