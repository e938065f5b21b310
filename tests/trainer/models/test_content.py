"""Behavior specific to the models that use item content, including the re-rankers."""

import csv
import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from preprocessing.columns import DataSplit, count_rows
from preprocessing.features.cache import FeatureCache
from preprocessing.features.knowledge_graph import KnowledgeGraph
from preprocessing.synthetic_data import generate_shop
from serving.retrieval.ranker import Ranker
from serving.saved_model.servable import Servable
from serving.scoring.ops.top_k import NO_SCORE, find_top_k
from serving.scoring.query import Query
from tests.support.content_fixtures import write_catalog
from tests.support.helpers import (
    build_dataset,
    build_dataset_from_files,
    load_training_data,
    make_model,
    make_settings,
    make_trainer,
    request_top_items,
    run_training,
)
from tests.trainer.models.reference import knowledge, network
from trainer.analysis.graph_noise import add_random_triples
from trainer.evaluation.evaluator import Evaluator
from trainer.evaluation.metrics import compute_click_metrics


def test_kgat_attention_matches_reference(rich):
    model = make_model(rich, "kgat", embedding_dim=5, initial_scale=0.5)
    model.translation.projections.assign(np.random.default_rng(0).normal(size=model.translation.projections.shape))
    np.testing.assert_allclose(model.compute_attention(), knowledge.compute_kgat_attention(model), atol=1e-5)


def test_cdne_epoch_solves_least_squares(rich):
    model = make_model(
        rich, "cdne", embedding_dim=4, initial_scale=0.5, solver_steps=8, regularization=1, offset_regularization=2
    )
    expected_factors = network.solve_cdne_factors(model)
    model.finish_epoch()
    for actual, expected in zip((model.users, model.items), expected_factors, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("component", ["structure", "text", "image"])
def test_cke_component_can_be_disabled(rich, component):
    model = make_model(rich, "cke", **{component: False})
    enabled = set(model.autoencoders)
    if hasattr(model, "nodes"):
        enabled.add("structure")
    assert enabled == {"structure", "text", "image"} - {component}


def test_click_metrics_match_pairwise_definition():
    rng = np.random.default_rng(0)
    scores = rng.integers(8, size=200) / 7
    is_click = rng.random(200) < 0.3
    pair_orders = np.sign(scores[is_click][:, None] - scores[~is_click])
    precision = is_click[scores >= 0.5].mean()
    recall = (scores[is_click] >= 0.5).mean()
    expected = {
        "auc": (pair_orders.mean() + 1) / 2,
        "accuracy": np.mean((scores >= 0.5) == is_click),
        "f1": 2 / (1 / precision + 1 / recall),
        "impressions": 200,
    }
    assert compute_click_metrics(scores, is_click, True) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["ripplenet", "dkn"])
@pytest.mark.parametrize("has_timestamps", [False, True])
def test_target_is_masked_from_its_history(tmp_path, name, has_timestamps):
    """A click whose history is empty after masking must have the logit 0."""
    timed_clicks = "user,item,time\nann,tea,1\nbob,jam,1\nbob,pie,2\n"
    untimed_clicks = "user,item\nann,tea\nbob,jam\nbob,pie\n"
    files = {
        "clicks.csv": timed_clicks if has_timestamps else untimed_clicks,
        "items.csv": "item,title,kind\ntea,hot tea,drink\njam,red jam,food\npie,hot pie,food\n",
    }
    items = {"path": "items.csv", "attributes": ["kind"]}
    split = {"kind": "random", "validation_share": 0, "test_share": 0}
    dataset = build_dataset_from_files(tmp_path, files, interactions="clicks.csv", items=items, split=split)
    model = make_model(dataset, name, initial_scale=1, min_links=1)
    rng = np.random.default_rng(0)
    groups, _ = model.sample_examples(rng)
    batch = tf.nest.map_structure(tf.constant, groups | model.sample_step_inputs(rng))
    logits = model.compute_logits_and_penalty(batch)[0].numpy()

    is_click = (groups["label"] > 0) & (groups["weight"] > 0)
    clicked_ids = np.array(dataset.read_ids("item"))[groups["item"][is_click]]
    has_history = dict(zip(clicked_ids, logits[is_click] != 0, strict=True))
    assert has_history == {"tea": False, "jam": not (name == "dkn" and has_timestamps), "pie": True}
    query = Query.from_users(tf.constant([dataset.read_ids("user").index("ann")]))
    assert model.build_pair_model().compute_logits(query, tf.constant([[dataset.read_ids("item").index("tea")]])) == 0


