"""No response or report reveals the activity of one other account, unless `export.name_people` is set."""

import json

import numpy as np
import pytest
import scipy.sparse

from preprocessing.columns import DataSplit
from preprocessing.dataset.reader import Dataset
from tests.support.helpers import Export, run_training, write_config
from trainer.privacy.account_groups import MIN_GROUP_SIZE, build_account_groups

PRIVATE_ITEMS = [f"private{index}" for index in range(5)]
FOLLOWS = {
    "one_friend": ["target"],
    "cold_start": ["target", "idle0", "idle1"],
    "three_friends": ["target", "user0", "user2"],
    "idle0": ["user0"],
    "idle1": ["user1"],
} | {f"user{index}": [f"user{index - offset}" for offset in (2, 4, 6)] for index in range(6, 80)}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Only `target` has the private items. It has `shared` in common with the other two friends of `three_friends`."""
    rng = np.random.default_rng(0)
    histories = {
        f"user{index}": [f"{('tea', 'oil')[index % 2]}{item}" for item in rng.choice(15, 6, replace=False)]
        for index in range(80)
    }
    histories |= {"target": ["tea0", "tea1", *PRIVATE_ITEMS], "one_friend": ["oil0"], "three_friends": ["oil0"]}
    rows = [(user, item) for user, items in histories.items() for item in items]
    rows += [(user, "shared") for user in FOLLOWS["three_friends"]]
    links = [(user, followee) for user, followees in FOLLOWS.items() for followee in followees]
    files = {
        "a.csv": "\n".join(map(",".join, [("user", "item"), *rows])),
        "f.csv": "\n".join(map(",".join, [("follower", "followee"), *links])),
    }
    split = {"validation_share": 0, "test_share": 0}
    return write_config(tmp_path_factory.mktemp("privacy"), files, interactions="a.csv", follows="f.csv", split=split)


def export_model(config, job_dir, name, *overrides):
    version, _ = run_training(config, job_dir, f"model.name={name}", "train.epochs=5", "train.refit=false", *overrides)
    return Export(version, Dataset(str(job_dir / "dataset")))


def test_social_term_requires_min_follows_accounts(config, tmp_path):
    def get_social_items(export, user):
        social_scores = export("score_parts", user_id=[user], item_ids=[export.items])["friends"][0]
        kinds = export("explain", user_id=[user] * len(export.items), item_id=export.items)["kinds"]
        assert np.isin(kinds, ["friends", "friend"]).any(1).tolist() == (social_scores > 0).tolist()
        return set(export.items[social_scores > 0])

    export = export_model(config, tmp_path, "sf")
    data = export.dataset.load_training_data(DataSplit.TRAIN)
    holder_counts = (data.follows @ data.positives)[export.users.tolist().index("three_friends")].toarray()
    assert get_social_items(export, "three_friends") == set(export.items[holder_counts == 3]) >= {"shared"}
    assert get_social_items(export, "one_friend") == get_social_items(export, "cold_start") == set()
    assert not set(export.recommend("one_friend", 20)) & set(PRIVATE_ITEMS)
    report = (tmp_path / "report.html").read_text() + json.dumps(json.loads((tmp_path / "metrics.json").read_text()))
    assert not [user for user in export.users if user != "target" and user in report]

    public = export_model(config, tmp_path, "sf", "export.name_people=true")
    assert get_social_items(public, "one_friend") == {"tea0", "tea1", "shared", *PRIVATE_ITEMS}
    assert set(public.recommend("new", 25, follows=["target", "user0", "user2"])) >= set(PRIVATE_ITEMS)
    assert "<td>user" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["sf", "ials", "ease", "gorec"])
def test_follows_do_not_reveal_a_followed_account(config, tmp_path, name):
    export = export_model(config, tmp_path, name)
    assert export.request_recommendations("new", 20, follows=FOLLOWS["cold_start"])["source"] == "popular"
    assert export.request_recommendations("cold_start", 20)["source"] == "popular"

    # The response depends on the target only through its group, so another account gives the same scores.
    groups = build_account_groups(export.dataset.load_training_data(DataSplit.TRAIN).positives, 3).group_indices
    peers = export.users[groups == groups[export.users.tolist().index("target")]]
    peer, *others = (user for user in peers if user != "target")
    with_target, with_peer = (
        export.request_recommendations("new", 36, follows=[user, *others[:2]]) for user in ("target", peer)
    )
    assert with_target["source"] == "request"
    np.testing.assert_allclose(with_target["scores"], with_peer["scores"], atol=1e-6)


@pytest.mark.parametrize("user_count", [10, 16, 100, 700])
def test_account_is_represented_by_a_group_of_other_accounts(user_count):
    positives = scipy.sparse.random_array((user_count + 1, 60), density=0.2, rng=0).tocsr().sign()
    positives = scipy.sparse.csr_array(positives.multiply(np.arange(user_count + 1)[:, None] > 0), dtype=np.float32)
    positives.eliminate_zeros()
    indices, averaging, histories = build_account_groups(positives, 3)
    members = averaging.toarray() > 0
    accounts = np.flatnonzero(indices >= 0)
    assert accounts.tolist() == (list(range(1, user_count + 1)) if user_count >= 2 * MIN_GROUP_SIZE else [])
    assert not members[indices[accounts], accounts].any()
    assert (members[indices[accounts]].sum(1) >= MIN_GROUP_SIZE).all()
    holder_counts = members @ positives.toarray()
    expected = np.where(holder_counts >= 3, holder_counts / np.maximum(members.sum(1, keepdims=True), 1), 0)
    np.testing.assert_allclose(histories.toarray(), expected, atol=1e-6)
