"""Weighted least squares over all user-item pairs: one half-step of implicit alternating least squares."""

import numpy as np
import scipy.sparse
import tensorflow as tf

from serving.scoring.ridge import solve_ridge_regression
from trainer.layers.graph.propagation import build_sparse_product, compute_edge_dots
from trainer.layers.ops.vectors import compute_dots

FOLD_IN_ALPHA = 5.0
FOLD_IN_PENALTY = 1.0
FOLD_IN_STEPS = 3
IMPUTATION_PENALTY = 0.01


class LeastSquares:
    """The least-squares problems of all rows of `positives`, solved together by conjugate gradients.

    For the fixed factors Q, each row u solves (Q^T C_u Q + l_u I) p_u = Q^T C_u r_u + l_u prior_u, where r_u is 1 at
    the row's positives and C_u holds the confidences.

    Args:
        positives: [N, M] sample weights: users by items, or the transpose.
        alpha: The confidence of a pair is 1 + `alpha` times its sample weight.
        penalty: l_u, as a scalar or [N].
        step_count: The number of conjugate-gradient steps in `solve`.
    """

    def __init__(
        self, positives: scipy.sparse.csr_array, alpha: float, penalty: np.ndarray | float, step_count: int
    ) -> None:
        self.shape = positives.shape
        self.step_count = step_count
        self.indices = tf.constant(np.stack(positives.tocoo().coords, 1), tf.int64)
        self.extra_confidence = tf.constant(alpha * positives.data)
        self.penalty = tf.constant(np.broadcast_to(penalty, self.shape[:1])[:, None], tf.float32)

    def solve(self, initial: tf.Tensor, fixed: tf.Tensor, prior: tf.Tensor | None = None) -> tf.Tensor:
        """Return P [N, d], starting from `initial` [N, d], for Q = `fixed` [M, d] and the optional `prior` [N, d]."""
        # In the eigenbasis of Q^T Q, the term that all rows share is diagonal, which gives a free preconditioner.
        eigenvalues, basis = tf.linalg.eigh(compute_gram_matrix(fixed))
        fixed = fixed @ basis
        solution = initial @ basis
        diagonal = tf.maximum(eigenvalues, 0) + self.penalty

        def sum_fixed_factors(weights: tf.Tensor) -> tf.Tensor:
            return build_sparse_product(self.indices, weights, self.shape)(fixed)

        predictions = compute_edge_dots(solution, fixed, self.indices)
        residual = sum_fixed_factors(1 + self.extra_confidence * (1 - predictions)) - diagonal * solution
        if prior is not None:
            residual += self.penalty * (prior @ basis)
        direction = residual / diagonal
        squared_norm = compute_dots(residual, direction)
        for step in range(self.step_count):
            direction_dots = compute_edge_dots(direction, fixed, self.indices)
            # This form of the curvature needs no sparse product, which saves one in the last step.
            curvature = compute_dots(direction, diagonal * direction)
            curvature += tf.math.unsorted_segment_sum(
                self.extra_confidence * tf.square(direction_dots), self.indices[:, 0], self.shape[0]
            )
            step_size = tf.math.divide_no_nan(squared_norm, curvature)[:, None]
            solution += step_size * direction
            if step + 1 < self.step_count:
                sparse_term = sum_fixed_factors(self.extra_confidence * direction_dots)
                residual -= step_size * (diagonal * direction + sparse_term)
                previous_squared_norm = squared_norm
                squared_norm = compute_dots(residual, residual / diagonal)
                beta = tf.math.divide_no_nan(squared_norm, previous_squared_norm)[:, None]
                direction = residual / diagonal + beta * direction
        return tf.matmul(solution, basis, transpose_b=True)


def compute_gram_matrix(vectors: tf.Tensor) -> tf.Tensor:
    """Compute V^T V [d, d] for `vectors` V [N, d]."""
    return tf.matmul(vectors, vectors, transpose_a=True)


def fold_in_users(positives: scipy.sparse.csr_array, item_embeddings: np.ndarray, is_warm: np.ndarray) -> np.ndarray:
    """Fit user embeddings [N, d] to `positives`, given `item_embeddings` [M, d] with a scale near 1.

    Only the items where `is_warm` [M] is true contribute.
    """
    problem = LeastSquares(positives, FOLD_IN_ALPHA, FOLD_IN_PENALTY * is_warm.sum(), FOLD_IN_STEPS)
    initial = tf.zeros([positives.shape[0], item_embeddings.shape[1]])
    return problem.solve(initial, tf.constant(item_embeddings * is_warm[:, None], tf.float32)).numpy()


def impute_vectors(
    vectors: np.ndarray, features: np.ndarray, is_known: np.ndarray, is_example: np.ndarray
) -> np.ndarray:
    """Replace unknown vectors with the predictions of a ridge regression on their features.

    Args:
        vectors: [M, d].
        features: [M, k].
        is_known: [M] the vectors to keep.
        is_example: [M] the vectors to fit the regression on.
    """
    if is_known.all() or not is_example.any():
        return vectors
    weights, intercept = solve_ridge_regression(features[is_example], vectors[is_example], IMPUTATION_PENALTY)
    return np.where(is_known[:, None], vectors, (features @ weights + intercept).astype(np.float32))
