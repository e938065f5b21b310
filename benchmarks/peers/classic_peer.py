"""Fits implicit's ALS or Cornac's EASE. Usage, in their environment: `python classic_peer.py RESULT < REQUEST`.

Request keys: `train`, `test` and optionally `validation` (TSV files with `user` and `item` columns), `model` (`als` or
`ease`), `settings`, and `output`, the TSV file that receives each test user's top 20 as `user`, `item`, `rank`.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from cornac.data import Dataset
from cornac.models import EASE
from implicit.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

TOP_K = 20
USERS_PER_BATCH = 1024

ScoreFunction = Callable[[np.ndarray], np.ndarray]
"""Maps [B] user indices to [B, M] scores."""


def fit_als(train: sparse.csr_matrix, seed: int = 0, **settings: Any) -> tuple[float, ScoreFunction]:
    """Return the fit time and the score function."""
    # implicit runs its own threads on every core, and recommends a single BLAS thread.
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(random_state=seed, use_gpu=False, **settings)
        start_time = time.perf_counter()
        model.fit(train, show_progress=False)
        seconds = time.perf_counter() - start_time
    return seconds, lambda users: model.user_factors[users] @ model.item_factors.T


def fit_ease(train: sparse.csr_matrix, **settings: Any) -> tuple[float, ScoreFunction]:
    """Return the fit time and the score function."""
    num_users, num_items = train.shape
    user_map, item_map = ({index: index for index in range(count)} for count in train.shape)
    dataset = Dataset(num_users, num_items, user_map, item_map, (*train.nonzero(), train.data.astype(float)))
    model = EASE(**{"posB": False, "verbose": False, **settings})
    start_time = time.perf_counter()
    model.fit(dataset)
    return time.perf_counter() - start_time, lambda users: model.U[users] @ model.B


FIT_FUNCTIONS: dict[str, Callable[..., tuple[float, ScoreFunction]]] = {"als": fit_als, "ease": fit_ease}


def find_top_items(score_users: ScoreFunction, users: np.ndarray, seen: sparse.csr_matrix) -> np.ndarray:
    """Return the [U, TOP_K] best unseen items of `users`."""
    batches = []
    for start in range(0, len(users), USERS_PER_BATCH):
        batch = users[start : start + USERS_PER_BATCH]
        scores = score_users(batch)
        scores[seen[batch].nonzero()] = -np.inf
        top_items = np.argpartition(-scores, TOP_K - 1)[:, :TOP_K]
        batches.append(np.take_along_axis(top_items, np.argsort(-np.take_along_axis(scores, top_items, 1)), 1))
    return np.concatenate(batches)


def handle_request(request: dict[str, Any]) -> dict[str, Any]:
    splits = [split for split in ("train", "validation", "test") if request.get(split)]
    rows = pd.concat(
        pd.read_csv(request[split], sep="\t", dtype=str, keep_default_na=False).assign(split=split) for split in splits
    )
    users, user_ids = pd.factorize(rows["user"])
    items, item_ids = pd.factorize(rows["item"])
    is_train = rows["split"].to_numpy() == "train"
    is_test = rows["split"].to_numpy() == "test"

    def build_matrix(mask: np.ndarray) -> sparse.csr_matrix:
        entries = (np.ones(mask.sum(), bool), (users[mask], items[mask]))
        return sparse.csr_matrix(entries, shape=(len(user_ids), len(item_ids))).astype(np.float32)

    seconds, score_users = FIT_FUNCTIONS[request["model"]](build_matrix(is_train), **request.get("settings", {}))
    test_users = np.unique(users[is_test])
    ranking = {
        "user": user_ids[test_users.repeat(TOP_K)],
        "item": item_ids[find_top_items(score_users, test_users, seen=build_matrix(~is_test)).ravel()],
        "rank": np.tile(np.arange(1, TOP_K + 1), len(test_users)),
    }
    pd.DataFrame(ranking).to_csv(request["output"], sep="\t", index=False)
    return {"fit_seconds": seconds, "ranked_users": len(test_users)}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(handle_request(json.load(sys.stdin))))
