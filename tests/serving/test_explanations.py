"""The `explain` signature cites only facts of the input data."""

from typing import NamedTuple

import numpy as np
import pytest

from preprocessing.columns import DataSplit
from tests.serving.helpers import export_model


class Slot(NamedTuple):
    user: str
    item: str
    kind: str
    subject: str


def explain_top_items(export, user_count=60):
    """Return the filled slots of the explanation of each user's top item."""
    users = export.users[:user_count]
    items = export("serving_default", user_id=users)["item_ids"][:, 0]
    response = export("explain", user_id=users, item_id=items)
    return [
        Slot(users[row], items[row], response["kinds"][row, column], response["subjects"][row, column])
        for row, column in np.argwhere(response["kinds"] != "")
    ]


@pytest.mark.parametrize(("name", "kind"), [("spf", "friend"), ("sorec", "friend"), ("gorec", "leader")])
@pytest.mark.slow
def test_accounts_are_named_only_with_name_people(tiny_config, tmp_path, name, kind):
    overrides = f"model.name={name}", "train.epochs=3", "task=ranking", "export.min_follows=1"
    export = export_model(tiny_config, tmp_path, *overrides)
    anonymous = [slot for slot in explain_top_items(export) if slot.kind.startswith(kind)]
    assert {(slot.kind, slot.subject) for slot in anonymous} == {(f"{kind}s", "")}

    export = export_model(tiny_config, tmp_path, *overrides, "export.name_people=true")
    named = [slot for slot in explain_top_items(export) if slot.kind == kind]
    data = export.dataset.load_training_data(DataSplit.TRAIN)
    # The recommendations of a cold-start user depend on `name_people`.
    warm_users = set(export.users[np.diff(data.positives.indptr) > 0])
    named_pairs = {(slot.user, slot.item) for slot in named if slot.user in warm_users}
    assert named_pairs == {(slot.user, slot.item) for slot in anonymous if slot.user in warm_users}

    users = export.users.tolist()
    items = export.items.tolist()
    ratings = data.build_matrix(data.interactions, data.interactions["rating"])
    for slot in named:
        account, _, opinion = slot.subject.partition(": ")
        rating = ratings[users.index(account), items.index(slot.item)]
        assert data.follows[users.index(slot.user), users.index(account)]
        assert rating > 0
        assert opinion == (f"rated it {rating:g}" if kind == "leader" else "")


def test_path_is_two_input_triples_from_a_history_item(tiny_config, tmp_path):
    export = export_model(tiny_config, tmp_path, "model.name=kgin", "train.epochs=2")
    triples = set(tiny_config.with_name("knowledge.tsv").read_text().splitlines())
    purchases = {tuple(line.split(",")[:2]) for line in tiny_config.with_name("purchases.csv").read_text().splitlines()}
    paths = [slot for slot in explain_top_items(export) if slot.kind == "path"]
    assert len(paths) > 30
    for slot in paths:
        start, first_edge, entity, last_edge, end = slot.subject.split(" ")
        assert {f"{start}\t{first_edge[2:-3]}\t{entity}", f"{end}\t{last_edge[3:-2]}\t{entity}"} <= triples
        assert (slot.user, start) in purchases
        assert end == slot.item


def test_unknown_user_is_explained_by_popularity_and_unknown_item_is_not_explained(ials_export):
    response = ials_export("explain", user_id=["new", ials_export.users[0]], item_id=[ials_export.items[0], "unknown"])
    assert [[kind for kind in row if kind] for row in response["kinds"]] == [["popular"], []]
