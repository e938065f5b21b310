"""EASE: Steck, WWW 2019. Large catalogs use his sparse approximation, NeurIPS 2019."""

import numpy as np
import scipy.linalg
import scipy.sparse

from configs.models.collaborative import EaseSettings
from preprocessing.sparse import keep_top_entries
from serving.scoring.ops.csr_matrix import CsrMatrix
from serving.scoring.scorers.linear import LinearScorer
from serving.scoring.terms import DenseBySparse, build_term
from trainer.layers.linear.item_weights import ENTRY_BYTES
from trainer.models.base.model import Model
from trainer.models.collaborative.item_based import build_item_based_scorer

DENSE_ENTRY_BYTES = 3 * 4
"""A float32 entry of the inverse, and the copies that exporting makes of it."""
MAX_NEIGHBORHOOD_SIZE = 4096
GRAM_BLOCK_SIZE = 512
RANDOM_WALK_STEPS = 3


class Ease(Model):
    """scores = R W for the interaction matrix R, where

        P = (R^T R + lambda I)^-1        W_ij = -P_ij / P_jj        W_jj = 0

    lambda is `regularization`. The solution is exact if an M x M or an N x N matrix fits in `memory_gb`.
    """

    settings_class = EaseSettings
    settings: EaseSettings

    def build_scorer(self) -> LinearScorer:
        positives = self.data.positives
        regularization = self.settings.regularization
        num_users, num_items = positives.shape
        budget_bytes = self.settings.memory_gb * 1e9
        max_dense_size = int(np.sqrt(budget_bytes / DENSE_ENTRY_BYTES))
        if min(num_users, num_items) > max_dense_size:
            neighborhood_size = max(2, min(MAX_NEIGHBORHOOD_SIZE, max_dense_size // 2))
            weights_per_item = max(1, int(budget_bytes / 2 / ENTRY_BYTES / num_items))
            weights = _solve_neighborhoods(positives, regularization, neighborhood_size, weights_per_item)
            return build_item_based_scorer(positives, weights)
        if num_users < num_items:
            return _build_dual_scorer(positives, regularization)
        return LinearScorer.from_products((positives, solve_item_weights(positives, regularization)))


def solve_item_weights(positives: scipy.sparse.sparray, regularization: float) -> np.ndarray:
    """Compute the exact W [M, M] for R = `positives` and lambda = `regularization`."""
    weights = _invert_gram_matrix(positives, regularization)
    weights /= -weights.diagonal().copy()
    np.fill_diagonal(weights, 0)
    return weights


def _invert_gram_matrix(matrix: scipy.sparse.sparray, regularization: float) -> np.ndarray:
    """Compute (matrix^T matrix + regularization I)^-1 in place, in one float32 array."""
    size = matrix.shape[1]
    transposed = matrix.T.tocsr()
    matrix = matrix.tocsr()
    gram = np.empty((size, size), np.float32)
    for start in range(0, size, GRAM_BLOCK_SIZE):
        block = slice(start, start + GRAM_BLOCK_SIZE)
        (transposed[block] @ matrix).toarray(out=gram[block])
    gram[np.diag_indices(size)] += regularization
    return scipy.linalg.inv(gram.T, overwrite_a=True, check_finite=False, assume_a="pos").T


def _build_dual_scorer(positives: scipy.sparse.csr_array, regularization: float) -> LinearScorer:
    """Build the exact scorer from the N x N matrix K = (R R^T + lambda I)^-1.

    R P = K R and lambda P_jj = 1 - r_j^T K r_j, so R W = R - K R / diag(P).
    """
    num_items = positives.shape[1]
    inverse = _invert_gram_matrix(positives.T, regularization)
    transposed = positives.T.tocsr()
    blocks = (transposed[start : start + GRAM_BLOCK_SIZE] for start in range(0, num_items, GRAM_BLOCK_SIZE))
    diagonal = (1 - np.concatenate([(block * (block @ inverse)).sum(1) for block in blocks])) / regularization
    dual_term = build_term(inverse, positives * (-1 / diagonal))
    assert isinstance(dual_term, DenseBySparse)
    # To score the items outside a new history r, its row of K is -r R^T K / lambda.
    dual_term = dual_term._replace(item_users=CsrMatrix.from_scipy(transposed / -regularization))
    return LinearScorer((dual_term, build_term(positives, scipy.sparse.eye_array(num_items))))


def _solve_neighborhoods(
    positives: scipy.sparse.csr_array, regularization: float, neighborhood_size: int, weights_per_item: int
) -> scipy.sparse.csr_array:
    """Approximate W [M, M] by solving EASE exactly within overlapping neighborhoods of related items.

    A neighborhood's core is the unsolved items that a random walk from the most popular unsolved item reaches most.
    Each item of the core keeps its `weights_per_item` largest weights.
    """
    num_items = positives.shape[1]
    transposed = positives.T.tocsr()
    popularity = transposed.sum(1) + 1e-9
    user_scales = 1 / np.maximum(positives.sum(1), 1)

    def propagate_values(values: np.ndarray) -> np.ndarray:
        return transposed @ (user_scales * (positives @ values))

    is_unsolved = np.ones(num_items, bool)
    blocks = []
    cores = []
    while is_unsolved.any():
        affinity = (np.arange(num_items) == np.argmax(popularity * is_unsolved)).astype(np.float32)
        for _ in range(RANDOM_WALK_STEPS):
            affinity = propagate_values(affinity) / popularity
        core_size = min(is_unsolved.sum(), max(1, neighborhood_size // 4))
        core = np.argsort(np.where(is_unsolved, -affinity, np.inf), kind="stable")[:core_size]

        is_core = np.bincount(core, minlength=num_items).astype(np.float32)
        similarity = np.where(is_core, -np.inf, propagate_values(is_core / np.sqrt(popularity)) / popularity**0.25)
        members = np.concatenate([core, np.argsort(-similarity, kind="stable")[: neighborhood_size - core_size]])

        core_weights = solve_item_weights(transposed[members].T, regularization)[:, :core_size].T
        top = keep_top_entries(scipy.sparse.csr_array(core_weights), weights_per_item)
        del core_weights  # A view of the dense solution, which must be freed before the next one is allocated.
        blocks.append(scipy.sparse.csr_array((top.data, members[top.indices], top.indptr), (core_size, num_items)))
        cores.append(core)
        is_unsolved[core] = False
    return scipy.sparse.vstack(blocks, "csr")[np.argsort(np.concatenate(cores))].T.tocsr()
