"""The last steps of the pipeline, which write each bucket's records and then the manifest."""
