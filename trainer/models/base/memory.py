"""The inputs and building blocks of `Model.estimate_memory`."""

import dataclasses

from preprocessing.dataset.training_data import TrainingData
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy
from trainer.models.base.phase import choose_batch_size

FLOAT_BYTES = 4
ADAM_COPIES = 4
"""Copies of a weight during training: its value, its gradient and Adam's two moments."""


@dataclasses.dataclass(frozen=True)
class Workload:
    """The size of one training run."""

    interaction_count: int
    """The number of interactions in all splits."""
    edge_count: int
    """The number of interactions that one step propagates over: all of them, or those of one subgraph."""
    batch_size: int | None = None
    """`train.batch_size`, which overrides the model's."""
    policy: ComputePolicy = DEFAULT_POLICY

    def resolve_batch_size(self, model_batch_size: int | None) -> int:
        """Return the number of examples in a step, given the model's `batch_size` setting."""
        requested = self.batch_size or model_batch_size or choose_batch_size(self.interaction_count)
        return min(self.interaction_count, requested)


@dataclasses.dataclass(frozen=True)
class MemoryCoefficients:
    """A linear fit to a graph model's peak memory on a CPU, varying the dimension, batch size and graph mode."""

    vectors_per_node: float
    vectors_per_example: float
    bytes_per_edge: float


def estimate_embedding_bytes(embedding_dim: int, data: TrainingData, copies: int) -> float:
    """Estimate the size of `copies` copies of one embedding for each user and item."""
    return float(copies * FLOAT_BYTES * embedding_dim * (data.num_users + data.num_items))
