"""Training phases: how a gradient model describes its examples and its loss to the trainer."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from preprocessing.columns import Columns, count_rows, select_rows

STEPS_PER_EPOCH = 16
MIN_STEPS_PER_EPOCH = 4
BATCH_SIZE_RANGE = (4096, 65536)

type Batch = dict[str, Any]
"""Named arrays or tensors, possibly nested."""


class PhaseBatches(NamedTuple):
    """The inputs of one phase in one epoch."""

    step_count: int
    constants: Batch
    """The tensors that all steps share."""
    batches: Iterator[tuple[Columns, Batch]]
    """For each step, its examples as [replicas, batch size, ...] and its step inputs."""


@dataclasses.dataclass(frozen=True)
class TrainingPhase:
    """One pass over a set of examples that minimizes one loss. An epoch consists of one or more phases.

    All randomness must come from the generator that the sampling functions receive, so that resumption is exact.
    """

    name: str
    batch_size: int
    sample_examples: Callable[[np.random.Generator], tuple[Columns, Batch]]
    """Returns the examples of an epoch, and the constants that all of its steps share. It may read weights."""
    compute_loss: Callable[[Batch], tf.Tensor]
    """Returns one loss for each example, given the examples' columns, the constants and the step inputs."""
    sample_step_inputs: Callable[[np.random.Generator], Batch] = lambda rng: {}
    """Returns what the examples of one step share, such as negatives.

    It runs on a prefetch thread, ahead of the optimizer, so it must not read weights or modify the model.
    """

    def sample_batches(self, rng: np.random.Generator, batch_size: int, replica_count: int) -> PhaseBatches:
        """Shuffle the examples of one epoch into batches. A few examples repeat, so that all batches have one shape.

        Only this call may read weights. The iterator that it returns never does, so it can be prefetched.
        """
        examples, constants = self.sample_examples(rng)
        example_count = count_rows(examples)
        shape = compute_step_shape(example_count, batch_size, replica_count)
        step_indices = np.resize(rng.permutation(example_count), shape)
        batches = ((select_rows(examples, indices), self.sample_step_inputs(rng)) for indices in step_indices)
        return PhaseBatches(len(step_indices), tf.nest.map_structure(tf.convert_to_tensor, constants), batches)


def compute_step_shape(example_count: int, batch_size: int, replica_count: int) -> tuple[int, int, int]:
    """Compute the shape (steps, replicas, examples per replica) that covers `example_count` examples."""
    step_count = math.ceil(example_count / batch_size)
    return step_count, replica_count, math.ceil(example_count / (step_count * replica_count))


def choose_batch_size(example_count: int) -> int:
    """Choose a default batch size. Batches are large, because a step updates every embedding at any batch size."""
    batch_size = np.clip(example_count / STEPS_PER_EPOCH, *BATCH_SIZE_RANGE)
    return math.ceil(min(batch_size, example_count / MIN_STEPS_PER_EPOCH))
