"""Test recall by item popularity, user activity and entity frequency, as in the KGCL paper.

These analyses regroup the existing test rankings and train nothing.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.knowledge_graph import KNOWLEDGE_TABLES, KnowledgeGraph
from trainer.evaluation.evaluator import EvaluationResult
from trainer.evaluation.ranking import Ranking
from trainer.evaluation.tasks import CUTOFF

ITEM_GROUP_COUNT = 5
USER_ACTIVITY_LIMITS = (3, 5, 10, 20, 50)
RARE_ENTITY_FRACTION = 0.2


@dataclasses.dataclass(frozen=True)
class GroupRecall:
    """The recall on a group of `size` items or users, by model name. It is None for a group without test rows."""

    label: str
    size: int
    recalls: dict[str, float | None]


@dataclasses.dataclass(frozen=True)
class SparsityResult:
    """The recall of a model and of the popularity baseline, by group.

    Attributes:
        item_groups: Equally large groups, least popular first. Their recalls sum to the overall recall.
        user_groups: Nested groups of users below each of `USER_ACTIVITY_LIMITS`, and then all users.
        entity_groups: Items with and without a rare entity. Empty without a knowledge graph.
    """

    item_groups: Sequence[GroupRecall]
    user_groups: Sequence[GroupRecall]
    entity_groups: Sequence[GroupRecall]


def analyze_sparsity(model_name: str, test_result: EvaluationResult, data: TrainingData) -> SparsityResult | None:
    """Break down the test recall of a model trained on `data`. Return None if there is no test user."""
    if not len(test_result.ranking.users):
        return None
    rankings = {model_name: test_result.ranking, "popularity": test_result.popularity_ranking}
    has_graph = bool(data.tables & set(KNOWLEDGE_TABLES))
    return SparsityResult(
        item_groups=_group_by_item_popularity(rankings, data),
        user_groups=_group_by_user_activity(rankings, test_result.ranking.users, data),
        entity_groups=_group_by_entity_frequency(rankings, data) if has_graph else [],
    )


def _group_by_item_popularity(rankings: dict[str, Ranking], data: TrainingData) -> list[GroupRecall]:
    counts = np.bincount(data.positives.indices, minlength=data.num_items)
    groups = []
    for items in filter(len, np.array_split(np.argsort(counts, kind="stable"), ITEM_GROUP_COUNT)):
        recalls: dict[str, float | None] = {}
        for name, ranking in rankings.items():
            hit_counts, _ = _count_hits_and_targets(ranking, np.isin(ranking.targets.indices, items))
            recalls[name] = float(np.mean(hit_counts / np.diff(ranking.targets.indptr)))
        groups.append(GroupRecall(f"{counts[items[0]]} to {counts[items[-1]]}", len(items), recalls))
    return groups


def _group_by_user_activity(rankings: dict[str, Ranking], users: np.ndarray, data: TrainingData) -> list[GroupRecall]:
    counts = np.diff(data.positives.indptr)[users]
    user_recalls = {name: ranking.compute_per_user("recall", CUTOFF) for name, ranking in rankings.items()}
    masks = {f"under {limit}": counts < limit for limit in USER_ACTIVITY_LIMITS} | {"any": counts > 0}
    return [
        GroupRecall(label, int(mask.sum()), {name: float(values[mask].mean()) for name, values in user_recalls.items()})
        for label, mask in masks.items()
        if mask.any()
    ]


def _group_by_entity_frequency(rankings: dict[str, Ranking], data: TrainingData) -> list[GroupRecall]:
    graph = KnowledgeGraph.from_data(data, 1)
    degrees = np.bincount(graph.tails)
    max_rare_degree = np.quantile(degrees[degrees > 0], RARE_ENTITY_FRACTION, method="lower") if len(degrees) else 0
    has_rare_entity = np.bincount(graph.heads[degrees[graph.tails] <= max_rare_degree], minlength=data.num_items) > 0

    groups = []
    for label, item_mask in (("linked to a rare entity", has_rare_entity), ("others", ~has_rare_entity)):
        recalls: dict[str, float | None] = {}
        for name, ranking in rankings.items():
            hit_counts, target_counts = _count_hits_and_targets(ranking, item_mask[ranking.targets.indices])
            has_target = target_counts > 0
            user_recalls = hit_counts[has_target] / target_counts[has_target]
            recalls[name] = float(user_recalls.mean()) if has_target.any() else None
        groups.append(GroupRecall(label, int(item_mask.sum()), recalls))
    return groups


def _count_hits_and_targets(ranking: Ranking, target_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count, for each user, the targets in `target_mask` that rank within `CUTOFF`, and all targets in it."""
    user_indices = ranking.targets.tocoo().row
    return np.bincount(user_indices, target_mask & (ranking.ranks <= CUTOFF)), np.bincount(user_indices, target_mask)
