"""Evaluation of an exported version through its serving signatures."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from preprocessing.columns import Columns
from preprocessing.dataset.reader import Dataset
from serving.saved_model.servable import Servable
from trainer.evaluation.ranking import Ranking, find_top_k_ranks

SCORES_PER_REQUEST = 1 << 22


class ExportEvaluator:
    """Queries an export by ID, and reports results by the user and item indices of a dataset."""

    def __init__(self, version_directory: str, dataset: Dataset) -> None:
        """Load the export in `version_directory`, which may have been trained on another dataset."""
        self.servable = Servable(version_directory)
        self.user_ids = np.array(dataset.read_ids("user"), object)
        self.item_ids = np.array(dataset.read_ids("item"), object)

    def rank_targets(
        self, targets: scipy.sparse.csr_array, users: np.ndarray, excluded: scipy.sparse.csr_array | None = None
    ) -> Ranking:
        """Request `export.top_k` recommendations for each user, and locate the user's target items.

        Args:
            targets: [N, M] held-out positives of all users.
            users: [U] indices of the users to evaluate.
            excluded: [N, M] items to exclude, besides those that the export excludes.
        """
        num_requests = min(1 + len(users) * len(self.item_ids) // SCORES_PER_REQUEST, len(users))
        top_k_ids = np.concatenate(
            [self._request_top_k(batch, excluded) for batch in np.array_split(users, num_requests)]
        )
        indices = pc.index_in(pa.array(top_k_ids.ravel(), pa.string()), pa.array(self.item_ids))
        top_k_items = indices.fill_null(-1).to_numpy().reshape(top_k_ids.shape)
        targets = targets[users]
        ranks = find_top_k_ranks(top_k_items, targets.tocoo().row, targets.indices)
        return Ranking(users, targets, ranks, top_k_items, len(self.item_ids))

    def compute_squared_errors(self, rows: Columns) -> np.ndarray:
        """Return the squared error of the predicted rating of each row."""
        request = {"user_id": self.user_ids[rows["user"]], "item_ids": self.item_ids[rows["item"], None]}
        predictions = self.servable.predict("rank", request)["scores"][:, 0].astype(np.float64)
        return (predictions - rows["rating"]) ** 2

    def _request_top_k(self, users: np.ndarray, excluded: scipy.sparse.csr_array | None) -> np.ndarray:
        request = {"user_id": self.user_ids[users]}
        top_k_ids = self.servable.predict("serving_default", request)["item_ids"]
        if excluded is None or not excluded[users].nnz:
            return top_k_ids
        request |= dict.fromkeys(("recent_items", "follows", "categories"), np.full((len(users), 1), "", object))
        request["exclude"] = self._pad_item_ids(excluded[users])
        request["k"] = np.full(len(users), top_k_ids.shape[1])
        return self.servable.predict("recommend", request)["item_ids"]

    def _pad_item_ids(self, matrix: scipy.sparse.csr_array) -> np.ndarray:
        """Return the item IDs of each row of `matrix`, padded with empty strings."""
        lengths = np.diff(matrix.indptr)
        item_ids = np.full((len(lengths), lengths.max()), "", object)
        item_ids[np.arange(lengths.max()) < lengths[:, None]] = self.item_ids[matrix.indices]
        return item_ids
