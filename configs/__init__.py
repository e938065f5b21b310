"""Typed settings, their YAML form and the presets. This package never imports TensorFlow."""

import os

ENVIRONMENT_DEFAULTS = {
    "TF_USE_LEGACY_KERAS": "1",  # TF-GNN and Recommenders raise ImportError under Keras 3.
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GRPC_VERBOSITY": "NONE",
    "NVIDIA_TF32_OVERRIDE": "0",  # Scores measured on a GPU must match those served on a CPU.
    # Off by default on processors without AVX-512, where it still nearly doubles the speed of matrix products.
    "TF_ENABLE_ONEDNN_OPTS": "1",
}


def set_environment_defaults() -> None:
    """Set each variable of `ENVIRONMENT_DEFAULTS` that is unset. Call it before importing TensorFlow or gRPC.

    Commands call it, and so does importing `preprocessing` or `trainer`, which depend on TF-GNN. Importing `configs` or
    `serving` must not, because `serving.client` runs in the caller's process.
    """
    for name, value in ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
