"""Tests of settings and process setup."""
