"""Shared code for running jobs, generating load and summarizing results."""
