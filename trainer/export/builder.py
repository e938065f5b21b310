"""Derives what an export needs from a ranker: fold-in, item similarity, explanations and a search index."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import tensorflow as tf

from configs.job import ExportConfig
from configs.models import ModelSettings
from preprocessing.dataset.reader import Dataset
from preprocessing.dataset.training_data import TrainingData
from serving.retrieval.ivf_index import RECALL_CUTOFF, IvfIndex, build_ivf_index
from serving.retrieval.ranker import Ranker
from serving.retrieval.recommender import Recommender, TopItems
from serving.saved_model.signatures import RecommenderModule
from serving.scoring.ops.csr_matrix import CsrMatrix
from serving.scoring.ops.top_k import find_top_k
from serving.scoring.query import Query
from serving.scoring.scorer import Scorer
from serving.scoring.similarity import ItemSimilarity, TermSimilarity
from serving.scoring.terms import Factors, HistoryTerm, build_term
from trainer.evaluation.ranking import split_user_batches
from trainer.export.explanation_tables import build_explainer
from trainer.layers.linear.item_weights import compute_cooccurrence_weights, densify_weights
from trainer.models import get_model_class
from trainer.privacy.account_groups import build_singleton_groups, get_account_groups

logger = logging.getLogger(__name__)

FALLBACK_NEIGHBOR_COUNT = 50
MAX_PRECOMPUTED_SCORES = 1 << 34


def build_recommender(
    ranker: Ranker, members: Sequence[ModelSettings], dataset: Dataset, data: TrainingData, config: ExportConfig
) -> tuple[RecommenderModule, dict[str, Any]]:
    """Build the module to export.

    Args:
        ranker: The fitted scorer with its catalog.
        members: The settings of the models that the scorer consists of, best first.
        dataset: The source of the ID vocabularies.
        data: The data that the scorer was fitted to.
        config: The `export` settings.

    Returns:
        The module, and the `search` entry of `metrics.json`.
    """
    min_accounts = config.min_accounts
    groups = get_account_groups(data, min_accounts) if min_accounts else build_singleton_groups(data.positives)
    ranker = ranker._replace(scorer=ranker.scorer.fit_fold_in(data.positives, groups))
    ranker, item_similarity = _add_item_to_item_fallback(ranker, data)
    ivf_index, search = _select_search_method(ranker, config)
    category_names, item_categories = data.read_categories()
    category_items = scipy.sparse.vstack([item_categories.T, scipy.sparse.csr_array((1, data.num_items))])
    recommender = Recommender(
        ranker=ranker,
        positives=CsrMatrix.from_scipy(data.positives),
        group_indices=tf.constant(groups.group_indices, tf.int32),
        category_items=CsrMatrix.from_scipy(category_items),
        has_embedding=tf.constant(_find_embedded_items(ranker.scorer, members[0], data)),
        item_similarity=item_similarity,
        explainer=build_explainer(ranker.scorer.components, item_similarity, members, data, config),
        ivf_index=ivf_index,
        precomputed=_precompute_recommendations(ranker, config.top_k),
    )
    user_vocabulary_path = dataset.get_vocabulary_path("user")
    item_vocabulary_path = dataset.get_vocabulary_path("item")
    return RecommenderModule(recommender, user_vocabulary_path, item_vocabulary_path, category_names, config), search


def _add_item_to_item_fallback(ranker: Ranker, data: TrainingData) -> tuple[Ranker, ItemSimilarity]:
    """Use co-occurrence weights for a request's items and for item similarity, where the scorer supports neither."""
    similarity = ranker.scorer.item_similarity
    if similarity is not None and ranker.scorer.reads_history:
        return ranker, similarity
    term = _build_cooccurrence_term(data.positives)
    if not ranker.scorer.reads_history:
        ranker = ranker._replace(history_fallback=term)
    return ranker, TermSimilarity((term,)) if similarity is None else similarity


def _build_cooccurrence_term(positives: scipy.sparse.csr_array) -> HistoryTerm:
    """Build a term whose stored histories are empty, so that it applies only to a request's items."""
    weights = compute_cooccurrence_weights(positives, max_neighbors=FALLBACK_NEIGHBOR_COUNT)
    term = build_term(scipy.sparse.csr_array(positives.shape), densify_weights(weights))
    assert not isinstance(term, Factors)
    return term


def _select_search_method(ranker: Ranker, config: ExportConfig) -> tuple[IvfIndex | None, dict[str, Any]]:
    dot_product = ranker.dot_product
    if dot_product is None or ranker.num_items < config.approximate_from:
        return None, {"kind": "exact"}
    index, recall = build_ivf_index(ranker, dot_product, config.min_recall)
    kind = "approximate" if index else "exact"
    logger.info(
        "Approximate search has a recall@%d of %.1f%%, so the export uses %s search.", RECALL_CUTOFF, 100 * recall, kind
    )
    return index, {"kind": kind, f"approximate_recall@{RECALL_CUTOFF}": recall}


def _find_embedded_items(scorer: Scorer, settings: ModelSettings, data: TrainingData) -> np.ndarray:
    """Return [M] whether the model represents each item. The item-to-item fallback covers only warm items."""
    if scorer.item_similarity is None or not get_model_class(settings.name).embeds_new_items:
        return data.is_warm
    return np.ones_like(data.is_warm) if scorer.eligible_items is None else scorer.eligible_items.numpy()


def _precompute_recommendations(ranker: Ranker, k: int) -> TopItems | None:
    """Compute the top `k` items of user -1 and of every user, if the scorer is expensive and the cost is bounded."""
    users = np.arange(-1, len(ranker.is_known), dtype=np.int32)
    if not ranker.scorer.prefers_precomputation or len(users) * ranker.scores_per_user > MAX_PRECOMPUTED_SCORES:
        return None

    @tf.function(autograph=False)
    def recommend_batch(user_indices: tf.Tensor) -> TopItems:
        return find_top_k(ranker.score_items(Query.from_users(user_indices)), k)

    items, scores = zip(*map(recommend_batch, split_user_batches(users, ranker)), strict=True)
    return tf.concat(items, 0)[: len(users)], tf.concat(scores, 0)[: len(users)]
