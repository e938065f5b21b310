"""The base class of models that propagate over the full interaction graph or over one stored subgraph at a time."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from configs.models.collaborative import EmbeddingSettings
from preprocessing.columns import Columns, concatenate_rows, count_rows, select_rows
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.subgraphs import Subgraphs
from trainer.layers.graph.interaction_graph import BlockwiseGraph, DeviceGraph, InteractionGraph
from trainer.layers.precision import DEFAULT_POLICY
from trainer.models.base.embedding import EmbeddingModel
from trainer.models.base.memory import FLOAT_BYTES, MemoryCoefficients, Workload
from trainer.models.base.phase import Batch, PhaseBatches, TrainingPhase, compute_step_shape


class GraphModel(EmbeddingModel):
    """A subclass takes its graph from `get_graph`, so its equations and weights are the same in both graph modes.

    Args:
        subgraphs: The subgraphs to train on. None trains on the full graph. Scoring always uses the full graph.
    """

    memory_coefficients: ClassVar[MemoryCoefficients | None] = None
    """Required if the settings class has `supports_subgraphs`."""

    def __init__(
        self,
        settings: EmbeddingSettings,
        data: TrainingData,
        seed: int,
        subgraphs: Subgraphs | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self.subgraphs = subgraphs
        if subgraphs is None:
            entries = data.positives.tocoo(copy=False)
            self.graph = InteractionGraph(entries.row, entries.col, entries.shape)

    @classmethod
    def estimate_memory(cls, settings: Any, data: TrainingData, workload: Workload) -> float:
        coefficients = cls.memory_coefficients
        if coefficients is None:
            return super().estimate_memory(settings, data, workload)
        batch_size = workload.resolve_batch_size(settings.batch_size)
        vector_count = coefficients.vectors_per_node * (data.num_users + data.num_items)
        vector_count += coefficients.vectors_per_example * batch_size
        if workload.policy != DEFAULT_POLICY:  # Without the CSR kernel, a product gathers a vector for each edge.
            vector_count += 2 * workload.edge_count
        float_count = settings.embedding_dim * vector_count
        if settings.loss == "softmax":
            float_count += min(batch_size, data.num_users) * min(settings.num_negatives, data.num_items)
        return FLOAT_BYTES * float_count + coefficients.bytes_per_edge * workload.edge_count

    def get_graph(self, batch: Batch | None) -> DeviceGraph | BlockwiseGraph:
        """Return the graph for a training `batch` or, given None, for scoring."""
        if self.subgraphs is None:
            return self.graph
        if batch is None:
            return BlockwiseGraph(self.data.positives, self.subgraphs.max_edge_count)
        return DeviceGraph(self.data.positives.shape, *batch["subgraph"])

    def sample_epoch_inputs(self, rng: np.random.Generator) -> Batch:
        """Sample the constants of an epoch that do not depend on the graph. This may read weights."""
        return {}

    def sample_views(self, rng: np.random.Generator, graph: InteractionGraph, epoch_inputs: Batch) -> Batch:
        """Sample augmentations of `graph`: once an epoch for the full graph, and once a step for a subgraph.

        This may run on a prefetch thread, so it must not read weights.
        """
        return {}

    def sample_examples(self, rng: np.random.Generator) -> tuple[Columns, Batch]:
        examples, constants = super().sample_examples(rng)
        constants |= self.sample_epoch_inputs(rng)
        return examples, constants | self.sample_views(rng, self.graph, constants)

    def get_phases(self) -> list[TrainingPhase]:
        (phase,) = super().get_phases()
        subgraphs = self.subgraphs
        if subgraphs is None:
            return [phase]

        def sample_subgraph_order(rng: np.random.Generator) -> tuple[Columns, Batch]:
            return {"subgraph": rng.permutation(len(subgraphs))}, self.sample_epoch_inputs(rng)

        return [
            SubgraphPhase(
                phase.name,
                phase.batch_size,
                sample_subgraph_order,
                phase.compute_loss,
                phase.sample_step_inputs,
                model=self,
                subgraphs=subgraphs,
            )
        ]

    def compute_final_embeddings(self) -> tf.Tensor:
        if self.subgraphs is None:
            return super().compute_final_embeddings()
        return self._encode_for_scoring()  # Eagerly: tracing would keep every block of edges on the device.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SubgraphPhase(TrainingPhase):
    """A ranking phase that streams its examples from subgraphs, in the order that `sample_examples` returns.

    Each step propagates over a random subgraph that holds none of its examples. In its own subgraph, an example's edge
    would be one of very few at its user, and would leak the label.
    """

    model: GraphModel
    subgraphs: Subgraphs

    def sample_batches(self, rng: np.random.Generator, batch_size: int, replica_count: int) -> PhaseBatches:
        columns, epoch_inputs = self.sample_examples(rng)
        order = columns["subgraph"]
        step_count, *batch_shape = compute_step_shape(self.model.data.positives.nnz, batch_size, replica_count)

        def add_step_inputs(examples: Columns) -> tuple[Columns, Batch]:
            other_subgraphs = np.setdiff1d(order, examples.pop("subgraph"))
            edges = self.subgraphs.read_edges(rng.choice(other_subgraphs if len(other_subgraphs) else order))
            return examples, self._sample_graph_inputs(rng, edges, epoch_inputs) | self.sample_step_inputs(rng)

        batches = itertools.islice(self._stream_examples(rng, order, batch_shape), step_count)
        constants = tf.nest.map_structure(tf.convert_to_tensor, epoch_inputs)
        return PhaseBatches(step_count, constants, map(add_step_inputs, batches))

    def _stream_examples(
        self, rng: np.random.Generator, order: np.ndarray, batch_shape: list[int]
    ) -> Iterator[Columns]:
        """Yield batches indefinitely, so that the first subgraph fills the last batch of an epoch."""
        batch_size = math.prod(batch_shape)
        remainder: list[Columns] = []
        for subgraph in itertools.cycle(order):
            examples = self.model.add_negatives(rng, self.subgraphs.read_edges(subgraph))
            examples["subgraph"] = np.full(count_rows(examples), subgraph, np.int32)
            examples = concatenate_rows([*remainder, select_rows(examples, rng.permutation(count_rows(examples)))])
            batched_count = count_rows(examples) - count_rows(examples) % batch_size
            for indices in np.arange(batched_count).reshape(-1, *batch_shape):
                yield select_rows(examples, indices)
            remainder = [select_rows(examples, slice(batched_count, None))]

    def _sample_graph_inputs(self, rng: np.random.Generator, edges: Columns, epoch_inputs: Batch) -> Batch:
        # Pad by repeating the last edge, so that all steps have one shape.
        positions = np.arange(self.subgraphs.max_edge_count)
        padded = select_rows(edges, np.minimum(positions, count_rows(edges) - 1))
        is_valid = positions < count_rows(edges)
        graph = InteractionGraph(padded["user"], padded["item"], self.model.data.positives.shape, is_valid)
        views = self.model.sample_views(rng, graph, epoch_inputs)
        return {"subgraph": (graph.indices, graph.edge_interactions, graph.weights)} | views
