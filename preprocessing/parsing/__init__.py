"""Parsers that convert raw Arrow columns to IDs, numbers, timestamps and words."""
