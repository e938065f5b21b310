"""Runs Cornac's HPF, HFT or a rating model. Usage, in its environment: `python cornac_peer.py RESULT < REQUEST`.

Request keys: `train` and `test` (TSV files), `model` (a class of `cornac.models`) and its `settings`. HPF and HFT are
timed, HFT on `reviews` (a TSV file of `item` and `text`). Other models are evaluated on the test ratings, and also read
`follows`, a space-separated file of links.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import pandas as pd
from cornac import models
from cornac.data import Dataset, GraphModality, TextModality
from cornac.data.text import BaseTokenizer
from cornac.eval_methods import BaseMethod
from cornac.metrics import MSE

SHORT_RUN_ITERATIONS = 2
LONG_RUN_ITERATIONS = 12


def read_tsv(path: str) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t", dtype={"user": str, "item": str})


def time_hpf(request: dict[str, Any]) -> dict[str, float]:
    rows = read_tsv(request["train"]).assign(rating=1.0)[["user", "item", "rating"]]
    return time_iterations(request, Dataset.from_uir(rows.values.tolist()))


def time_hft(request: dict[str, Any]) -> dict[str, float]:
    documents = read_tsv(request["reviews"]).groupby("item")["text"].agg(" ".join)
    rows = read_tsv(request["train"]).values.tolist()
    text = TextModality(
        corpus=documents.tolist(),
        ids=documents.index.tolist(),
        tokenizer=BaseTokenizer(stop_words="english"),
        max_vocab=request["settings"]["vocab_size"],
    )
    return time_iterations(request, BaseMethod.from_splits(rows, rows, item_text=text).train_set)


def time_iterations(request: dict[str, Any], train: Dataset) -> dict[str, float]:
    """Time one iteration from the difference of two runs, which excludes the setup."""
    seconds = []
    for iteration_count in (SHORT_RUN_ITERATIONS, LONG_RUN_ITERATIONS):
        start_time = time.perf_counter()
        getattr(models, request["model"])(max_iter=iteration_count, seed=0, **request["settings"]).fit(train)
        seconds.append(time.perf_counter() - start_time)
    return {"iteration_seconds": (seconds[1] - seconds[0]) / (LONG_RUN_ITERATIONS - SHORT_RUN_ITERATIONS)}


def evaluate_ratings(request: dict[str, Any]) -> dict[str, float]:
    train, test = (read_tsv(request[split]).values.tolist() for split in ("train", "test"))
    links = pd.read_csv(request["follows"], sep=" ", header=None, dtype={0: str, 1: str}).values.tolist()
    method = BaseMethod.from_splits(train, test, exclude_unknowns=False, user_graph=GraphModality(data=links))
    result, _ = method.evaluate(getattr(models, request["model"])(**request["settings"]), [MSE()], user_based=False)
    return {"mse": result.metric_avg_results["MSE"], "fit_seconds": result.metric_avg_results["Train (s)"]}


def handle_request(request: dict[str, Any]) -> dict[str, float]:
    handler = {"HPF": time_hpf, "HFT": time_hft}.get(request["model"], evaluate_ratings)
    return handler(request)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(handle_request(json.load(sys.stdin))))
