"""Spectral initialization of Poisson factorization, which converges to a poor local optimum from random values."""

import numpy as np
import scipy.linalg
import scipy.sparse

from trainer.layers.graph.propagation import normalize_rows

POWER_ITERATIONS = 8
VARIMAX_ITERATIONS = 20
POPULARITY_DAMPING = 0.25


def compute_community_memberships(
    positives: scipy.sparse.csr_array, num_communities: int, rng: np.random.Generator
) -> np.ndarray:
    """Cluster the users softly by their interactions.

    The memberships are the leading left singular vectors after a varimax rotation, which makes each vector large on a
    few users and near zero on the rest (Rohe and Zeng, 2023).

    Returns:
        [N, num_communities] positive memberships. Each row sums to 1.
    """
    damping = scipy.sparse.diags_array(np.maximum(positives.sum(0), 1) ** -POPULARITY_DAMPING)
    matrix = (normalize_rows(positives, 0.5) @ damping).astype(np.float32)
    loadings = _rotate_varimax(_compute_singular_basis(matrix, min(num_communities, *matrix.shape), rng))
    skew_signs = np.sign((loadings * loadings * loadings).sum(0))
    memberships = np.maximum(loadings * skew_signs, 0)
    memberships = np.pad(memberships, [(0, 0), (0, num_communities - memberships.shape[1])]) + 1e-6
    return memberships / memberships.sum(1, keepdims=True)


def _compute_singular_basis(matrix: scipy.sparse.csr_array, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Approximate an orthonormal basis of the `rank` leading left singular vectors by power iteration."""
    basis = rng.standard_normal((matrix.shape[0], rank), np.float32)
    for _ in range(POWER_ITERATIONS):
        basis = scipy.linalg.qr(matrix @ (matrix.T @ basis), mode="economic")[0]
    return basis


def _rotate_varimax(basis: np.ndarray) -> np.ndarray:
    loadings = basis
    for _ in range(VARIMAX_ITERATIONS):
        squares = loadings * loadings
        loadings = basis @ scipy.linalg.polar(basis.T @ (loadings * (squares - squares.mean(0))))[0]
    return loadings
