"""The tables of the model analyses equal dense NumPy computations of their definitions."""

import numpy as np
import pytest

from preprocessing.columns import DataSplit
from preprocessing.features.opinions import select_leaders
from tests.support.helpers import build_dataset, make_model, make_settings
from tests.trainer.models.reference.common import get_positives, normalize
from tests.trainer.models.reference.social import get_posteriors
from trainer.analysis.models.registry import MODEL_ANALYSES, analyze_model
from trainer.models import MODELS
from trainer.report.analyses.dispatch import build_sections


def build_tables(settings, data, scorer):
    sections = build_sections(analyze_model(settings, data, scorer))
    return {name: table for section in sections for name, table in section.tables.items()}


def test_every_analysis_is_registered_for_an_existing_model():
    assert MODEL_ANALYSES.keys() <= set(MODELS)


def test_leader_analyses_equal_their_definitions(tiny_config):
    dataset = build_dataset(tiny_config, "data.split.kind=random", "data.min_rating=null")
    data = dataset.load_training_data(DataSplit.TRAIN)
    tables = build_tables(make_settings("gorec", num_leaders=8, min_uses=5), data, None)
    leaders = select_leaders(data, 8)
    others = np.setdiff1d(np.arange(dataset.num_users), leaders)
    follows = data.follows.toarray() > 0
    ratings = np.zeros(data.positives.shape)
    ratings[data.interactions["user"], data.interactions["item"]] = data.interactions["rating"]

    accounts = np.argsort(-follows.sum(0), kind="stable")
    for count, fraction in map(dict.values, tables["leader_coverage"]):
        assert fraction == pytest.approx(follows[others][:, accounts[:count]].any(1).mean())

    assert len(tables["leader_influence"]) > 2
    is_followed = follows[others][:, leaders]
    for rating, followed, not_followed, _ in map(dict.values, tables["leader_influence"]):
        leader_items = ratings[leaders] == float(rating)
        cosines = normalize(ratings[others] > 0) @ normalize(leader_items).T
        expected = [cosines[mask & leader_items.any(1)].mean() for mask in (is_followed, ~is_followed)]
        assert [followed, not_followed] == pytest.approx(expected, rel=1e-4)

    counts = (ratings > 0).sum(1)
    expected = [statistic(counts[group]) for group in (leaders, others) for statistic in (np.mean, np.median)]
    assert [list(row.values()) for row in tables["leader_activity"]] == [
        [kind, *expected] for kind in ("interactions", "ratings", "reviews")
    ]


def test_social_fraction_equals_that_of_the_scores(tiny):
    model = make_model(tiny, "spf", embedding_dim=5)
    model.run_iteration()
    theta, beta, tau = (shapes / rates for shapes, rates in get_posteriors(model))
    social_scores = (tau @ get_positives(model)).sum(1)
    fractions = social_scores / (social_scores + (theta @ beta.T).sum(1))
    degrees = model.data.follows.sum(1)
    rows = build_tables(model.settings, model.data, model.build_scorer())["share_from_friends"]
    assert sum(row["users"] for row in rows) == np.count_nonzero(degrees)
    for row in rows:
        min_degree, max_degree = map(int, row["accounts followed"].split(" to "))
        expected = fractions[(degrees >= min_degree) & (degrees <= max_degree)].mean()
        assert row["share from friends"] == pytest.approx(expected, rel=1e-4)
