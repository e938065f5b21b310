"""Builds the tables from which an export explains its scores."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse
import tensorflow as tf

from configs.job import ExportConfig
from configs.models import ModelSettings
from preprocessing.columns import compute_run_positions, encode_pairs, is_positive, mark_run_starts, select_rows
from preprocessing.dataset.rating_threshold import count_ratings, find_midpoint
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.knowledge_graph import KNOWLEDGE_TABLES, KnowledgeGraph
from preprocessing.features.opinions import OPINION_KINDS, build_opinion_triples, select_leaders
from serving.retrieval.explanations import (
    AccountSource,
    Explainer,
    ExplanationSource,
    HistorySource,
    PathSource,
    TopicSource,
)
from serving.scoring.ops.csr_matrix import CsrMatrix
from serving.scoring.scorer import ScoreComponents
from serving.scoring.similarity import ItemSimilarity
from trainer.layers.graph.propagation import normalize_rows
from trainer.models import get_model_class
from trainer.models.base.explanations import Explanation, FriendExplanation, LeaderExplanation, PathExplanation

MAX_PATH_ENTITIES = 16
"""The number of entities that are kept for each item: the rarest of those that another item also has."""


def build_explainer(
    components: ScoreComponents,
    item_similarity: ItemSimilarity,
    members: Sequence[ModelSettings],
    data: TrainingData,
    config: ExportConfig,
) -> Explainer:
    """Build the explanations that the score's `components` allow, and those that the models of `members` declare."""
    declared = [
        explanation for settings in members for explanation in get_model_class(settings.name).get_explanations(settings)
    ]
    liked_items = _build_liked_items(data)
    sources: list[ExplanationSource] = [
        HistorySource(item_similarity, is_rescaled=bool(components.named_terms), factors=components.factors)
    ]
    if account_source := _build_account_source(components, declared, liked_items, data, config):
        sources.append(account_source)
    if PathExplanation() in declared and data.tables & set(KNOWLEDGE_TABLES):
        sources.append(_build_path_source(data))
    if components.topics and components.factors:
        sources.append(TopicSource(components.factors, components.topics.item_topics, components.topics.labels))
    return Explainer(CsrMatrix.from_scipy(liked_items), tuple(sources), components.is_additive)


def _build_liked_items(data: TrainingData) -> scipy.sparse.csr_array:
    """Return the positives that are not rated below the middle of the scale, whatever `data.min_rating` is."""
    rows = data.interactions
    is_liked = data.is_positive
    if "rating" in rows:
        is_liked = is_liked & is_positive(rows, find_midpoint(count_ratings(rows["rating"])))
    sample_weights = data.positives.data[is_liked[data.is_positive]]
    return data.build_matrix(select_rows({key: rows[key] for key in ("user", "item")}, is_liked), sample_weights)


def _build_account_source(
    components: ScoreComponents,
    declared: Sequence[Explanation],
    liked_items: scipy.sparse.csr_array,
    data: TrainingData,
    config: ExportConfig,
) -> AccountSource | None:
    """Explain by the score's social term if it has one, and otherwise as the best model that uses follows declares."""
    min_accounts = config.min_accounts or 1
    account_ids = tf.constant(data.read_ids("user")) if config.name_people else None
    if components.social_terms:
        term = components.social_terms[0]
        return AccountSource("friend", term.left, term.right, min_accounts, account_ids)
    for explanation in declared:
        if isinstance(explanation, LeaderExplanation):
            return _build_leader_source(data, explanation, liked_items, min_accounts, account_ids)
        if isinstance(explanation, FriendExplanation) and "follows" in data.tables:
            influence = CsrMatrix.from_scipy(normalize_rows(data.follows))
            return AccountSource("friend", influence, CsrMatrix.from_scipy(liked_items > 0), min_accounts, account_ids)
    return None


