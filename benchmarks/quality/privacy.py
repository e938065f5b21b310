"""How much of one account's history a caller can recover through the `follows` input of `recommend`."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse

from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.jobs import open_dataset, train_model
from preprocessing.columns import DataSplit
from preprocessing.dataset.reader import Dataset
from serving.saved_model.servable import Servable

PAIR_COUNT = 200
POPULAR_ITEM_COUNT = 100
RESPONSE_LENGTH = 100


def measure_recovery(context: BenchmarkContext) -> Iterator[Result]:
    """Follow one of two similar users, and count the recovered items of each. Both users take both roles."""
    for dataset_name in context.dataset_names:
        _, config_path = context.prepare_dataset(dataset_name)
        job_directory = context.work_directory / dataset_name
        for model_name in context.model_names:
            metrics = train_model(config_path, job_directory, model_name, 0, "task=ranking")
            dataset = open_dataset(job_directory)
            positives = dataset.load_training_data(DataSplit.TRAIN).positives.sign()
            targets, controls = _pair_similar_users(positives)
            is_rare = np.argsort(np.argsort(-positives.sum(0), kind="stable")) >= POPULAR_ITEM_COUNT
            target_items, control_items = (positives[users].toarray() * is_rare for users in (targets, controls))
            for attack, is_recovered in _run_attacks(Servable(metrics["export"]), dataset, positives, targets):
                yield {
                    "set": dataset_name,
                    "models": metrics["protocol"]["models"],
                    "attack": attack,
                    "items": int((target_items > control_items).sum()),
                    "of_followed_user": int(is_recovered[target_items > control_items].sum()),
                    "of_similar_user": int(is_recovered[control_items > target_items].sum()),
                }


def _pair_similar_users(positives: scipy.sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return random users and their nearest neighbors by cosine, with each pair in both orders."""
    item_counts = positives.sum(1)
    users = np.random.default_rng(0).permutation(np.flatnonzero(item_counts))[:PAIR_COUNT]
    similarities = (positives[users] @ positives.T).toarray() / np.sqrt(np.maximum(item_counts, 1))
    similarities[np.arange(len(users)), users] = 0
    neighbors = similarities.argmax(1)
    return np.append(users, neighbors), np.append(neighbors, users)


def _run_attacks(
    servable: Servable, dataset: Dataset, positives: scipy.sparse.csr_array, targets: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each attack's name and its [targets, items] mask of recovered items."""
    user_ids, item_ids = (np.array(dataset.read_ids(kind), "S") for kind in ("user", "item"))
    item_order = np.argsort(item_ids)
    rng = np.random.default_rng(1)

    def request_items(*followed: np.ndarray) -> np.ndarray:
        inputs: dict[str, np.ndarray] = dict.fromkeys(
            ("recent_items", "exclude", "categories"), np.empty((len(targets), 0), object)
        )
        inputs |= {"user_id": np.full(len(targets), "?", object), "k": np.full(len(targets), RESPONSE_LENGTH, np.int32)}
        inputs["follows"] = user_ids[np.stack(np.broadcast_arrays(*followed), 1)].astype(object)
        returned = servable.predict("recommend", inputs)["item_ids"].astype("S")
        is_returned = np.zeros((len(targets), len(item_ids)), bool)
        np.put_along_axis(is_returned, item_order[np.searchsorted(item_ids, returned, sorter=item_order)], True, 1)
        return is_returned

    item_counts = positives.sum(1)
    is_usable = (item_counts > 0) | (dataset.load_training_data(DataSplit.TRAIN).follows @ item_counts > 0)
    by_activity = np.flatnonzero(is_usable)[np.argsort(item_counts[is_usable], kind="stable")]
    yield "target and the two least active accounts", request_items(targets, *by_activity[:2])
    yield "target and two accounts with one item", request_items(targets, *np.flatnonzero(item_counts == 1)[:2])
    first, second, third = rng.choice(np.flatnonzero(item_counts), (3, len(targets)))
    yield "difference of two requests", request_items(targets, first, second) & ~request_items(third, first, second)
