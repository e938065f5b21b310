"""Two-stage scoring: a retriever selects candidates, and a reranker orders them."""

import dataclasses
from typing import Protocol

import scipy.sparse
import tensorflow as tf

from serving.scoring.catalog import Catalog
from serving.scoring.fold_in import AccountGroups
from serving.scoring.ops.indexing import map_tensors
from serving.scoring.ops.top_k import NO_SCORE, find_top_k, scatter_scores, shift_below_zero
from serving.scoring.query import Query
from serving.scoring.scorer import FollowsRestriction, ScoreComponents, Scorer
from serving.scoring.similarity import ItemSimilarity

PAIRS_PER_BLOCK = 1 << 13
MIN_PAIRS_PER_QUERY = 16


class PairModel(Protocol):
    """A nest of tensors that predicts clicks on given items."""

    @property
    def reads_history(self) -> bool:
        """Whether a request's items affect the logits."""

    def compute_logits(self, query: Query, items: tf.Tensor) -> tf.Tensor:
        """Return the [B, L] log odds of a click on `items` [B, L]."""


@dataclasses.dataclass(frozen=True)
class ClickScorer(Scorer):
    """The click probabilities of a pair model. A pair is expensive, so this is normally a reranker."""

    model: PairModel
    item_biases: tf.Tensor
    """[M] added to the model's logits."""

    def score_items(self, query: Query, catalog: Catalog) -> tf.Tensor:
        items = tf.tile(catalog.pad_items(tf.range(catalog.num_items))[None], [query.batch_size, 1])
        return self.score_pairs(query, items, catalog)

    def score_pairs(self, query: Query, items: tf.Tensor, catalog: Catalog) -> tf.Tensor:
        # A pair needs far more memory than its score, so queries are processed in blocks.
        item_count = tf.shape(items)[1]
        block_size = tf.maximum(PAIRS_PER_BLOCK // tf.maximum(item_count, MIN_PAIRS_PER_QUERY), 1)

        def append_block(start: tf.Tensor, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            end = start + block_size
            block_logits = self.model.compute_logits(*map_tensors(lambda tensor: tensor[start:end], (query, items)))
            return end, tf.concat([logits, block_logits], 0)

        _, logits = tf.while_loop(
            lambda start, _: start < query.batch_size,
            append_block,
            (0, tf.zeros([0, item_count])),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, items.shape[1]])),
            parallel_iterations=1,
        )
        return tf.sigmoid(logits + tf.gather(self.item_biases, items))

    def can_personalize(self, query: Query) -> tf.Tensor:
        return query.has_new_items

    @property
    def predicts_probabilities(self) -> bool:
        return True

    @property
    def scores_pairs_directly(self) -> bool:
        return True

    @property
    def reads_history(self) -> bool:
        return self.model.reads_history


@dataclasses.dataclass(frozen=True)
class TwoStageScorer(Scorer):
    """Reranks the retriever's best `num_candidates` items.

    Candidates get the reranker's probability, or else the softplus of its score. The other items follow below 0, in
    the retriever's order. A request query that the reranker cannot use gets the retriever's scores.
    """

    retriever: Scorer
    reranker: Scorer
    num_candidates: int

    def score_items(self, query: Query, catalog: Catalog) -> tf.Tensor:
        retriever_scores = catalog.mask_scores(self.retriever.score_items(query, catalog), query.user_indices)
        candidates, top_scores = find_top_k(retriever_scores, min(self.num_candidates, catalog.padded_width))
        candidate_scores = self.score_pairs(query, tf.maximum(candidates, 0), catalog)
        other_scores = shift_below_zero(retriever_scores, top_scores[:, -1:])
        other_scores = tf.where(retriever_scores > NO_SCORE, other_scores, NO_SCORE)
        scores = scatter_scores(other_scores, candidates, candidate_scores)
        if query.is_plain:
            return scores
        is_reranked = query.is_known | self.reranker.can_personalize(query)
        if not self.reranker.reads_history:
            is_reranked &= ~query.has_new_items
        return tf.where(is_reranked[:, None], scores, retriever_scores)

    def score_pairs(self, query: Query, items: tf.Tensor, catalog: Catalog) -> tf.Tensor:
        """Return the [B, L] scores that `items` would have as candidates."""
        scores = self.reranker.score_pairs(query, items, catalog)
        return scores if self.reranker.predicts_probabilities else tf.math.softplus(scores)

    def can_personalize(self, query: Query) -> tf.Tensor:
        return self.retriever.can_personalize(query)

    @property
    def cold_start_users(self) -> tf.Tensor | None:
        return self.retriever.cold_start_users

    @property
    def eligible_items(self) -> tf.Tensor | None:
        return self.retriever.eligible_items

    @property
    def predicts_probabilities(self) -> bool:
        return self.reranker.predicts_probabilities

    @property
    def scores_pairs_directly(self) -> bool:
        return self.reranker.scores_pairs_directly

    @property
    def masks_scores(self) -> bool:
        return True

    @property
    def score_matrix_count(self) -> int:
        return max(self.retriever.score_matrix_count, self.reranker.score_matrix_count)

    @property
    def feature_defaults(self) -> dict[str, tf.Tensor]:
        return self.retriever.feature_defaults | self.reranker.feature_defaults

    def fit_fold_in(self, positives: scipy.sparse.csr_array, groups: AccountGroups) -> TwoStageScorer:
        retriever = self.retriever.fit_fold_in(positives, groups)
        return dataclasses.replace(self, retriever=retriever, reranker=self.reranker.fit_fold_in(positives, groups))

    @property
    def reads_history(self) -> bool:
        return self.retriever.reads_history or self.reranker.reads_history

    @property
    def item_similarity(self) -> ItemSimilarity | None:
        return self.retriever.item_similarity

    @property
    def components(self) -> ScoreComponents:
        social_terms = self.retriever.components.social_terms + self.reranker.components.social_terms
        return ScoreComponents(social_terms=social_terms)

    def apply_follows_restriction(self, restriction: FollowsRestriction) -> TwoStageScorer:
        retriever = self.retriever.apply_follows_restriction(restriction)
        return dataclasses.replace(
            self, retriever=retriever, reranker=self.reranker.apply_follows_restriction(restriction)
        )
