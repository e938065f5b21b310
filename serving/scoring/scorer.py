"""The scorer protocol: the only interface between a fitted model and evaluation or export.

Both run the same scorer, so measured and served rankings are the same computation.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import scipy.sparse
import tensorflow as tf

from serving.scoring.catalog import Catalog
from serving.scoring.fold_in import AccountGroups
from serving.scoring.query import Query
from serving.scoring.rating_scale import RatingScale
from serving.scoring.similarity import ItemSimilarity
from serving.scoring.terms import Factors, SparseBySparse, Term

type FollowsRestriction = Callable[[tuple[Term, ...], tf.Tensor], tuple[tuple[Term, ...], tf.Tensor]]
"""A privacy rule. It maps a linear scorer's terms and cold-start users to those that may be served."""


class Topics(NamedTuple):
    """The K topics of a review model."""

    item_topics: tf.Tensor
    """[M, K] each item's topic distribution."""
    topic_words: tf.Tensor
    """[K, V] each topic's distribution over the words of `word_indices`."""
    word_indices: tf.Tensor
    labels: tf.Tensor
    """[K] each topic's most characteristic words."""


@dataclasses.dataclass(frozen=True)
class ScoreComponents:
    """What is known about the structure of a score. The `explain` and `score_parts` signatures are derived from it."""

    factors: Factors | None = None
    """The latent-factor term of the score."""
    named_terms: dict[str, Term] = dataclasses.field(default_factory=dict)
    """Terms that add up to the score."""
    social_terms: tuple[SparseBySparse, ...] = ()
    topics: Topics | None = None
    """The topics that the first K dimensions of `factors` represent."""
    is_additive: bool = False
    """Whether the weights of an explanation are summands of the score."""


class DotProduct(Protocol):
    """Scores that are the dot product of a query embedding and an item embedding."""

    @property
    def item_embeddings(self) -> tf.Tensor:
        """[W, d]"""

    def encode_query(self, query: Query) -> tf.Tensor:
        """Return [B, d] query embeddings."""


class Scorer(Protocol):
    """Scores items for a batch of queries.

    An implementation is a frozen dataclass that subclasses `Scorer` and defines `score_items`. Every other member has
    a default. A field may override a property if the field has a default value.

    The fields are nests of tensors and static Python values, so a scorer can be an argument of a `tf.function`, and
    an export can replace its tensors with variables. Scoring may use only the ops of `op_allowlist.ALLOWED_OPS`, and
    a row of the result may depend only on that row of the query.

    `Ranker` applies exclusions, the rating scale and the popularity fallback to the result. A scorer must accept
    user -1, but its scores for a query that it cannot personalize are discarded.

    Shapes use B queries, N users, M items and the padded width W of the catalog.
    """

    @abc.abstractmethod
    def score_items(self, query: Query, catalog: Catalog) -> tf.Tensor:
        """Return the [B, W] scores of all items. Those of padding and excluded items may be any finite number."""

    def score_pairs(self, query: Query, items: tf.Tensor, catalog: Catalog) -> tf.Tensor:
        """Return the [B, L] scores of `items` [B, L], which are valid indices and may be excluded items."""
        return tf.gather(self.score_items(query, catalog), items, batch_dims=1)

    def can_personalize(self, query: Query) -> tf.Tensor:
        """Return [B] whether the inputs of a request query are enough to score a user who is not known."""
        return query.has_new_items | query.has_follows

    @property
    def cold_start_users(self) -> tf.Tensor | None:
        """[N] the users who can be scored although they have no positives. See `apply_follows_restriction`."""
        return None

    @property
    def eligible_items(self) -> tf.Tensor | None:
        """[M] the items that may be recommended. None if all may."""
        return None

    @property
    def rating_scale(self) -> RatingScale | None:
        """The scale, if the scores predict ratings."""
        return None

    @property
    def predicts_probabilities(self) -> bool:
        """Whether `score_pairs` returns click probabilities."""
        return False

    @property
    def scores_pairs_directly(self) -> bool:
        """Whether `score_pairs` avoids scoring the entire catalog."""
        return False

    @property
    def masks_scores(self) -> bool:
        """Whether `score_items` has already applied `Catalog.mask_scores`, so that `Ranker` need not repeat it."""
        return False

    @property
    def score_matrix_count(self) -> int:
        """The number of [B, W] matrices that `score_items` holds at once, which bounds the batch size."""
        return 1

    @property
    def prefers_precomputation(self) -> bool:
        """Whether scoring is so expensive that an export should store every user's plain recommendations."""
        return False

    @property
    def feature_defaults(self) -> dict[str, tf.Tensor]:
        """A neutral value for each request feature. `recommend` gets a batched input of its name, dtype and shape."""
        return {}

    def fit_fold_in(self, positives: scipy.sparse.csr_array, groups: AccountGroups) -> Scorer:
        """Return a scorer that also accepts request queries. The export builder calls this once."""
        return self

    @property
    def reads_history(self) -> bool:
        """Whether, after `fit_fold_in`, a request's items affect the scores. If not, item-to-item scores are added."""
        return False

    @property
    def item_similarity(self) -> ItemSimilarity | None:
        """The model's own similarity, after `fit_fold_in`. If None, an export uses item-to-item weights."""
        return None

    @property
    def dot_product(self) -> DotProduct | None:
        """The dot product that `score_items` equals, if there is one. It enables approximate search."""
        return None

    @property
    def components(self) -> ScoreComponents:
        return ScoreComponents()

    def apply_follows_restriction(self, restriction: FollowsRestriction) -> Scorer:
        """Return a scorer whose scores reveal no single account that a user follows.

        Raises:
            NotImplementedError: If the scorer has `cold_start_users` and does not override this method. It may return
                itself if it does not score them from their follows.
        """
        if self.cold_start_users is not None:
            raise NotImplementedError(
                f"{type(self).__name__} has cold_start_users, so it must implement apply_follows_restriction."
            )
        return self

    def is_finite(self) -> bool:
        tensors = filter(tf.is_tensor, tf.nest.flatten(self))
        return all(np.isfinite(tf.reduce_sum(tensor)) for tensor in tensors if tensor.dtype.is_floating)

    def __tf_flatten__(self) -> tuple[tuple[str, ...], tuple[Any, ...]]:
        """Expose the dataclass's fields to `tf.nest` and `tf.function`."""
        names = tuple(field.name for field in dataclasses.fields(self))  # type: ignore[arg-type]
        return names, tuple(getattr(self, name) for name in names)

    @classmethod
    def __tf_unflatten__(cls, names: tuple[str, ...], values: tuple[Any, ...]) -> Self:
        return cls(**dict(zip(names, values, strict=True)))