def _build_leader_source(
    data: TrainingData,
    explanation: LeaderExplanation,
    liked_items: scipy.sparse.csr_array,
    min_accounts: int,
    account_ids: tf.Tensor | None,
) -> AccountSource:
    """Keep one opinion for each leader and item: a rating before a tag, and a tag before a word."""
    leaders = select_leaders(data, explanation.num_leaders)
    triples = build_opinion_triples(data, leaders, explanation.min_uses)
    triples["user"] = leaders[triples["leader"]]
    disliked_keys = encode_pairs(*(data.build_matrix(data.interactions) > (liked_items > 0)).nonzero())
    triples = select_rows(triples, ~np.isin(encode_pairs(triples["user"], triples["item"]), disliked_keys))
    triples = select_rows(triples, np.lexsort([triples["opinion"], triples["item"], triples["user"]]))
    triples = select_rows(triples, mark_run_starts(triples["user"], triples["item"]))

    followed_leaders = (data.follows * np.isin(np.arange(data.num_users), leaders)).tocsr()
    followed_leaders.eliminate_zeros()
    influence = CsrMatrix.from_scipy(normalize_rows(followed_leaders))
    leader_items = CsrMatrix.from_scipy(data.build_matrix(triples))
    source = AccountSource("leader", influence, leader_items, min_accounts, account_ids)
    if account_ids is None:
        return source
    _, first_indices, opinion_indices = np.unique(triples["opinion"], return_index=True, return_inverse=True)
    labels = _format_opinions(data, triples["kind"][first_indices], triples["value"][first_indices])
    # Label 0 is for a pair without an opinion.
    opinions = CsrMatrix.from_scipy(data.build_matrix(triples, opinion_indices + 1.0))
    return source._replace(opinions=opinions, opinion_labels=tf.constant(["", *labels]))


def _format_opinions(data: TrainingData, kinds: np.ndarray, values: np.ndarray) -> list[str]:
    tags = data.read_ids("tag")
    words = data.read_ids("word")
    formatters = {
        "interaction": lambda value: "has it",
        "rating": lambda value: f"rated it {value:g}",
        "tag": lambda value: f"tagged it {tags[int(value)]}",
        "word": lambda value: f"wrote {words[int(value)]}",
    }
    return [formatters[OPINION_KINDS[kind]](value) for kind, value in zip(kinds, values, strict=True)]


def _build_path_source(data: TrainingData) -> PathSource:
    graph = KnowledgeGraph.from_data(data, 1)
    tail_degrees = graph.adjacency.sum(0)[graph.tails]
    triples = np.lexsort([graph.relations, graph.tails, tail_degrees, graph.heads])
    triples = triples[mark_run_starts(graph.heads[triples], graph.tails[triples]) & (tail_degrees[triples] > 1)]
    columns = compute_run_positions(mark_run_starts(graph.heads[triples]))
    triples = triples[columns < MAX_PATH_ENTITIES]
    columns = columns[columns < MAX_PATH_ENTITIES]

    def build_table(values: np.ndarray, padding: int, dtype: type) -> tf.Tensor:
        table: np.ndarray = np.full((data.num_items, MAX_PATH_ENTITIES), padding, dtype)
        table[graph.heads[triples], columns] = values[triples]
        return tf.constant(table)

    # In both arrays of IDs, the last entry is for index -1.
    node_ids = np.full(graph.num_nodes + 1, "", object)
    node_ids[graph.entity_nodes] = data.read_ids("entity")
    node_ids[: data.num_items] = data.read_ids("item")[: data.num_items]
    relations = data.read_ids("relation")
    relation_ids = np.array([*relations, *(f"inverse of {name}" for name in relations), ""], object)
    return PathSource(
        entities=build_table(graph.tails, -1, np.int32),
        relations=build_table(graph.relations, 0, np.int32),
        rarities=build_table(1 / np.log2(np.maximum(tail_degrees, 2)), 0, np.float32),
        entity_ids=tf.constant(node_ids),
        relation_ids=tf.constant(relation_ids[graph.relation_indices]),
    )
