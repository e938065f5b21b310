"""The items that a scorer scores, and which of them may be recommended to each user."""

from typing import NamedTuple

import scipy.sparse
import tensorflow as tf

from serving.scoring.ops.csr_matrix import CsrMatrix
from serving.scoring.ops.indexing import select_where
from serving.scoring.ops.top_k import NO_SCORE, compute_padded_width, mask_flat_indices


class Catalog(NamedTuple):
    """M items, whose score rows are padded to the width W."""

    popularity: tf.Tensor
    """[M] the fraction of users who have each item."""
    excluded: CsrMatrix
    """[N, M] the items that are not recommended to each user."""
    eligible_items: tf.Tensor | None = None
    """[M] whether each item may be recommended. None if all may."""

    @classmethod
    def from_shape(cls, shape: tuple[int, int]) -> Catalog:
        """Create a catalog without exclusions or popularity for `shape`, which is (N, M)."""
        return cls(tf.zeros([shape[1]]), CsrMatrix.from_scipy(scipy.sparse.csr_array(shape)))

    @property
    def num_items(self) -> int:
        return int(self.popularity.shape[0])

    @property
    def padded_width(self) -> int:
        return compute_padded_width(self.num_items)

    def pad_items(self, values: tf.Tensor) -> tf.Tensor:
        """Pad `values` [M] to [W] with 0 or false."""
        return tf.pad(values, [(0, self.padded_width - self.num_items)])

    def gather_excluded(self, user_indices: tf.Tensor) -> list[tf.Tensor]:
        """Return the batch positions and item indices of the exclusions of `user_indices` [B]. User -1 has none."""
        positions, items, _ = self.excluded.gather_rows(tf.maximum(user_indices, 0))
        return select_where(tf.gather(user_indices >= 0, positions), positions, items)

    def mask_scores(self, scores: tf.Tensor, user_indices: tf.Tensor) -> tf.Tensor:
        """Set the `scores` [B, W] of excluded items, ineligible items and padding to `NO_SCORE`."""
        width = self.padded_width
        if self.eligible_items is not None:
            scores = tf.where(self.pad_items(self.eligible_items), scores, NO_SCORE)
        positions, items = self.gather_excluded(user_indices)
        padding = tf.range(tf.size(user_indices))[:, None] * width + tf.range(self.num_items, width)
        return mask_flat_indices(scores, tf.concat([positions * width + items, tf.reshape(padding, [-1])], 0))
