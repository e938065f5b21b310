"""The candidate models of `auto`, chosen by the task and the available tables."""

from collections.abc import Set
from typing import Any

from configs.models import ModelSettings, get_settings_class
from configs.models.collaborative import ItemFilterSettings
from configs.tasks import Task
from trainer.models import get_model_class, list_ensemble_candidates

NEAREST_NEIGHBOR_FILTER = ItemFilterSettings(user_exponent=0.5, power=2, max_neighbours=100)
"""Scores an item by its strongest link to the user's history, whereas the other candidates sum many weak links."""


def list_candidates(tables: Set[str], task: Task) -> list[ModelSettings]:
    """Return the models to train, most reliable first, so that a short time budget loses the least accuracy.

    Models registered with `ensemble_candidate=True` follow the built-in ones.
    """
    built_in = _list_rating_candidates() if task.predicts_ratings else _list_ranking_candidates(tables)
    candidates = [settings for settings in built_in if _has_input(settings, tables)]
    for name in list_ensemble_candidates():
        settings = _create_settings(name)
        if task in settings.tasks and _has_required_tables(name, tables):
            candidates.append(settings)
    return candidates


def get_label(settings: ModelSettings) -> str:
    """Return a display name that distinguishes two configurations of one model."""
    return "item_filter (nearest)" if settings == NEAREST_NEIGHBOR_FILTER else settings.name


def is_useful_with_tables(settings: ModelSettings, tables: Set[str]) -> bool:
    """Return whether a member should stay in the ensemble when an ablation leaves only `tables`."""
    if settings.name == "kgcl":  # Without a knowledge graph it reduces to the lightgcn candidate that it replaced.
        return True
    if settings.name in list_ensemble_candidates():
        return _has_required_tables(settings.name, tables)
    return _has_input(settings, tables)


def _list_ranking_candidates(tables: Set[str]) -> list[ModelSettings]:
    return [
        _create_settings("ials"),
        _create_settings("popularity"),
        _create_settings("item_filter"),
        NEAREST_NEIGHBOR_FILTER,
        _create_settings("sf"),
        _create_settings("ease"),
        _create_settings("kgcl" if _has_required_tables("kgcl", tables) else "lightgcn"),
        # Other candidates already cover the links that cdne would derive from the interactions.
        _create_settings("cdne") if "item_links" in tables else _create_settings("cdne", links="none"),
    ]


def _list_rating_candidates() -> list[ModelSettings]:
    # The rating ensemble averages raw scores, so the members' rating scales must be linear: no soft ceiling.
    return [
        _create_settings("biases", soft_ceiling=0),
        _create_settings("pmf"),
        _create_settings("trustsvd"),
        _create_settings("lda_factors", soft_ceiling=0),
    ]


def _create_settings(name: str, **overrides: Any) -> ModelSettings:
    return get_settings_class(name).model_validate({"name": name, **overrides})


def _has_input(settings: ModelSettings, tables: Set[str]) -> bool:
    """Return whether the model reads only interactions, or at least one of its side tables is in `tables`."""
    side_tables = get_model_class(settings.name).get_tables(settings)
    return not side_tables or not tables.isdisjoint(side_tables)


def _has_required_tables(name: str, tables: Set[str]) -> bool:
    required_tables = get_model_class(name).required_tables
    return not required_tables or not tables.isdisjoint(required_tables)
