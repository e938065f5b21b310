"""The result of training an ensemble over a list of scorers."""

import dataclasses
from collections.abc import Sequence

from preprocessing.dataset.training_data import TrainingData
from serving.scoring.scorer import Scorer
from trainer.selection.results import Combiner


@dataclasses.dataclass(frozen=True)
class Combination:
    """The scorers that were kept, and how to combine them.

    Attributes:
        indices: Indices into the scorers that the ensemble was trained on.
        combiner: None if the one kept scorer is used unchanged.
    """

    indices: Sequence[int]
    combiner: Combiner | None = None

    def select_members[T](self, candidates: Sequence[T]) -> list[T]:
        return [candidates[index] for index in self.indices]

    def build_scorer(self, scorers: Sequence[Scorer], data: TrainingData) -> Scorer:
        """Combine the kept elements of `scorers`, which were trained on `data`."""
        members = self.select_members(scorers)
        return self.combiner(members, data) if self.combiner else members[0]


BEST_CANDIDATE_ONLY = Combination([0])
