"""Keeps the checkpoint directory names of earlier releases valid."""

from configs.job import TrainConfig

TRAIN_KEYS_ADDED_SINCE_FIRST_RELEASE = {"mixed_precision", "graph", "subgraph_size", "memory_gb"}


def find_added_train_keys(train: TrainConfig) -> set[str]:
    """Return the newer `train` settings that belong in the training digest.

    A setting at its default value is left out, so that the digest equals that of a release without the setting.
    """
    return set(train.model_dump(include=TRAIN_KEYS_ADDED_SINCE_FIRST_RELEASE, exclude_defaults=True))
