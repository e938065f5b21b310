"""Runs one fit directly, without a job, for tests of the training loop."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tf_keras as keras

from preprocessing.dataset.reader import Dataset
from preprocessing.features.cache import FeatureCache
from tests.support.helpers import compute_dense_scores, load_training_data, make_settings, make_trainer
from trainer.checkpointing.history import History
from trainer.training.trainer import Validator


def fit_model(
    dataset: Dataset,
    directory: Path,
    name: str,
    epochs: int,
    validator: Validator | None = None,
    settings: dict[str, Any] | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    **train: Any,
) -> tuple[History, np.ndarray]:
    """Fit the model `name`, resuming from `directory`, and return its history and [users, items] scores."""
    trainer = dataclasses.replace(
        make_trainer(directory, **train), feature_cache=FeatureCache.from_dataset(dataset), callbacks=callbacks
    )
    data = load_training_data(dataset, name)
    result = trainer.fit("fit", make_settings(name, **settings or {}), data, epochs, validator)
    return result.history, compute_dense_scores(result.scorer, (dataset.num_users, dataset.num_items))
