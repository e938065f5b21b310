"""Degenerate input gives either valid recommendations or a clear error.

Each case runs on a few models. `HEARSAY_EVERY_MODEL=1 pytest tests/integration/job/test_edge_cases.py` runs all.
"""

import itertools
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from configs.errors import UserError
from configs.loading import load_config
from configs.models import get_settings_class
from configs.tasks import Task
from serving.scoring.ops.top_k import NO_SCORE
from tests.support.helpers import build_dataset_from_files, write_config
from trainer.job.runner import run_job
from trainer.models import MODELS


def generate_rows(num_users, num_items, rating=lambda user, item: 1 + (user + item) % 5, where=lambda user, item: True):
    pairs = itertools.product(range(num_users), range(num_items))
    return [(f"u{user}", f"i{item}", rating(user, item)) for user, item in pairs if where(user, item)]


def is_observed(user, item):
    """Select two thirds of the pairs."""
    return (user + item) % 3 != 0


CASES = {
    "one row": generate_rows(1, 1),
    "one user": generate_rows(1, 12),
    "one item": generate_rows(12, 1),
    "few items, and a user with all": generate_rows(
        12, 5, where=lambda user, item: not user or is_observed(user, item)
    ),
    "dense matrix": generate_rows(8, 8),
    "equal ratings": generate_rows(12, 25, lambda user, item: 0, is_observed),
    "mostly NaN ratings": generate_rows(12, 25, lambda user, item: "NaN" if user else 1 + item % 5, is_observed),
    "only NaN ratings": generate_rows(12, 25, lambda user, item: "NaN", is_observed),
}
DEFAULT_MODELS_BY_CASE = {
    "one row": ["lightgcn", "trustsvd"],
    "one user": ["ials"],
    "one item": ["spf"],
    "few items, and a user with all": ["bpr"],
    "dense matrix": ["ease"],
    "equal ratings": ["pmf"],
    "mostly NaN ratings": ["biases"],
    "only NaN ratings": ["item_filter", "hft"],
}
MODELS_BY_CASE = (
    {case: [*MODELS, "auto"] for case in CASES} if os.environ.get("HEARSAY_EVERY_MODEL") else DEFAULT_MODELS_BY_CASE
)


def write_case(directory: Path, rows) -> Path:
    """Write the interactions and one row of each side table, and return the config's path."""
    reviews = "".join(f"{user},{item},{rating},good tea\n" for user, item, rating in rows)
    files = {
        "interactions": "user,item,rating,text\n" + reviews,
        "follows": "follower,followee\nu0,u1\n",
        "tags": "item,tag\ni0,hot\n",
        "items": "item,title,text\ni0,Tea,Green tea\n",
        "triples": "head,relation,tail\ni0,is,drink\n",
    }
    return write_config(directory, files, **{name: name for name in files}, dataset=str(directory / "dataset"))


def check_job(config: Path, rows, job_dir: Path, model_name: str) -> None:
    """Run the job without saving its export, and query the export's module for every user and item."""
    overrides = [f"model.name={model_name}", "train.epochs=1", "model.search={}"]
    with mock.patch("trainer.job.publication.publish_version", return_value="unsaved/1") as publish_version:
        result = run_job(load_config(str(config), overrides), str(job_dir))
    json.dumps(result.metrics, allow_nan=False)

    module = publish_version.call_args.args[0]
    users = [*sorted({user for user, _, _ in rows}), "unknown"]
    items = sorted({item for _, item, _ in rows})
    response = module.recommend_top_items(tf.constant(users))
    for user, top_items, scores in zip(users, response["item_ids"].numpy(), response["scores"].numpy(), strict=True):
        unseen_items = set(items) - {item for row_user, item, _ in rows if row_user == user}
        expected_count = min(len(unseen_items), len(top_items))
        assert len({item.decode() for item in top_items[:expected_count]} & unseen_items) == expected_count
        assert not any(top_items[expected_count:])
        assert (scores[:expected_count] > NO_SCORE).all()
        assert np.isfinite(scores).all()
    assert np.isfinite(module.rank(tf.constant(users), tf.constant([items] * len(users)))["scores"]).all()
    assert np.isfinite(module.find_similar_items(tf.constant(items))["scores"]).all()
    assert np.isfinite(module.explain(tf.constant(users[:1]), tf.constant(items[-1:]))["weights"]).all()


@pytest.mark.parametrize(("case", "name"), [(case, name) for case, names in MODELS_BY_CASE.items() for name in names])
def test_recommendations_are_valid(tmp_path, case, name):
    rows = CASES[case]
    config = write_case(tmp_path, rows)
    if case == "only NaN ratings" and get_settings_class(name).tasks == (Task.RATING,):
        with pytest.raises(UserError, match="no training row has one"):
            check_job(config, rows, tmp_path / "job", name)
    else:
        check_job(config, rows, tmp_path / "job", name)


@pytest.mark.parametrize(
    ("interactions", "follows", "message"),
    [
        ("user,item,time\na,x,5\nb,y,5\n", "a,b\n", r"times are all equal.*`data.split.kind: random`"),
        ("user,item,rating\na,x,5\nb,y,-inf\n", "a,b\n", "row 3, column 'rating': '-inf' is not a number"),
        ("user,item,rating\na,x,5\nb,y,1e30\n", "a,b\n", "row 3, column 'rating': '1e30' is beyond"),
        ("user,item\na,x\n", "", r"data.follows has no usable rows \(none read\)"),
        ("user,item\na,x\n", "a,\n", r"data.follows has no usable rows \(1 dropped: no followee\)"),
    ],
)
def test_unusable_input_is_rejected(tmp_path, interactions, follows, message):
    files = {"a.csv": interactions, "f.csv": "follower,followee\n" + follows}
    with pytest.raises(UserError, match=message):
        build_dataset_from_files(tmp_path, files, interactions="a.csv", follows="f.csv")
