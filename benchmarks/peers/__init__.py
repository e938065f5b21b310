"""Other libraries, each run by a standalone script in its own virtual environment."""
