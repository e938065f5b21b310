"""The targets, users, ratings and impressions of one held-out split."""

import functools

import numpy as np

from preprocessing.columns import (
    Columns,
    DataSplit,
    concatenate_rows,
    encode_pairs,
    is_positive,
    select_rated_rows,
    select_rows,
)
from preprocessing.dataset.reader import Dataset
from preprocessing.dataset.training_data import TrainingData
from serving.retrieval.ranker import Ranker
from serving.scoring.scorer import Scorer
from serving.scoring.scorers.linear import LinearScorer
from trainer.evaluation.ranking import find_target_users
from trainer.layers.sampling import sample_excluding

MAX_EVALUATION_SCORES = 1 << 32
"""If ranking the catalog for every user would compute more scores, the users are sampled."""
MIN_SAMPLED_USERS = 20_000


def sample_users(users: np.ndarray, count: int) -> np.ndarray:
    """Return a sorted, deterministic sample of at most `count` users."""
    return np.sort(np.random.default_rng(0).permutation(users)[:count])


class HeldOutData:
    """The evaluation data of one split. A known user has training data, and a cold-start user has none.

    Attributes:
        targets: [N, M] positives of the split.
        users: Sorted indices of the known users who have a target. A sample, if the dataset is large.
        cold_start_users: The same for cold-start users.
    """

    def __init__(
        self, dataset: Dataset, split: DataSplit, training_data: TrainingData, seen_data: TrainingData
    ) -> None:
        """Read the targets of `split`.

        Args:
            dataset: The preprocessed dataset.
            split: The held-out split.
            training_data: Interactions used to fit the model.
            seen_data: Interactions excluded from each user's recommendations.
        """
        self.dataset = dataset
        self.split = split
        self.training_data = training_data
        self.seen_data = seen_data
        self.targets = dataset.read_targets(split)
        known_users, cold_start_users = find_target_users(training_data.positives, self.targets)
        self.users = self.limit_users(known_users)
        self.cold_start_users = self.limit_users(cold_start_users)
        self._base_ranker = Ranker.from_scorer(LinearScorer(()), training_data.positives, seen_data.excluded)

    def build_ranker(self, scorer: Scorer) -> Ranker:
        """Combine `scorer` with the exclusions of this split and the popularity fallback."""
        return self._base_ranker.replace_scorer(scorer)

    def limit_users(self, users: np.ndarray) -> np.ndarray:
        """Sample `users` down to the evaluation budget."""
        return sample_users(users, max(MAX_EVALUATION_SCORES // self.training_data.num_items, MIN_SAMPLED_USERS))

    @functools.cached_property
    def known_user_ratings(self) -> Columns:
        """The `user`, `item` and `rating` of the known users' rated rows."""
        return self._read_ratings(known_users=True)

    @functools.cached_property
    def cold_start_ratings(self) -> Columns:
        """The `user`, `item` and `rating` of the cold-start users' rated rows."""
        return self._read_ratings(known_users=False)

    @property
    def has_non_clicks(self) -> bool:
        """Whether the training data has logged non-clicks. A low rating counts as one only in the click task."""
        has_labels = "label" in self.training_data.interactions or self.training_data.task.predicts_clicks
        return has_labels and not self.training_data.is_positive.all()

    @functools.cached_property
    def impressions(self) -> Columns:
        """The `user`, `item` and boolean `label` of the known users' rows.

        Without logged non-clicks, each click is paired with one sampled negative that its user has not seen.
        """
        interactions = self.dataset.read_interactions(self.split)
        labels = is_positive(interactions, self.dataset.manifest.min_rating)
        rows = {"user": interactions["user"], "item": interactions["item"], "label": labels}
        rows = select_rows(rows, np.diff(self.training_data.positives.indptr)[rows["user"]] > 0)
        if self.has_non_clicks:
            return rows
        clicks = select_rows(rows, rows["label"])
        seen_pairs = [encode_pairs(seen["user"], seen["item"]) for seen in (interactions, self.seen_data.interactions)]
        num_interacted_items = self.dataset.num_items - self.dataset.manifest.new_items
        rng = np.random.default_rng(0)
        negatives = sample_excluding(
            lambda count: rng.integers(num_interacted_items, size=count),
            clicks["user"],
            np.sort(np.concatenate(seen_pairs)),
        )
        return concatenate_rows([clicks, clicks | {"item": negatives, "label": ~clicks["label"]}])

    def _read_ratings(self, *, known_users: bool) -> Columns:
        rows = select_rated_rows(self.dataset.read_interactions(self.split))
        return select_rows(rows, np.isin(rows["user"], self.training_data.interactions["user"], invert=not known_users))
