"""A scorer that is a sum of matrix products."""

import dataclasses
from typing import Any

import scipy.sparse
import tensorflow as tf

from serving.scoring.catalog import Catalog
from serving.scoring.fold_in import AccountGroups, FoldIn
from serving.scoring.ops.csr_matrix import CsrMatrix
from serving.scoring.query import Query
from serving.scoring.rating_scale import RatingScale
from serving.scoring.scorer import FollowsRestriction, ScoreComponents, Scorer, Topics
from serving.scoring.similarity import FactorSimilarity, ItemSimilarity, TermSimilarity
from serving.scoring.terms import Factors, HistoryTerm, Matrix, Term, build_term, is_social_term, score_term_pairs


@dataclasses.dataclass(frozen=True)
class LinearScorer(Scorer):
    """The sum of `terms`, each a users-by-items product of two dense or sparse matrices."""

    terms: tuple[Term, ...]
    term_names: tuple[str, ...] = ()
    """The name of each term, if the export should have the `score_parts` signature."""
    cold_start_users: tf.Tensor | None = None
    eligible_items: tf.Tensor | None = None
    rating_scale: RatingScale | None = None
    topics: Topics | None = None
    item_similarity: ItemSimilarity | None = None

    @classmethod
    def from_products(cls, *pairs: tuple[Matrix, Matrix], **fields: Any) -> LinearScorer:
        """Create the sum of `left @ right` over `pairs`, with the other `fields` of the class."""
        return cls(tuple(build_term(left, right) for left, right in pairs), **fields)

    def score_items(self, query: Query, catalog: Catalog) -> tf.Tensor:
        first, *others = (term.score_items(query, catalog.padded_width) for term in self.terms)
        return sum(others, first)

    def score_pairs(self, query: Query, items: tf.Tensor, catalog: Catalog) -> tf.Tensor:
        return tf.add_n([score_term_pairs(term, query, items, catalog.padded_width) for term in self.terms])

    @property
    def scores_pairs_directly(self) -> bool:
        return all(isinstance(term, Factors) for term in self.terms)

    def fit_fold_in(self, positives: scipy.sparse.csr_array, groups: AccountGroups) -> LinearScorer:
        group_histories = CsrMatrix.from_scipy(groups.histories)

        def fit_term(term: Term) -> Term:
            if not isinstance(term, Factors):
                return term._replace(group_histories=group_histories)
            fold_in = FoldIn.from_embeddings(term.user_embeddings, term.item_embeddings, positives, groups)
            return term._replace(fold_in=fold_in)

        scorer = dataclasses.replace(self, terms=tuple(map(fit_term, self.terms)))
        return dataclasses.replace(scorer, item_similarity=scorer._build_similarity(positives))

    @property
    def reads_history(self) -> bool:
        return self.item_similarity is not None

    @property
    def dot_product(self) -> Factors | None:
        return self._factors if len(self.terms) == 1 else None

    @property
    def components(self) -> ScoreComponents:
        return ScoreComponents(
            factors=self._factors,
            named_terms=dict(zip(self.term_names, self.terms, strict=True)) if self.term_names else {},
            social_terms=tuple(filter(is_social_term, self.terms)),
            topics=self.topics,
            is_additive=bool(self._history_terms or self.term_names),
        )

    def apply_follows_restriction(self, restriction: FollowsRestriction) -> LinearScorer:
        if self.cold_start_users is None:
            return self
        terms, cold_start_users = restriction(self.terms, self.cold_start_users)
        return dataclasses.replace(self, terms=terms, cold_start_users=cold_start_users)

    @property
    def _factors(self) -> Factors | None:
        """The first term, if it is dense. A later dense term only breaks ties."""
        return self.terms[0] if isinstance(self.terms[0], Factors) else None

    @property
    def _history_terms(self) -> tuple[HistoryTerm, ...]:
        return tuple(term for term in self.terms if not isinstance(term, Factors) and not is_social_term(term))

    def _build_similarity(self, positives: scipy.sparse.csr_array) -> ItemSimilarity | None:
        if self._history_terms:
            return TermSimilarity(self._history_terms)
        return FactorSimilarity.from_factors(self._factors, positives) if self._factors else None
