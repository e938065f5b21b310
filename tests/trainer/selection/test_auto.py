"""`auto`: its candidates, its ensembles, and the side table ablation."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from configs.loading import load_config
from configs.tasks import Task
from preprocessing.columns import DataSplit
from preprocessing.dataset.reader import Dataset
from preprocessing.synthetic_data import generate_shop
from serving.scoring.query import Query
from serving.scoring.scorers.ensemble import Candidates, EnsembleScorer
from serving.scoring.scorers.linear import LinearScorer
from tests.support.helpers import (
    Export,
    build_dataset,
    make_settings,
    make_trainer,
    read_pairs,
    request_top_items,
    run_training,
    write_config,
)
from tests.support.synthetic_signals import shuffle_column
from trainer.evaluation.evaluator import Evaluator
from trainer.evaluation.metrics import compute_ranking_metrics
from trainer.job.runner import run_job
from trainer.selection.auto import ensemble_selector, ranking_ensemble
from trainer.selection.auto.candidates import list_candidates
from trainer.selection.auto.time_budget import train_candidates

AUTO_OVERRIDES = "model.name=auto", "train.refit=false", "data.split.kind=random", "data.items=null"


def run_with_candidates(shop, directory, *candidates):
    """Run a short `auto` job whose only candidates are the given ones."""
    overrides = [
        *AUTO_OVERRIDES,
        "train.epochs=12",
        "model.num_candidates=48",
        "export.min_follows=1",
        "data.min_rating=null",
        "data.split.test_share=0.25",
        "data.split.validation_share=0.2",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ensemble_selector, "list_candidates", lambda tables, task: list(candidates))
        patch.setattr(ranking_ensemble, "MIN_STEPS", 200)
        return run_job(load_config(str(shop.write(directory)), overrides), str(directory / "job"))


@pytest.fixture(scope="module")
def shop():
    return generate_shop(6, 1000, 1200, purchases_per_user=12, topics=0.3, friends=3, leaders=1, graph=2)


@pytest.fixture(scope="module")
def ensemble_job(shop, tmp_path_factory):
    """The result and the directory of a job that selects an ensemble of a social and a knowledge graph model."""
    directory = tmp_path_factory.mktemp("auto")
    candidates = make_settings("sf"), make_settings("kgcl", embedding_dim=32, contrast_weight=0)
    return run_with_candidates(shop, directory, *candidates), directory / "job"


def test_candidates_depend_on_the_tables():
    def list_names(*tables, task=Task.RANKING):
        return {settings.name for settings in list_candidates({"interactions", *tables}, task)}

    assert list_names() == {"ials", "ease", "item_filter", "lightgcn", "popularity"}
    assert list_names("follows", "attributes", "tags") ^ list_names() == {"sf", "kgcl", "lightgcn", "cdne"}
    assert list_names("attributes") ^ list_names() == {"kgcl", "lightgcn"}
    assert list_names("item_links") ^ list_names() == {"cdne"}
    assert list_names(task=Task.RATING) == {"biases", "pmf"}
    assert list_names("follows", "reviews", task=Task.RATING) == {"biases", "pmf", "trustsvd", "lda_factors"}


def test_ensemble_outperforms_its_members_and_ablation_finds_the_synthetic_signals(ensemble_job):
    result, job_dir = ensemble_job
    findings = result.metrics["findings"]
    decisions = {row["table"]: row["verdict"] for row in findings["audit"]}
    assert result.metrics["validation"]["ndcg@20"] > 1.1 * findings["members"][0]["validation ndcg@20"]
    assert decisions["follows"].startswith("It helps")
    assert decisions["knowledge graph"].startswith("It helps")
    assert decisions["reviews"].startswith("Not measured")
    page = (job_dir / "report.html").read_text()
    assert page.index("An ensemble of") < page.index("Follows. It helps") < page.index("<h2>Results")


def test_summary_has_the_conclusion_and_no_metric_on_the_ensembles_training_users(ensemble_job):
    result, job_dir = ensemble_job
    assert "validation users that the ensemble was not trained on" in result.summary
    assert "Follows. It helps" in result.summary
    table_names = [line.split()[0] for line in result.summary.splitlines() if "ndcg@20" in line]
    assert table_names == ["test"]
    assert "<th>validation</th>" not in (job_dir / "report.html").read_text()


@pytest.mark.slow
def test_ablation_finds_no_use_for_random_follows(shop, tmp_path):
    shuffled_shop = dataclasses.replace(shop, follows=shuffle_column(shop.follows, "follower"))
    result = run_with_candidates(shuffled_shop, tmp_path, *map(make_settings, ("item_filter", "popularity", "sf")))
    assert result.metrics["findings"]["audit"][0]["verdict"].startswith("No use")


def test_exported_ensemble_matches_evaluation_and_serves_every_signature(ensemble_job):
    result, job_dir = ensemble_job
    export = Export(result.version_directory, Dataset(str(job_dir / "dataset")))
    data = export.dataset.load_training_data(DataSplit.TRAIN)
    test = Evaluator(export.dataset, DataSplit.TEST, data, data)
    response = export("serving_default", user_id=export.users[test.users])
    targets = test.targets[test.users]
    is_hit = response["item_ids"][targets.tocoo().row] == export.items[targets.indices, None]
    served = compute_ranking_metrics(targets.indptr, np.where(is_hit.any(1), is_hit.argmax(1) + 1, np.inf), [20])
    assert served["ndcg@20"].mean() == pytest.approx(result.metrics["test"]["ndcg@20"], abs=1e-4)

    users = export.users[test.users[:30]]
    top_items = response["item_ids"][:30]
    ranked_scores = export("rank", user_id=users, item_ids=top_items)["scores"]
    np.testing.assert_allclose(ranked_scores, response["scores"][:30], atol=1e-4)

    long_response = export.request_recommendations(users[0], 100)  # More items than the members retrieve.
    assert long_response["scores"][-1] < 0
    ranked_scores = export("rank", user_id=users[:1], item_ids=[long_response["item_ids"]])["scores"][0]
    np.testing.assert_allclose(ranked_scores, long_response["scores"], atol=1e-4)
    assert export.recommend(users[0], 5, exclude=top_items[0, :2]) == top_items[0, 2:7].tolist()

    assert export("serving_default", user_id=["new"])["item_ids"][0].tolist() == export.recommend("new", 20)
    cold_start = export.request_recommendations("new", 5, recent_items=top_items[0, :3])
    assert cold_start["source"] == "request"
    assert len(set(cold_start["item_ids"]) - {"", *top_items[0, :3]}) == 5

    explanation_kinds = export("explain", user_id=users, item_id=top_items[:, 0])["kinds"]
    assert {"history", "friends", "path"} <= set(explanation_kinds.ravel())
    assert "" not in export("similar_items", item_id=top_items[0, :1])["item_ids"]


def test_pruning_drops_a_random_member_and_keeps_an_informative_one(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(ranking_ensemble, "MIN_STEPS", 120)
    dataset = build_dataset(shop.write(tmp_path), "data.split.kind=random")
    data = dataset.load_training_data(DataSplit.TRAIN, new_items=True)
    validation = Evaluator(dataset, DataSplit.VALIDATION, data, data)
    rng = np.random.default_rng(0)
    shape = data.positives.shape
    informative_scores = [2 * validation.targets.toarray() + rng.normal(size=shape) for _ in range(2)]
    member_scores = informative_scores[0], rng.normal(size=shape), informative_scores[1]
    scorers = [LinearScorer.from_products((np.eye(shape[0]), scores)) for scores in member_scores]
    combination = ranking_ensemble.train_ranking_ensemble(
        scorers, validation, validation.users, seed=0, prune=True, candidate_count=32
    )
    assert combination.indices == [0, 2]


def test_exhausted_time_budget_selects_one_model_and_refits_it_on_every_row(tiny_config, tmp_path):
    version, metrics = run_training(tiny_config, tmp_path, "model.name=auto", "train.time_budget=0.001")
    assert [row["model"] for row in metrics["findings"]["members"]] == ["ials"]
    page = (tmp_path / "report.html").read_text()
    assert "cut short or skipped the search for ials, popularity" in page
    assert "<h2>Side table ablation" not in page  # Nothing was measured.
    user, item = min(read_pairs(Dataset(str(tmp_path / "dataset")), DataSplit.TEST))
    assert item not in request_top_items(version, [user])[0]


def test_auto_trains_on_three_rows(tmp_path):
    config = write_config(tmp_path, {"a.csv": "user,item\n007,tea\n007,jam\n7,tea\n"}, interactions="a.csv")
    version, _ = run_training(config, tmp_path / "job", "model.name=auto", "train.epochs=2")
    assert request_top_items(version, ["7"])[0][:2] == ["jam", ""]


def test_rating_ensemble_predicts_on_the_rating_scale(tmp_path, monkeypatch):
    candidates = [
        make_settings("biases", soft_ceiling=0, search={}),
        make_settings("lda_factors", soft_ceiling=0, embedding_dim=12, search={}),
    ]
    monkeypatch.setattr(ensemble_selector, "list_candidates", lambda tables, task: candidates)
    config = generate_shop(4, 150, 600, purchases_per_user=40, reviews=1.5).write(tmp_path)
    _, metrics = run_training(config, tmp_path / "job", *AUTO_OVERRIDES, "task=rating")
    assert metrics["test"]["mse"] < 0.8 * metrics["popularity"]["test"]["mse"]
    assert next(row for row in metrics["findings"]["audit"] if row["table"] == "reviews")["removed"] > 0.05


def test_features_are_finite_if_a_members_top_scores_tie():
    ensemble = EnsembleScorer.from_members([LinearScorer(())], tf.zeros([1, 2]), tf.zeros([3, 1]), 2)

    @tf.function
    def compute_features(scores):
        candidates = Candidates(scores, scores[:, :, :2], tf.constant([[0, 1]]))
        return ensemble.compute_features(Query.from_users(tf.constant([0])), candidates, tf.constant([[0, 2]]))

    assert compute_features(tf.constant([[[1.0, 1.0, 0.5]]])).numpy()[0, :, 0].tolist() == [0, -3]


def test_resumed_candidates_are_ordered_by_the_scores_that_are_served(tiny, tmp_path):
    data = tiny.load_training_data(DataSplit.TRAIN)
    validation = Evaluator(tiny, DataSplit.VALIDATION, data, data)
    candidates = [make_settings("sf", search={})]
    trainer = make_trainer(tmp_path, epochs=1)
    public = train_candidates(candidates, trainer, validation, 0)
    private = train_candidates(candidates, dataclasses.replace(trainer, min_accounts=3), validation, 0)
    assert private.members[0].history.scores == public.validation_scores
    assert private.validation_scores == [validation.build_validator()(private.scorers[0])] != public.validation_scores
