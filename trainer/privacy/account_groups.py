"""Groups of similar accounts, which replace the accounts that a cold-start user follows.

Accounts are clustered by their histories, and each cluster is split into two groups. A followed account is represented
by a group of its nearest cluster that it is not in, so neither its items nor its embedding affect the result.
"""

import numpy as np
import scipy.sparse

from preprocessing.columns import compute_run_positions, mark_run_starts
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import cache_per_data
from preprocessing.sparse import count_pairs, keep_top_entries
from serving.scoring.fold_in import AccountGroups

MIN_GROUP_SIZE = 8
MAX_TREE_DEPTH = 10
MAX_GROUP_ITEMS = 100
EMBEDDING_DIM = 16
POWER_ITERATIONS = 3
ACCOUNTS_PER_BATCH = 1 << 14


@cache_per_data
def get_account_groups(data: TrainingData, min_accounts: int) -> AccountGroups:
    """Return the groups of `data`, which are built once, since every validation needs them."""
    return build_account_groups(data.positives, min_accounts)


def build_singleton_groups(positives: scipy.sparse.csr_array) -> AccountGroups:
    """Let each account with a history represent itself. For sites where activity is public."""
    user_count = positives.shape[0]
    group_indices = np.where(np.diff(positives.indptr) > 0, np.arange(user_count), -1)
    return AccountGroups(group_indices, scipy.sparse.eye_array(user_count, dtype=np.float32, format="csr"), positives)


def build_account_groups(positives: scipy.sparse.csr_array, min_accounts: int) -> AccountGroups:
    """Cluster the accounts that have positives. A group's history has the items of `min_accounts` members or more."""
    user_count = positives.shape[0]
    accounts = np.flatnonzero(np.diff(positives.indptr))
    max_cluster_count = len(accounts) // (2 * max(MIN_GROUP_SIZE, min_accounts))
    group_indices = np.full(user_count, -1)
    if not max_cluster_count:
        averaging = scipy.sparse.csr_array((1, user_count), dtype=np.float32)
        return AccountGroups(group_indices, averaging, averaging @ positives)

    depth = min(max_cluster_count.bit_length() - 1, MAX_TREE_DEPTH)
    vectors = _embed_histories(positives[accounts])
    member_groups = _assign_groups(vectors, depth)
    # The opposite parity guarantees that an account is no member of the group that represents it.
    group_indices[accounts] = 2 * _find_nearest_clusters(vectors, member_groups // 2) + 1 - member_groups % 2
    membership = count_pairs(member_groups, accounts, (2 << depth, user_count))
    averaging = (membership / membership.sum(1)[:, None]).tocsr()
    is_common = membership @ (positives > 0) >= min_accounts
    histories = ((averaging @ positives) * is_common).tocsr().astype(np.float32)
    return AccountGroups(group_indices, averaging, keep_top_entries(histories, MAX_GROUP_ITEMS))


def _embed_histories(histories: scipy.sparse.csr_array) -> np.ndarray:
    """Return [A, d] unit vectors in the leading singular subspace of the histories, found by subspace iteration."""
    normalized = (histories / np.sqrt(histories.power(2).sum(1))[:, None]).tocsr()
    basis = np.random.default_rng(0).standard_normal((histories.shape[1], EMBEDDING_DIM), np.float32)
    for _ in range(POWER_ITERATIONS):
        basis = np.linalg.qr(normalized.T @ (normalized @ basis)).Q
    return _normalize_rows(normalized @ basis)


def _assign_groups(vectors: np.ndarray, depth: int) -> np.ndarray:
    """Return [A] group indices, where groups 2c and 2c + 1 make up cluster c.

    Each level splits every cluster at the median of its principal direction, so all clusters are of equal size.
    """
    rng = np.random.default_rng(0)
    account_count = len(vectors)
    clusters = np.zeros(account_count, np.int64)
    for level in range(depth + 1):
        membership = count_pairs(clusters, np.arange(account_count), (1 << level, account_count))
        sizes = np.bincount(clusters)[clusters]
        centered = vectors - (membership @ vectors)[clusters] / sizes[:, None].astype(np.float32)
        projections = rng.standard_normal(account_count, np.float32)
        for _ in range(2 * POWER_ITERATIONS):
            directions = _normalize_rows((membership * projections) @ centered)
            projections = np.vecdot(centered, directions[clusters])
        order = np.lexsort((projections, clusters))
        ranks = np.empty(account_count, np.int64)
        ranks[order] = compute_run_positions(mark_run_starts(clusters[order]))
        # The last level alternates, so that the two groups of a cluster resemble each other.
        clusters = 2 * clusters + (ranks % 2 if level == depth else 2 * ranks // sizes)
    return clusters


def _find_nearest_clusters(vectors: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return [A] the cluster with the most similar centroid. Equal sizes put many accounts in another one."""
    membership = count_pairs(clusters, np.arange(len(vectors)), (clusters.max() + 1, len(vectors)))
    centroids = _normalize_rows(membership @ vectors)
    batches = np.array_split(vectors, 1 + len(vectors) // ACCOUNTS_PER_BATCH)
    return np.concatenate([np.argmax(batch @ centroids.T, 1) for batch in batches])


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
