"""Accuracy for cold-start users whose history or follows are sent in the request."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.datasets.files import read_string_table, read_user_items, write_tsv
from benchmarks.datasets.public import PublicDataset
from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.jobs import train_model
from benchmarks.harness.list_metrics import CUTOFF, evaluate_recommendations
from benchmarks.harness.results import average_metrics
from serving.saved_model.servable import Servable

HELD_OUT_USER_FRACTION = 0.2


def evaluate_fold_in(context: BenchmarkContext) -> Iterator[Result]:
    """Remove 20% of the users from training, and compare their NDCG by fold-in with their NDCG when trained on."""
    public, config_path = context.prepare_dataset("lastfm-2k")
    assert public.validation is not None
    histories = read_user_items(public.train)
    validation_items = read_user_items(public.validation)
    targets = read_user_items(public.test)
    links = read_string_table(public.data["follows"]["path"]).group_by("userID").aggregate([("friendID", "list")])
    follows = dict(zip(links["userID"].to_pylist(), links["friendID_list"].to_pylist(), strict=True))
    user_count = int(HELD_OUT_USER_FRACTION * len(targets))
    for model_name in context.model_names:
        runs = []
        for seed in context.seeds:
            users = np.random.default_rng(seed).permutation(sorted(targets))[:user_count].tolist()
            overrides = _write_tables_without_users(public, users, context.work_directory)
            full_run = train_model(config_path, context.work_directory / "full", model_name, seed)
            reduced_run = train_model(config_path, context.work_directory / "reduced", model_name, seed, *overrides)
            reduced = Servable(reduced_run["export"])
            seen_items = {user: histories[user] + validation_items.get(user, []) for user in users}
            recommendations = {
                "trained_on": _request_items(Servable(full_run["export"]), users, is_anonymous=False),
                "from_items": _request_items(reduced, users, recent_items=histories, exclude=seen_items),
                "from_follows": _request_items(reduced, users, follows=follows, exclude=seen_items),
                "popularity": _request_items(reduced, users, exclude=seen_items),
            }
            user_targets = {user: targets[user] for user in users}
            runs.append(
                {
                    key: evaluate_recommendations(items, user_targets)["ndcg@20"]
                    for key, items in recommendations.items()
                }
            )
        means = average_metrics(runs, *runs[0])
        yield {"model": model_name, **means, "share": round(means["from_items"] / means["trained_on"], 3)}


def _write_tables_without_users(public: PublicDataset, users: list[str], output_directory: Path) -> list[str]:
    """Write the tables without any row of `users`, and return the overrides that read them."""
    overrides = []
    for key, source_path, user_columns in (
        ("interactions.path", public.train, ["user"]),
        ("split.validation", public.validation, ["user"]),
        ("follows.path", public.data["follows"]["path"], ["userID", "friendID"]),
    ):
        table = read_string_table(str(source_path))
        is_removed = np.logical_or.reduce([pc.is_in(table[column], pa.array(users)) for column in user_columns])
        output_path = output_directory / f"{key}.tsv"
        write_tsv(table.filter(~is_removed), output_path)
        overrides.append(f"data.{key}={output_path}")
    return overrides


def _request_items(
    servable: Servable, users: list[str], *, is_anonymous: bool = True, **list_inputs: Mapping[str, list[str]]
) -> dict[str, list[str]]:
    """Call `recommend` for `users`. Each of `list_inputs` maps a user ID to the values of that signature input."""
    user_ids = ["?"] * len(users) if is_anonymous else users
    inputs = {"user_id": np.array(user_ids, object), "k": np.full(len(users), CUTOFF, np.int32)}
    for name in ("recent_items", "follows", "exclude", "categories"):
        rows = [list_inputs.get(name, {}).get(user, []) for user in users]
        width = max(map(len, rows))
        inputs[name] = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return dict(zip(users, servable.predict("recommend", inputs)["item_ids"].astype(str).tolist(), strict=True))