@pytest.mark.parametrize("name", ["ripplenet", "dkn"])
def test_reranker_reorders_only_retrieved_candidates(rich, name, monkeypatch):
    monkeypatch.setattr("serving.scoring.scorers.two_stage.PAIRS_PER_BLOCK", 50)
    model = make_model(rich, name, num_candidates=6, initial_scale=0.5)
    ranker = Ranker.from_scorer(model.build_scorer(), model.data.positives, model.data.excluded)
    query = Query.from_users(tf.constant(np.flatnonzero(ranker.is_known), tf.int32))
    retrieved = find_top_k(ranker.replace_scorer(ranker.scorer.retriever).score_items(query), 10)[0].numpy()
    reranked, scores = (tensor.numpy() for tensor in find_top_k(ranker.score_items(query), 10))
    np.testing.assert_array_equal(np.sort(reranked[:, :6]), np.sort(retrieved[:, :6]))
    np.testing.assert_array_equal(reranked[:, 6:], retrieved[:, 6:])
    assert (reranked != retrieved).any()
    logits = model.build_pair_model().compute_logits(query, reranked[:, :6]) + model.item_biases[reranked[:, :6]]
    np.testing.assert_allclose(scores[:, :6], tf.sigmoid(logits), atol=1e-5)


def test_labeled_rows_select_click_task_and_export_matches_metrics(tiny_config, tmp_path):
    rows = list(csv.DictReader(tiny_config.with_name("purchases.csv").read_text().splitlines()))
    lines = ["user,item,label", *(f"{row['user']},{row['item']},{int(row['rating']) > 3}" for row in rows)]
    (tmp_path / "labeled.csv").write_text("\n".join(lines))
    data_override = f"data.interactions={tmp_path}/labeled.csv"
    overrides = data_override, "model.name=ripplenet", "train.epochs=2", "train.refit=false"
    version, metrics = run_training(tiny_config, tmp_path / "job", *overrides)
    assert [metrics["protocol"][key] for key in ("task", "stopping_metric", "non_clicks")] == ["click", "auc", "logged"]

    dataset = build_dataset(tiny_config, data_override)
    test_rows = dataset.read_interactions(DataSplit.TEST)
    has_history = np.diff(dataset.load_training_data(DataSplit.TRAIN).positives.indptr)[test_rows["user"]] > 0
    users, items = (np.array(dataset.read_ids(kind), object)[test_rows[kind][has_history]] for kind in ("user", "item"))
    probabilities = Servable(version).predict("rank", {"user_id": users, "item_ids": items[:, None]})["scores"][:, 0]
    served = compute_click_metrics(probabilities, test_rows["label"][has_history] > 0, True)
    assert served == pytest.approx({key: metrics["test"][key] for key in served})
    assert "auc" in metrics["popularity"]["test"]


@pytest.fixture(scope="module")
def new_item_dataset(tmp_path_factory):
    shop = generate_shop(3, 600, 900, purchases_per_user=14, friends=0, leaders=0)
    directory = tmp_path_factory.mktemp("new_items")
    config = shop.write(directory)
    return build_dataset(config, *write_catalog(shop.truth, directory), "data.split={kind: items, test_share: 0.3}")


