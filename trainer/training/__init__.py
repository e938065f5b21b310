"""The training loop, with its input pipeline, callbacks and distribution."""
