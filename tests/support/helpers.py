"""Builders of datasets, models, jobs and exports for tests."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from configs.job import TrainConfig
from configs.loading import load_config
from configs.models import ModelSettings, get_settings_class
from configs.tasks import Task
from preprocessing.columns import DataSplit
from preprocessing.dataset.reader import Dataset
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import FeatureCache
from preprocessing.pipeline.build import ensure_dataset
from serving.saved_model.servable import Servable
from serving.scoring.catalog import Catalog
from serving.scoring.query import Query
from serving.scoring.scorer import Scorer
from serving.scoring.scorers.two_stage import TwoStageScorer
from trainer.job.runner import run_job
from trainer.models import get_model_class
from trainer.training.trainer import Trainer


def write_config(directory: Path, files: dict[str, str | bytes], **data: Any) -> Path:
    for name, content in files.items():
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    (directory / "input.yaml").write_text(json.dumps({"data": data}))
    return directory / "input.yaml"


def build_dataset(config: Path, *overrides: str) -> Dataset:
    return ensure_dataset(load_config(str(config), overrides).data, tempfile.mkdtemp(dir=config.parent))


def build_dataset_from_files(directory: Path, files: dict[str, str | bytes], **data: Any) -> Dataset:
    return build_dataset(write_config(directory, files, **data))


def read_pairs(dataset: Dataset, split: DataSplit) -> set[tuple[str, str]]:
    rows = dataset.read_interactions(split)
    users, items = dataset.read_ids("user"), dataset.read_ids("item")
    return {(users[user], items[item]) for user, item in zip(rows["user"], rows["item"], strict=True)}


def make_settings(name: str, **settings: Any) -> ModelSettings:
    return get_settings_class(name)(**settings)


def make_model(dataset: Dataset, name: str, task: Task = Task.RANKING, **settings: Any) -> Any:
    data = load_training_data(dataset, name, task)
    return get_model_class(name).from_data(make_settings(name, **settings), data, 0, FeatureCache.from_dataset(dataset))


def load_training_data(dataset: Dataset, name: str, task: Task = Task.RANKING) -> TrainingData:
    return dataset.load_training_data(DataSplit.TRAIN, task, get_model_class(name).embeds_new_items)


def make_trainer(directory: Path, **train: Any) -> Trainer:
    return Trainer(TrainConfig(**train), str(directory / "checkpoints"), str(directory / "tensorboard"))


def compute_dense_scores(scorer: Scorer, shape: tuple[int, int]) -> np.ndarray:
    """Return the [users, items] scores of `scorer`, or of its retriever if it has two stages."""
    query = Query.from_users(np.arange(shape[0], dtype=np.int32))
    retriever = scorer.retriever if isinstance(scorer, TwoStageScorer) else scorer
    return retriever.score_items(query, Catalog.from_shape(shape)).numpy()[:, : shape[1]]


def run_training(config, job_dir, *overrides):
    result = run_job(load_config(str(config), overrides), str(job_dir))
    return result.version_directory, result.metrics


def request_top_items(version, users):
    response = Servable(version).predict("serving_default", {"user_id": np.array(users, object)})
    return [[item.decode() for item in row] for row in response["item_ids"]]


class Export:
    """Calls an exported version's signatures with Python lists, and decodes the string outputs."""

    def __init__(self, version, dataset):
        self.version, self.dataset, self.servable = version, dataset, Servable(version)
        self.users, self.items = (np.array(dataset.read_ids(kind), object) for kind in ("user", "item"))

    def __call__(self, signature, **inputs):
        arrays = {name: np.array(values, np.int32 if name == "k" else object) for name, values in inputs.items()}
        outputs = self.servable.predict(signature, arrays)
        decode = np.frompyfunc(bytes.decode, 1, 1)
        return {name: decode(values) if values.dtype == object else values for name, values in outputs.items()}

    def request_recommendations(self, user, k, **lists):
        lists = {name: [list(lists.get(name, []))] for name in ("recent_items", "follows", "exclude", "categories")}
        return {name: values[0] for name, values in self("recommend", user_id=[user], k=[k], **lists).items()}

    def recommend(self, user, k, **lists):
        return [item for item in self.request_recommendations(user, k, **lists)["item_ids"] if item]
