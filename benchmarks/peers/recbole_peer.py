"""Times RecBole's training and full ranking. Usage, in its environment: `python recbole_peer.py RESULT < REQUEST`.

Request keys: `train`, `test` and optionally `validation` (TSV files with `user` and `item` columns), `model`, `epochs`,
and optionally `triples` and `links` (TSV files of a graph), `settings` (RecBole's keys), `max_steps` (truncates each
epoch) and `rank`.
"""

import json
import sys
import time
import types
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.data.dataloader import FullSortEvalDataLoader
from recbole.utils import get_model, get_trainer, init_seed

DATASET = "split"
TRIAL_USERS = 2048
TRIAL_USERS_PER_BATCH = (16, 64, 128, 256, 512, 2048)


def write_atomic_files(request: dict[str, Any]) -> list[str]:
    """Write the splits in RecBole's format to the working directory, and return their names."""
    # RecBole requires three splits. The test split can replace validation, because RecBole never masks target items.
    paths = {"train": request["train"], "valid": request.get("validation") or request["test"], "test": request["test"]}
    Path(DATASET).mkdir()
    for split, path in paths.items():
        pairs = pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False)[["user", "item"]]
        pairs.to_csv(
            f"{DATASET}/{DATASET}.{split}.inter", sep="\t", index=False, header=["user_id:token", "item_id:token"]
        )
    for key, suffix, columns in (
        ("triples", "kg", ["head", "relation", "tail"]),
        ("links", "link", ["item", "entity"]),
    ):
        if key in request:
            rows = pd.read_csv(request[key], sep="\t", dtype=str, keep_default_na=False)[columns]
            rows.to_csv(
                f"{DATASET}/{DATASET}.{suffix}", sep="\t", index=False, header=[f"{name}_id:token" for name in columns]
            )
    return list(paths)


def scatter_mean(src: Any, index: Any, dim_size: int, dim: int) -> Any:
    """Replace KGIN's only use of `torch_scatter`, which has no build for this PyTorch, by the same algorithm."""
    sums = src.new_zeros(dim_size, src.shape[1]).scatter_add_(dim, index[:, None].expand_as(src), src)
    return sums / torch.bincount(index, minlength=dim_size).clamp(min=1)[:, None]


def time_training(trainer: Any, batches: Any, epochs: int, max_steps: int | None) -> dict[str, Any]:
    """Time each epoch, extrapolating from `max_steps` if it is given."""
    seconds = []
    for epoch in range(epochs):
        start_time = time.perf_counter()
        # `fit` would add validation and checkpoints.
        trainer._train_epoch(islice(batches, max_steps) if max_steps else batches, epoch)
        seconds.append(time.perf_counter() - start_time)
    steps = min(max_steps or len(batches), len(batches))
    return {
        "epoch_seconds": [elapsed * len(batches) / steps for elapsed in seconds],
        "steps_per_epoch": len(batches),
        "steps_timed": steps,
    }


def time_evaluation(trainer: Any, pairs: Any, sampler: Any, batch_size: int) -> tuple[float, dict[str, float]]:
    trainer.config["eval_batch_size"] = batch_size
    batches = FullSortEvalDataLoader(trainer.config, pairs, sampler)
    start_time = time.perf_counter()
    metrics = trainer.evaluate(batches, load_best_model=False)
    return time.perf_counter() - start_time, {name: float(value) for name, value in metrics.items()}


def time_ranking(trainer: Any, test: Any) -> dict[str, Any]:
    """Time the ranking for all test users, at the batch size that is fastest on a sample."""
    pairs = test._dataset
    sampler = test._sampler
    sample_users = test.uid_list[:TRIAL_USERS]
    sample = pairs.copy(pairs.inter_feat[pairs.inter_feat[pairs.uid_field] <= sample_users[-1]])
    # RecBole's batch size counts user-item pairs, so its default scores one or two users at a time.
    default_size = trainer.config["eval_batch_size"]
    sizes = [default_size, *(users * pairs.item_num for users in TRIAL_USERS_PER_BATCH)]

    time_evaluation(trainer, sample, sampler, sizes[-1])  # Caches the propagation, so that no trial includes it.
    scale = len(test.uid_list) / len(sample_users)
    estimates = {size: scale * time_evaluation(trainer, sample, sampler, size)[0] for size in sizes}
    fastest_size = min(estimates, key=estimates.__getitem__)

    trainer.model.restore_user_e = trainer.model.restore_item_e = None  # Ranking after an epoch must propagate.
    seconds, metrics = time_evaluation(trainer, pairs, sampler, fastest_size)
    return {
        "ranking_seconds": seconds,
        "ranked_users": len(test.uid_list),
        "metrics": metrics,
        "eval_batch_size": fastest_size,
        "default_eval_batch_size": default_size,
        "estimated_ranking_seconds": estimates,
    }


def handle_request(request: dict[str, Any]) -> dict[str, Any]:
    settings = {
        "data_path": ".",
        "benchmark_filename": write_atomic_files(request),
        "load_col": {
            "inter": ["user_id", "item_id"],
            "kg": ["head_id", "relation_id", "tail_id"],
            "link": ["item_id", "entity_id"],
        },
        "metrics": ["Recall", "NDCG"],
        "topk": [20],
        "valid_metric": "NDCG@20",
        **request.get("settings", {}),
    }
    sys.modules["torch_scatter"] = types.SimpleNamespace(scatter_mean=scatter_mean)  # type: ignore[assignment]
    config = Config(model=request["model"], dataset=DATASET, config_dict=settings)
    init_seed(config["seed"], config["reproducibility"])
    train, _, test = data_preparation(config, create_dataset(config))
    model = get_model(config["model"])(config, train._dataset).to(config["device"])
    trainer = get_trainer(config["MODEL_TYPE"], config["model"])(config, model)
    result = time_training(trainer, train, request["epochs"], request.get("max_steps"))
    return result | time_ranking(trainer, test) if request.get("rank") else result


if __name__ == "__main__":
    result_path = Path(sys.argv.pop())  # RecBole parses any argument that remains.
    result_path.write_text(json.dumps(handle_request(json.load(sys.stdin))))