@pytest.mark.parametrize("name", ["cke", "cdne", "nerm", "dkn", "kgin", "kgat", "kgcl"])
@pytest.mark.slow
def test_content_model_ranks_new_items_above_random(new_item_dataset, name, tmp_path):
    data = load_training_data(new_item_dataset, name)
    epochs = {"nerm": 40, "dkn": 4, "cdne": 3}.get(name, 8)
    trainer = dataclasses.replace(make_trainer(tmp_path), feature_cache=FeatureCache.from_dataset(new_item_dataset))
    scorer = trainer.fit("fit", make_settings(name).replace(), data, epochs, None).scorer
    metrics = Evaluator(new_item_dataset, DataSplit.TEST, data, data).evaluate_scorer(scorer, [20]).metrics["new_items"]
    assert metrics["random_recall@20"] == pytest.approx(20 / metrics["items"])
    assert metrics["recall@20"] > 2 * metrics["random_recall@20"]


@pytest.mark.slow
def test_new_item_is_served_by_content_model_and_does_not_affect_others(tiny_config, tmp_path):
    catalog = tiny_config.with_name("items.csv").read_text()
    (tmp_path / "extended.csv").write_text(catalog + "novelty,Copper Teapot,kitchen,\nblank,,,\n")
    extended_catalog = f"data.items={tmp_path}/extended.csv"
    user = tiny_config.with_name("purchases.csv").read_text().splitlines()[1].split(",")[0]

    def train_model(name, *overrides):
        settings = "export.top_k=80", "train.epochs=2", "model.search={}"
        return run_training(tiny_config, tmp_path / name, f"model.name={name}", *overrides, *settings)[0]

    (cke_items,) = request_top_items(train_model("cke", extended_catalog), [user])
    assert "novelty" in cke_items
    assert "blank" not in cke_items

    version = train_model("ials", extended_catalog)
    assert request_top_items(version, [user]) == request_top_items(train_model("ials"), [user])
    request = {"user_id": np.array([user], object), "item_ids": np.array([["novelty"]], object)}
    response = Servable(version).predict("rank", request)
    assert (response["known"].item(), response["scores"].item()) == (True, NO_SCORE)


def test_add_random_triples_adds_ten_percent_new_triples(tiny):
    data = tiny.load_training_data(DataSplit.TRAIN)
    noisy_data = add_random_triples(data, 0)
    expected_count = round(count_rows(data.read_edges("triples")) / 10)
    assert count_rows(noisy_data.read_edges("attributes")) == expected_count
    clean_graph, noisy_graph = (KnowledgeGraph.from_data(source, 1, inverses=False) for source in (data, noisy_data))
    assert expected_count - 1 <= noisy_graph.adjacency.nnz - clean_graph.adjacency.nnz <= expected_count


@pytest.mark.parametrize("name", ["kgcl", "kgin", "kgat"])
@pytest.mark.slow
def test_analyses_are_consistent_with_test_recall(tiny_config, tmp_path, name):
    overrides = f"model.name={name}", "evaluation.graph_noise=true", "train.epochs=1", "train.refit=false"
    _, metrics = run_training(tiny_config, tmp_path, *overrides, "data.split.kind=random", "model.embedding_dim=8")
    analyses = metrics["findings"]
    recall = metrics["test"]["recall@20"]
    assert sum(group[name] for group in analyses["item_sparsity"]) == pytest.approx(recall)
    assert analyses["item_sparsity"][0]["popularity"] < analyses["item_sparsity"][-1]["popularity"]
    assert analyses["cold_users"][-1][name] == pytest.approx(recall)
    assert sum(row["count"] for row in analyses["long_tail_entities"]) == 70
    assert analyses["graph_noise"][0]["recall@20"] == recall
    assert len({row["ndcg@20"] for row in analyses["graph_noise"]}) == 3
    assert ("hard_negatives" in analyses) == (name == "kgcl")
