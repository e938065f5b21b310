"""Hearsay's default `lightgcn` or `kgcl` step in PyTorch. Usage: `python torch_peer.py RESULT < REQUEST`.

The request's `folder` is a directory written by `benchmarks/performance/compiled_step.py`. The script uses a GPU if
there is one, and fails if its losses differ from TensorFlow's. It has the same optimizations as Hearsay: symmetric CSR
products as their own gradient, attention logits from node-by-relation tables, deduplicated rows, and fused Adam.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, leaky_relu, normalize, softplus

RELATIVE_TOLERANCE = 1e-3
PARAMETER_NAMES = ("nodes", "users", "items", "entities", "relations", "kernel", "bias")


class Propagation(torch.autograd.Function):
    """Multiplies the node embeddings by the mean of the powers of a symmetric matrix."""

    @staticmethod
    def forward(context: Any, nodes: Tensor, matrix: Tensor, num_layers: int) -> Tensor:
        context.graph = matrix, num_layers
        total = scaled_nodes = nodes / (num_layers + 1)
        for _ in range(num_layers):
            total = torch.addmm(scaled_nodes, matrix, total)
        return total

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return Propagation.apply(upstream, *context.graph), None, None


def map_rows(function: Callable[..., Tensor], indices: Tensor, *tables: Tensor) -> Tensor:
    """Apply a row-wise `function` to `tables` and gather `indices`, in whichever order is cheaper."""
    if len(tables[0]) <= len(indices):
        return function(*tables).index_select(0, indices)
    return function(*(table.index_select(0, indices) for table in tables))


class StepLoss:
    """The loss of one batch: KGCL's if the inputs have augmented views, and otherwise LightGCN's."""

    def __init__(self, arrays: dict[str, Tensor], settings: dict[str, Any]) -> None:
        self.inputs = inputs = SimpleNamespace(**arrays)
        self.settings = SimpleNamespace(**settings)
        num_nodes = len(inputs.offsets) - 1
        self.num_items = len(inputs.log_prior)
        self.node_counts = [num_nodes - self.num_items, self.num_items]
        shape = (num_nodes, num_nodes)
        self.adjacency, *self.view_adjacencies = (
            torch.sparse_csr_tensor(inputs.offsets, inputs.columns, weights, shape, check_invariants=True)
            for weights in (inputs.weights, *arrays.get("edge_weights", ()))
        )
        if self.view_adjacencies:
            self.attended_entities, self.tails = torch.unique(inputs.triple_entities, return_inverse=True)
            all_items = torch.arange(self.num_items, device=inputs.offsets.device)
            self.triple_offsets = torch.searchsorted(inputs.triple_items, all_items)

    def compute_loss(self) -> Tensor:
        if not self.view_adjacencies:
            nodes = Propagation.apply(self.inputs.nodes, self.adjacency, self.settings.num_layers)
            return self._compute_ranking_loss(nodes).mean()
        views = [
            self._encode_nodes(triple_mask, adjacency).split(self.node_counts)
            for triple_mask, adjacency in zip(self.inputs.triple_masks, self.view_adjacencies, strict=True)
        ]
        contrastive_loss = sum(
            self._compute_contrastive_loss(kind, first_view, second_view)
            for kind, first_view, second_view in zip(("user", "item"), *views, strict=True)
        )
        ranking_loss = self._compute_ranking_loss(self._encode_nodes(None, self.adjacency))
        return (ranking_loss + self.settings.contrast_weight * contrastive_loss).mean()

    def _compute_ranking_loss(self, nodes: Tensor) -> Tensor:
        inputs = self.inputs
        temperature = self.settings.temperature
        users, items = nodes.split(self.node_counts)
        keys = normalize(items.index_select(0, inputs.negatives)) / temperature
        weights = inputs.log_prior[inputs.negatives].exp()
        negative_sums = map_rows(lambda rows: (normalize(rows) @ keys.T).exp() @ weights, inputs.user, users)
        cosines = (map_rows(normalize, inputs.user, users) * map_rows(normalize, inputs.item, items)).sum(1)
        losses = softplus(negative_sums.log() - cosines / temperature - inputs.log_prior[inputs.item])
        return inputs.sample_weight * losses

    def _encode_nodes(self, triple_mask: Tensor | None, adjacency: Tensor) -> Tensor:
        inputs = self.inputs
        heads = inputs.triple_items
        relations = inputs.triple_relations
        entities = inputs.entities.index_select(0, self.attended_entities)
        item_queries, entity_queries = (inputs.relations @ inputs.kernel).chunk(2, 1)
        logits = (inputs.items @ item_queries.T + inputs.relations @ inputs.bias)[heads, relations]
        logits = leaky_relu(logits + (entities @ entity_queries.T)[self.tails, relations], 0.2)
        if triple_mask is not None:
            logits = logits.where(triple_mask, -1e9)
        initial = logits.new_zeros(self.num_items)
        max_logits = initial.scatter_reduce(0, heads, logits.detach(), "amax", include_self=False)
        exponentials = (logits - max_logits[heads]).exp()
        weights = exponentials / initial.index_add(0, heads, exponentials).index_select(0, heads)
        if triple_mask is not None:
            weights = weights * triple_mask
        pooled = embedding_bag(self.tails, entities, self.triple_offsets, mode="sum", per_sample_weights=weights)
        return Propagation.apply(torch.cat([inputs.users, inputs.items + pooled]), adjacency, self.settings.num_layers)

    def _compute_contrastive_loss(self, kind: str, first_view: Tensor, second_view: Tensor) -> Tensor:
        negatives = normalize(second_view.index_select(0, getattr(self.inputs, f"{kind}_contrast_negatives")))

        def compute_info_nce(anchors: Tensor, positives: Tensor) -> Tensor:
            anchors = normalize(anchors) / self.settings.contrast_temperature
            total = (anchors @ negatives.T).exp().sum(1) * (len(second_view) / len(negatives))
            return total.log() - (anchors * normalize(positives)).sum(1)

        return map_rows(compute_info_nce, getattr(self.inputs, kind), first_view, second_view)


def time_steps(step_directory: Path) -> dict[str, Any]:
    """Return the loss, wall time and CPU time of each step."""
    metadata = json.loads((step_directory / "step.json").read_text())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    arrays = {name: torch.tensor(array, device=device) for name, array in np.load(step_directory / "named.npz").items()}
    arrays = {name: array.long() if array.dtype == torch.int32 else array for name, array in arrays.items()}
    parameters = [arrays[name].requires_grad_() for name in PARAMETER_NAMES if name in arrays]
    step_loss = StepLoss(arrays, metadata["settings"])
    optimizer = torch.optim.Adam(parameters, step_loss.settings.learning_rate, fused=True)
    losses = []
    timestamps = [(time.perf_counter(), time.process_time())]
    for step in range(1, len(metadata["losses"]) + 1):
        optimizer.param_groups[0]["eps"] = 1e-8 / (1 - 0.999**step) ** 0.5  # Keras adds it before the bias correction.
        optimizer.zero_grad()
        loss = step_loss.compute_loss()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # Synchronizes with the device.
        timestamps.append((time.perf_counter(), time.process_time()))
    np.testing.assert_allclose(losses, metadata["losses"], rtol=RELATIVE_TOLERANCE)
    seconds, cpu_seconds = np.diff(timestamps, axis=0).T.tolist()
    return {"device": device, "losses": losses, "seconds": seconds, "cpu_seconds": cpu_seconds}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(time_steps(Path(json.load(sys.stdin)["folder"]))))
