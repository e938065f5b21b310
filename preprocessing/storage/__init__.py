"""Atomic writes, locks and scratch files, on local disks and object stores."""
