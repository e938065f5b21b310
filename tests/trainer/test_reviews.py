"""Tests of review parsing, the review models and the topic analyses."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.optimize

from configs.errors import UserError
from configs.tasks import Task
from preprocessing.columns import DataSplit
from preprocessing.parsing import tokenization
from preprocessing.synthetic_data import CATEGORIES, Shop, generate_shop
from serving.saved_model.servable import Servable
from tests.support.helpers import (
    build_dataset_from_files,
    compute_dense_scores,
    load_training_data,
    make_model,
    make_settings,
    make_trainer,
    request_top_items,
    run_training,
    write_config,
)
from tests.trainer.models.reference import reviews as reference
from tests.trainer.models.reference.common import to_array

TRAIN_ONLY = {"kind": "random", "validation_share": 0, "test_share": 0}
AMAZON = {"user": "reviewerID", "item": "asin", "rating": "overall", "text": "reviewText", "time": "unixReviewTime"}
YELP = {"user": "user_id", "item": "business_id", "rating": "stars", "time": "date", "votes": "useful"}


def test_split_words_supports_multiple_scripts(monkeypatch):
    monkeypatch.setattr(tokenization, "SLICE_BYTES", 16)
    texts = ["Good, GOOD! 5/5", "", "...", "Straße ﬁne", "Очень tasty", "音质很好, ok 好", "हिन्दी भाषा", "ดีมาก"]
    expected = ["good good", "", "", "strasse fine", "очень tasty", "音质 质很 很好 ok 好", "हिन्दी भाषा", "ดี ีม มา าก"]
    assert tokenization.split_words(pa.array(texts)).to_pylist() == [words.split() for words in expected]


def test_strip_html_unescapes_entities_once():
    texts = pa.array(["&#34;Fine&quot; &amp; caf&eacute;<br />ok", "", "R&B; 2 < 3 &amp;lt; &#x4e2d;\0"])
    assert tokenization.strip_html(texts).to_pylist() == ['"Fine" & café ok', "", "R&B; 2 < 3 &lt; 中"]


@pytest.mark.parametrize(
    ("columns", "votes", "time"),
    [
        (AMAZON | {"votes": "helpful"}, [1234, 2000], 1393545600),
        (AMAZON | {"votes": "vote"}, "1,234", 1393545600),
        (YELP, 1234, "2014-02-28 00:00:00"),
    ],
)
def test_amazon_and_yelp_formats_need_only_a_column_mapping(tmp_path, columns, votes, time):
    rows = [
        {"user": "a", "text": 'It&#39;s "loud"\n', "votes": votes},
        {"user": "b"},
        {"user": "c", "text": "long " * 200_000},
    ]
    rows = [row | {"item": "x", "rating": 5.0, "time": time, "style": {"Size:": "L"}} for row in rows]
    lines = [json.dumps({columns.get(key, key): value for key, value in row.items()}) for row in rows]
    dataset = build_dataset_from_files(
        tmp_path, {"r.json": "\n".join(lines)}, interactions={"path": "r.json", **columns}, split=TRAIN_ONLY
    )
    data = dataset.load_training_data(DataSplit.TRAIN)
    reviews = data.read_reviews("text", "votes")
    assert reviews["text"][0] == b'It\'s "loud"'
    assert reviews["votes"].tolist() == [1234, 0]
    assert len(reviews["words"][1]) == 4 * 200_000
    assert data.positives.nnz == 3


def test_temporal_split_hides_votes_until_refit(tmp_path):
    rows = "".join(f"u,i{day},5,fine,{day},2024-01-{day:02}\n" for day in range(1, 21))
    files = {"a.csv": "user,item,rating,text,votes,time\n" + rows}
    dataset = build_dataset_from_files(tmp_path, files, interactions="a.csv")
    assert dataset.load_training_data(DataSplit.VALIDATION).read_reviews("votes")["votes"].sum() == 0
    assert dataset.load_training_data(DataSplit.UNMEASURED).read_reviews("votes")["votes"].sum() == 210


def test_review_encoder_selects_reviews_by_votes_then_length(tmp_path):
    rows = "user,item,rating,text,votes\na,x,5,one,9\nb,x,5,one two three,0\nc,x,5,one two,0\nd,x,1,one,3\n"
    dataset = build_dataset_from_files(tmp_path, {"a.csv": rows}, interactions="a.csv", split=TRAIN_ONLY)
    authors = make_model(dataset, "review_encoder", num_reviews=3).authors[0]
    assert np.array(dataset.read_ids("user"))[authors].tolist() == ["a", "d", "b"]


def test_hft_phi_update_matches_reference(rich):
    model = make_model(rich, "hft", Task.RATING, embedding_dim=3, topic_iterations=2)
    joint = reference.compute_theta(model)[:, :, None] * to_array(model.phi)
    counts = (reference.count_words(model)[:, None] * joint / joint.sum(1, keepdims=True)).sum(0) + 0.01
    model.run_iteration()
    np.testing.assert_allclose(model.phi, counts / counts.sum(1, keepdims=True), rtol=1e-4)


@pytest.mark.parametrize("name", ["biases", "latent_factor", "lda_factors", "hft"])
def test_iterations_converge_to_stationary_point_of_reference_objective(rich, name):
    settings = {} if name == "biases" else {"embedding_dim": 2}
    model = make_model(rich, name, Task.RATING, gradient_steps=40, **settings)
    compute_objective = getattr(reference, f"compute_{name}_reference")

    def compute_central_difference(variable):
        initial_value = variable.numpy()
        step = 1e-4 * np.random.default_rng(0).normal(size=variable.shape)
        objectives = []
        for sign in (1, -1):
            variable.assign(initial_value + sign * step)
            objectives.append(compute_objective(model))
        variable.assign(initial_value)
        return abs(objectives[0] - objectives[1])

    initial_slope = max(map(compute_central_difference, model.parameters.values()))
    for _ in range(60 if name == "hft" else 2):
        model.run_iteration()
    assert max(map(compute_central_difference, model.parameters.values())) < initial_slope / 50


@pytest.mark.parametrize("name", ["hft", "lda_factors", "review_encoder"])
def test_held_out_review_text_does_not_affect_predictions(tiny_config, tmp_path, name):
    header, *rows = tiny_config.with_name("purchases.csv").read_text().splitlines()
    scores = []
    for suffix in ("", " aardvark zebra " + "simmer " * 500):
        lines_by_path = {
            "train.csv": rows[:700],
            "validation.csv": [row + suffix for row in rows[700:800]],
            "test.csv": [row + suffix for row in rows[800:]],
        }
        files = {path: "\n".join([header, *lines]) for path, lines in lines_by_path.items()}
        split = {"validation": "validation.csv", "test": "test.csv"}
        dataset = build_dataset_from_files(
            tmp_path, files, interactions={"path": "train.csv", "text": "review"}, split=split
        )
        settings = make_settings(name, embedding_dim=4, vocabulary_size=30).replace()
        data = load_training_data(dataset, name, Task.RATING)
        scorer = make_trainer(tmp_path / str(len(suffix))).fit("fit", settings, data, 2, None).scorer
        scores.append(compute_dense_scores(scorer, data.positives.shape))
    np.testing.assert_allclose(*scores, atol=1e-4)


class HftJob(NamedTuple):
    shop: Shop
    directory: Path
    version: str
    metrics: dict


@pytest.fixture(scope="module")
def hft_job(tmp_path_factory):
    """A finished HFT job on a synthetic shop, with two more items that have only a description."""
    directory = tmp_path_factory.mktemp("hft")
    shop = generate_shop(4, 150, 300, purchases_per_user=40, reviews=1.5)
    config = shop.write(directory)
    items = [row | {"text": ""} for row in shop.items.select(["item", "category"]).to_pylist()]
    for category in ("music", "garden"):
        items.append({"item": f"new-{category}", "category": category, "text": CATEGORIES[category][1] * 3})
    pq.write_table(pa.Table.from_pylist(items), directory / "items.parquet")
    overrides = (
        "model={name: hft, embedding_dim: 16, regularization: 2, search: {}}",
        "data.items=items.parquet",
        "data.split.kind=random",
        "export.top_k=302",
    )
    return HftJob(shop, directory / "job", *run_training(config, directory / "job", *overrides))


def test_hft_recovers_synthetic_topics_and_genres(hft_job):
    analyses = hft_job.metrics["findings"]
    inferred_topics = [set(topic["words"].split(", ")[:8]) for topic in analyses["topics"]]
    true_topics = [set(words.split()) for _, words in CATEGORIES.values()]
    overlaps = np.array([[len(inferred & true) for inferred in inferred_topics] for true in true_topics])
    assert overlaps[scipy.optimize.linear_sum_assignment(overlaps, maximize=True)].mean() > 7
    assert analyses["genres"][-1]["f1"] > 0.8
    assert sum(row["ratings"] for row in analyses["review_gain"]) == hft_job.metrics["test"]["ratings"]


def test_analyses_are_written_and_representative_reviews_belong_to_their_items(hft_job):
    tables = {path.stem: pq.read_table(path) for path in hft_job.directory.glob("findings/*/*.parquet")}
    assert tables.keys() == {"topics", "genres", "representative_reviews", "review_gain"}
    selected = tables["representative_reviews"].to_pydict()
    purchases = hft_job.shop.purchases.select(["item", "review"]).to_pydict()
    all_reviews = set(zip(purchases["item"], purchases["review"], strict=True))
    assert set(zip(selected["item"], selected["review"], strict=True)) <= all_reviews
    assert set(selected["item"]) == set(purchases["item"])
    ranks = np.array(selected["place"])
    assert (np.diff(selected["distance"])[ranks[1:] > 1] >= 0).all()


def test_hft_rates_new_items_from_text(hft_job):
    truth = hft_job.shop.truth
    request = {
        "user_id": truth.user_ids.astype(object),
        "item_ids": np.array([["new-music", "new-garden"]] * 150, object),
    }
    ratings = Servable(hft_job.version).predict("rank", request)["scores"]
    music, garden = (ratings[truth.user_topic == list(CATEGORIES).index(name)].mean(0) for name in ("music", "garden"))
    assert music[0] > music[1] + 0.3
    assert garden[1] > garden[0] + 0.3
    assert "new-music" in request_top_items(hft_job.version, [truth.user_ids[0]])[0]


def test_rating_model_error_names_missing_column(tmp_path):
    config = write_config(tmp_path, {"a.csv": "user,item\na,x\n"}, interactions="a.csv")
    for name, pattern in (("biases", r"data\.interactions\.rating"), ("hft", r"needs `data\.interactions\.text`\.")):
        with pytest.raises(UserError, match=pattern):
            run_training(config, tmp_path / "job", f"model.name={name}")
