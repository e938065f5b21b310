"""Tests of the Poisson models and GoRec beyond the contract suite."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from configs.errors import UserError
from preprocessing.columns import DataSplit
from serving.saved_model.servable import Servable
from tests.support.helpers import build_dataset_from_files, compute_dense_scores, make_model, run_training, write_config
from tests.trainer.models.reference.common import get_positives
from tests.trainer.models.reference.social import compute_elbo, compute_pf_reference, get_posteriors
from trainer.models.social import user_batch

TRAIN_ONLY = {"validation_share": 0, "test_share": 0}


def format_csv(header, *columns):
    return "\n".join([header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))])


@pytest.mark.parametrize("settings", [{}, {"preset": "paper"}])
def test_spf_elbo_matches_reference_and_increases(tiny, settings, monkeypatch):
    monkeypatch.setattr(user_batch, "MAX_CHUNK_ENTRIES", 500)
    model = make_model(tiny, "spf", embedding_dim=5, **settings)
    expected, reported = [], []
    for _ in range(30):
        expected.append(compute_elbo(model))
        reported.append(-float(model.run_iteration()) * model.data.positives.nnz)
    assert reported == pytest.approx(expected, rel=1e-4)
    assert np.diff(expected).min() > 0


def test_stochastic_inference_approaches_batch_elbo(tiny):
    models = [
        make_model(tiny, "spf", embedding_dim=5, inference=kind, batch_users=25) for kind in ("batch", "stochastic")
    ]
    initial_elbo = compute_elbo(models[0])
    for _ in range(40):
        for model in models:
            model.run_iteration()
    batch_gain, stochastic_gain = (compute_elbo(model) - initial_elbo for model in models)
    assert stochastic_gain == pytest.approx(batch_gain, rel=0.02)


def test_stochastic_step_over_all_users_interpolates_batch_update(tiny):
    model = make_model(tiny, "pf", embedding_dim=5, inference="stochastic", batch_users=1000, delay=3, forgetting=1)
    initial_beta = get_posteriors(model)[1]
    batch_beta = compute_pf_reference(model)[-2:]
    model.run_iteration()
    for actual, initial, target in zip(get_posteriors(model)[1], initial_beta, batch_beta, strict=True):
        np.testing.assert_allclose(actual, 0.75 * initial + 0.25 * target, rtol=1e-4)


def test_spf_recovers_synthetic_influence(tmp_path):
    num_followees, num_followers, num_items = 30, 120, 1500
    rng = np.random.default_rng(0)
    followee_items = rng.random((num_followees, num_items)) < 0.06
    followees = np.argsort(rng.random((num_followers, num_followees)))[:, :4]
    true_influence = rng.choice([0, 0.15, 0.4], followees.shape)
    probabilities = 0.003 + np.einsum("uk,uki->ui", true_influence, followee_items[followees])
    users, items = np.nonzero(np.r_[followee_items, rng.random(probabilities.shape) < probabilities])
    links = np.arange(num_followees, num_followees + num_followers).repeat(4), followees.ravel()
    files = {"a.csv": format_csv("user,item", users, items), "f.csv": format_csv("follower,followee", *links)}
    config = write_config(tmp_path, files, interactions="a.csv", follows="f.csv", split=TRAIN_ONLY)
    overrides = "model.name=spf", "model.embedding_dim=2", "train.epochs=40", "train.refit=false"
    run_training(config, tmp_path / "job", *overrides)

    (path,) = (tmp_path / "job/findings").glob("*/influence.parquet")
    influence_by_link = {
        (int(row["follower"]), int(row["followee"])): row["influence"] for row in pq.read_table(path).to_pylist()
    }
    inferred_influence = np.array([influence_by_link[link] for link in zip(*links, strict=True)])
    assert np.corrcoef(inferred_influence, true_influence.ravel())[0, 1] > 0.9


def test_shared_item_link_filter_uses_only_training_rows(tmp_path):
    files = {
        "a.csv": "user,item\na,1\nb,1\nb,2\nc,3\n",
        "t.csv": "user,item\nc,2\n",
        "f.csv": "follower,followee\na,b\nc,b\n",
    }
    dataset = build_dataset_from_files(
        tmp_path, files, interactions="a.csv", follows="f.csv", split={"test": "t.csv", "validation_share": 0}
    )
    assert make_model(dataset, "sf", shared_item_links=True).links.nnz == 1
    assert make_model(dataset, "sf", shared_item_links=False).links.nnz == 2


def test_spf_scores_are_posterior_means_and_export_decomposes_them(tiny, tiny_config, tmp_path):
    model = make_model(tiny, "spf", embedding_dim=5)
    model.run_iteration()
    theta, beta, tau = (shapes / rates for shapes, rates in get_posteriors(model))
    expected = theta @ beta.T + tau @ get_positives(model)
    np.testing.assert_allclose(compute_dense_scores(model.build_scorer(), expected.shape), expected, atol=1e-5)

    servable = Servable(run_training(tiny_config, tmp_path, "model.name=spf", "train.epochs=10")[0])
    request = {"user_id": np.array(tiny.read_ids("user"), object)}
    response = servable.predict("serving_default", request)
    terms = servable.predict("score_parts", request | {"item_ids": response["item_ids"]})
    np.testing.assert_allclose(terms["factors"] + terms["friends"], response["scores"], atol=1e-5)
    assert min(terms["factors"].mean(), terms["friends"].mean()) > 0


@pytest.mark.parametrize(
    ("name", "overrides"), [("spf", ["model.embedding_dim=2"]), ("sf", []), ("gorec", ["model.num_leaders=2"])]
)
@pytest.mark.slow
def test_cold_start_user_is_scored_from_follows(tmp_path, name, overrides):
    # Even users buy tea and follow user 0. Odd users buy oil and follow user 1.
    users = np.arange(60).repeat(6)
    items = np.array(["tea", "oil"])[users % 2] + np.random.default_rng(0).integers(10, size=len(users)).astype(str)
    followers = np.arange(10, 60)
    follows = format_csv(
        "follower,followee",
        [*followers, "follows-leader", "follows-non-leader", "follows-inactive"],
        [*followers % 2, 0, 21, "inactive"],
    )
    files = {"a.csv": format_csv("user,item", users, items), "f.csv": follows}
    config = write_config(tmp_path, files, interactions="a.csv", follows="f.csv", split=TRAIN_ONLY)
    export_overrides = "export.top_k=3", "export.name_people=true"
    version, _ = run_training(
        config, tmp_path / "job", f"model.name={name}", "train.epochs=15", *export_overrides, *overrides
    )

    # User 0 is a leader, and user 3 follows nobody.
    user_ids = np.array(["follows-leader", "follows-non-leader", "0", "3", "follows-inactive"], object)
    response = Servable(version).predict("serving_default", {"user_id": user_ids})
    assert response["source"].tolist() == [b"model"] * 4 + [b"popular"]
    categories = [{item[:3].decode() for item in row} for row in response["item_ids"]]
    assert categories[:2] == [{"tea"}, {"oil"}]
    assert name == "sf" or categories[2:4] == [{"tea"}, {"oil"}]


def test_sf_ranks_by_popularity_for_user_without_followees(tiny):
    model = make_model(tiny, "sf")
    scores = compute_dense_scores(model.build_scorer(), model.data.positives.shape)
    item_counts = model.data.positives.sign().sum(0)
    user = np.flatnonzero(model.data.follows.sum(1) == 0)[0]
    assert item_counts[np.argsort(-scores[user])].tolist() == sorted(item_counts, reverse=True)


def test_gorec_samples_opinion_kinds_uniformly_and_negatives_exclude_positives(tiny):
    def to_tuples(rows, columns):
        return set(zip(*(rows[column] for column in columns), strict=True))

    layer = make_model(tiny, "gorec", min_uses=2).elicitation
    examples = layer.sample_examples(np.random.default_rng(0))
    assert np.mean(layer._triples["kind"] == 1) < 0.3
    assert np.mean(examples["triples"]["kind"] == 1) == pytest.approx(0.5, abs=0.06)
    for name, keys in (("triples", ("leader", "opinion")), ("pairs", ("leader",))):
        observed = to_tuples(layer._triples, (*keys, "item"))
        assert to_tuples(examples[name], (*keys, "item")) <= observed
        assert not to_tuples(examples[name], (*keys, "negative")) & observed


def test_gorec_trains_when_leaders_have_no_opinions_or_followers(tmp_path):
    files = {"a.csv": "user,item\na,1\nb,1\nb,2\n", "f.csv": "follower,followee\nk,a\n", "l.csv": "user\nk\n"}
    config = write_config(tmp_path, files, interactions="a.csv", follows="f.csv", leaders="l.csv")
    _, metrics = run_training(config, tmp_path / "job", "model.name=gorec", "train.epochs=2")
    assert metrics["findings"]["leader_influence"] == []


@pytest.mark.parametrize("name", ["gorec", "spf", "sf", "sorec", "rste", "socialmf", "trustmf", "trustsvd"])
def test_check_tables_rejects_missing_follows(tiny, name):
    model_class = type(make_model(tiny, name))
    manifest = tiny.manifest.model_copy(deep=True)
    manifest.tables["follows"].stored = {DataSplit.TEST.label: 5}
    with pytest.raises(UserError, match="dated after the training period"):
        model_class.check_tables(name, manifest)
    del manifest.tables["follows"]
    with pytest.raises(UserError, match=r"needs `data\.follows`\. Add it"):
        model_class.check_tables(name, manifest)
