"""Top-k search and updates on [B, W] score matrices, where W is the padded number of items."""

import numpy as np
import tensorflow as tf

from serving.scoring.ops.indexing import select_where

NO_SCORE = float(np.finfo(np.float32).min)
"""The score of an excluded or unknown item. It is finite, since strict JSON has no infinity."""
SCORE_FLOOR = -1e30
"""A bound between `NO_SCORE` and every real score. Subtracting it does not overflow."""
ITEM_GROUP_SIZE = 32
"""Score rows are padded to a multiple of this, so that top-k search can reduce them in groups."""


def compute_padded_width(num_items: int) -> int:
    return -(-num_items // ITEM_GROUP_SIZE) * ITEM_GROUP_SIZE


def find_top_k(scores: tf.Tensor, k: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Find the best items of each row of `scores` [B, W]. Ties go to the lower index.

    Returns:
        [B, k] item indices, padded with -1 where fewer than `k` items have a score, and their [B, k] scores.
    """
    width = scores.shape[1]
    if k > width:
        scores = tf.pad(scores, [(0, 0), (0, k - width)], constant_values=NO_SCORE)
    if width < 4 * k * ITEM_GROUP_SIZE:
        top_scores, items = tf.math.top_k(scores, k)
    else:
        # The k best items lie in the k groups with the highest maxima, and a maximum costs far less than a sort.
        groups = tf.reshape(scores, [-1, width // ITEM_GROUP_SIZE, ITEM_GROUP_SIZE])
        top_groups = tf.sort(tf.math.top_k(tf.reduce_max(groups, -1), k).indices)
        group_scores = tf.reshape(tf.gather(groups, top_groups, batch_dims=1), [-1, k * ITEM_GROUP_SIZE])
        top_scores, indices = tf.math.top_k(group_scores, k)
        first_items = tf.gather(top_groups, indices // ITEM_GROUP_SIZE, batch_dims=1) * ITEM_GROUP_SIZE
        items = first_items + indices % ITEM_GROUP_SIZE
    return tf.where(top_scores > NO_SCORE, items, -1), top_scores


def mask_items(scores: tf.Tensor, positions: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
    """Set `scores[positions, items]` to `NO_SCORE`."""
    return mask_flat_indices(scores, positions * scores.shape[1] + items)


def mask_flat_indices(scores: tf.Tensor, flat_indices: tf.Tensor) -> tf.Tensor:
    """Set the entries of `scores` at the row-major `flat_indices` to `NO_SCORE`."""
    return _update_flat_scores(scores, flat_indices, tf.fill(tf.shape(flat_indices), NO_SCORE))


def scatter_scores(scores: tf.Tensor, items: tf.Tensor, item_scores: tf.Tensor) -> tf.Tensor:
    """Overwrite the `scores` of `items` [B, L] with `item_scores` [B, L]. Item -1 is skipped."""
    flat_indices = tf.range(tf.shape(items)[0])[:, None] * scores.shape[1] + items
    return _update_flat_scores(scores, *select_where(items >= 0, flat_indices, item_scores))


def shift_below_zero(scores: tf.Tensor, thresholds: tf.Tensor) -> tf.Tensor:
    """Shift each row of `scores`, so that those up to its entry of `thresholds` [B, 1] are at most -1."""
    return scores - tf.maximum(thresholds, SCORE_FLOOR) - 1


def _update_flat_scores(scores: tf.Tensor, flat_indices: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    flat_scores = tf.tensor_scatter_nd_update(tf.reshape(scores, [-1]), flat_indices[:, None], values)
    return tf.reshape(flat_scores, [-1, scores.shape[1]])
