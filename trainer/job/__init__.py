"""The training job, from input tables to a published version, and the comparison of several jobs."""
