"""The model registry, and the declarations that shared code reads from model classes."""

import pytest

from configs.models import MODEL_SETTINGS, ModelSettings
from tests.support.helpers import load_training_data, make_settings
from trainer.models import MODELS, get_model_class, list_ensemble_candidates, register_model, unregister_model
from trainer.models.base.explanations import FriendExplanation, LeaderExplanation, PathExplanation
from trainer.models.collaborative.popularity import Popularity


@pytest.fixture
def external_model_class():
    class ExternalSettings(ModelSettings):
        name: str = "external"

    class External(Popularity):
        settings_class = ExternalSettings

    yield External
    del MODEL_SETTINGS["external"]
    if "external" in MODELS:
        unregister_model("external")


def test_registered_model_is_found_by_name(external_model_class):
    assert register_model(external_model_class) is external_model_class
    assert get_model_class("external") is external_model_class
    assert list_ensemble_candidates() == []


def test_ensemble_candidate_is_listed_once_until_unregistered(external_model_class):
    for _ in range(2):
        register_model(external_model_class, ensemble_candidate=True)
    assert list_ensemble_candidates() == ["external"]
    unregister_model("external")
    assert list_ensemble_candidates() == []
    assert "external" not in MODELS


def test_duplicate_name_is_rejected():
    class Duplicate(Popularity):
        pass

    with pytest.raises(ValueError, match="Cannot register Duplicate as 'popularity'"):
        register_model(Duplicate)
    assert get_model_class("popularity") is Popularity


def test_settings_class_without_default_name_is_rejected():
    class Unnamed(Popularity):
        settings_class = ModelSettings

    with pytest.raises(ValueError, match=r"Unnamed\.settings_class"):
        register_model(Unnamed)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("lightgcn", {}, ()),
        ("kgcl", {}, (PathExplanation(),)),
        ("dkn", {}, (PathExplanation(),)),
        ("trustsvd", {}, (FriendExplanation(),)),
        ("gorec", {"num_leaders": 8, "min_uses": 2}, (LeaderExplanation(8, 2),)),
        ("gorec", {"use_leaders": False}, ()),
    ],
)
def test_model_declares_its_explanations(name, settings, expected):
    assert get_model_class(name).get_explanations(make_settings(name, **settings)) == expected


@pytest.mark.parametrize("name", [name for name in MODELS if MODEL_SETTINGS[name].supports_subgraphs])
def test_subgraph_model_declares_memory_coefficients(name):
    assert get_model_class(name).memory_coefficients is not None


def test_constructor_requires_prepared_features(rich):
    with pytest.raises(ValueError, match="prepare_features"):
        get_model_class("ripplenet")(make_settings("ripplenet"), load_training_data(rich, "ripplenet"), 0)
