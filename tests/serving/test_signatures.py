"""The behavior of the signatures beyond the contract that every model is tested against."""

import numpy as np
import pytest
import tensorflow as tf

from preprocessing.columns import DataSplit
from serving.saved_model.servable import RequestError
from serving.saved_model.signatures import IdLookup
from serving.scoring.catalog import Catalog
from serving.scoring.query import Query
from tests.serving.helpers import export_model
from tests.support.helpers import make_model, write_config
from trainer.models.collaborative.ease import solve_item_weights
from trainer.privacy.account_groups import build_singleton_groups


def test_cold_start_users_are_personalized_by_items_or_follows(topic_shop, ials_export):
    truth = topic_shop.truth
    for topic in range(3):  # A tenth of random recommendations would have the topic.
        top_items = truth.item_ids[np.argsort(-truth.item_popularity * (truth.item_topic == topic))[:3]]
        topic_users = truth.user_ids[truth.user_topic == topic][:3]
        for items in (
            ials_export.recommend("new", 10, recent_items=top_items),
            ials_export.recommend("new", 10, follows=topic_users),
            ials_export("similar_items", item_id=top_items[:1])["item_ids"][0, :10],
        ):
            assert np.isin(items, truth.item_ids[truth.item_topic == topic]).mean() >= 0.5


def test_follows_require_three_distinct_known_accounts(ials_export):
    first, second, third = ials_export.users[:3]
    cases = [first, second], [first, second, second], [first, second, "unknown"], [first, second, third]
    sources = [ials_export.request_recommendations("new", 5, follows=follows)["source"] for follows in cases]
    assert sources == ["popular", "popular", "popular", "request"]
    assert ials_export.recommend("new", 5, follows=cases[0]) == ials_export.recommend("new", 5)
    assert ials_export.recommend(first, 5, follows=ials_export.users[3:9]) == ials_export.recommend(first, 5)


def test_seen_unknown_and_repeated_recent_items_have_no_effect(ials_export):
    recommend = ials_export.recommend
    user = ials_export.users[0]
    seen = ials_export.items[ials_export.dataset.load_training_data(DataSplit.TRAIN).positives[[0]].indices].tolist()
    assert recommend(user, 9, recent_items=[*seen, "unknown", ""]) == recommend(user, 9)
    assert ials_export.request_recommendations("new", 9, recent_items=["unknown"])["source"] == "popular"
    assert recommend("new", 9, recent_items=seen[:2] * 3) == recommend("new", 9, recent_items=seen[:2])
    assert recommend("new", 9, categories=["unknown"]) == []


def test_k_is_validated_for_each_row(ials_export):
    users = ials_export.users[:3]
    empty_inputs = dict.fromkeys(("recent_items", "follows", "exclude", "categories"), [[]] * 3)
    response = ials_export("recommend", user_id=users, k=[2, 0, 30], **empty_inputs)
    assert (response["item_ids"] != "").sum(1).tolist() == [2, 0, 30]
    response = ials_export("recommend", user_id=users, k=[-1, 2, 31], **empty_inputs)
    assert response["source"].tolist() == ["invalid_k", "model", "invalid_k"]
    assert response["item_ids"].tolist() == [["", ""], ials_export.recommend(users[1], 2), ["", ""]]
    for k, message in (([31, -1, 31], "from 0 to 30"), ([1], "one value for each")):
        with pytest.raises(RequestError, match=message):
            ials_export("recommend", user_id=users, k=k, **empty_inputs)


def test_item_may_have_several_categories(tmp_path):
    files = {
        "a.csv": "user,item\na,tea\nb,jam\nb,pie\nc,pie\n",
        "i.csv": "item,category\ntea,hot|drink\npie,hot\njam,\n",
    }
    config = write_config(tmp_path, files, interactions="a.csv", items={"path": "i.csv", "list_separator": "|"})
    export = export_model(config, tmp_path / "job", "model.name=popularity", "train.refit=true")
    assert export.recommend("new", 5, categories=["hot"]) == ["pie", "tea"]
    assert export.recommend("new", 5, categories=["drink", ""]) == ["tea"]
    assert export.recommend("new", 5, categories=[""]) == export.recommend("new", 5)


@pytest.mark.parametrize(
    ("fixture", "settings"),
    [("tiny", {}), ("rich", {}), ("tiny", {"memory_gb": 3e-5})],
    ids=["dense", "user_space", "sparse"],
)
def test_ease_folds_in_and_attributes_items_exactly(request, fixture, settings):
    model = make_model(request.getfixturevalue(fixture), "ease", regularization=5, **settings)
    positives = model.data.positives
    num_users, num_items = positives.shape
    scorer = model.build_scorer().fit_fold_in(positives, build_singleton_groups(positives))
    catalog = Catalog.from_shape(positives.shape)
    items = tf.range(num_items)
    weights = scorer.score_items(Query.from_items(items), catalog).numpy()[:, :num_items]
    user_scores = scorer.score_items(Query.from_users(tf.range(num_users)), catalog).numpy()[:, :num_items]
    is_unseen = positives.toarray() == 0
    np.testing.assert_allclose((positives @ weights)[is_unseen], user_scores[is_unseen], atol=1e-4)
    if not settings:
        np.testing.assert_allclose(weights - np.diag(weights.diagonal()), solve_item_weights(positives, 5), atol=1e-4)
    contributions = scorer.item_similarity.compute_attributions(tf.constant(7), items, tf.ones([num_items]))
    np.testing.assert_allclose(contributions, weights[:, 7], atol=1e-4)


def test_a_rewritten_vocabulary_file_gets_its_own_lookup_table(tmp_path):
    path = tmp_path / "item.txt"
    lookups = []
    for text in ("tea\njam\npie\n", "pie\n"):
        path.write_text(text)
        lookups.append(IdLookup(str(path)))
    assert [lookup.find_indices(tf.constant(["pie"])).numpy().tolist() for lookup in lookups] == [[2], [0]]
