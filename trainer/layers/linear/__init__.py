"""Closed-form and least-squares solvers for linear models."""
