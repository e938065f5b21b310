"""Splitting a large request into slices of rows, and merging their outputs.

TensorFlow cannot interrupt a kernel, so the size of one graph run bounds its memory and how far it overruns a deadline.
This is valid only for a Hearsay export, where each output row depends on its input row alone.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from serving.scoring.ops.top_k import NO_SCORE

MAX_SLICE_VALUES = 1024

type Tensors = Mapping[str, np.ndarray]


def split_rows(inputs: Tensors) -> list[np.ndarray]:
    """Return the row indices of each slice.

    A slice is a single row, or has at most `MAX_SLICE_VALUES` values, not counting `""` padding. The result is empty if
    the inputs have no common first dimension, so that the graph receives them unsliced and rejects them.
    """
    first_dimensions = {array.shape[:1] for array in inputs.values()}
    if len(first_dimensions) != 1 or () in first_dimensions:
        return []
    value_counts = np.sum([_count_row_values(array) for array in inputs.values()], 0)
    offsets = []
    slice_value_count = 0
    for row_index, value_count in enumerate(value_counts):
        if slice_value_count and slice_value_count + value_count > MAX_SLICE_VALUES:
            offsets.append(row_index)
            slice_value_count = 0
        slice_value_count += value_count
    slices = np.split(np.arange(len(value_counts)), offsets)
    return _add_valid_row(slices, inputs["k"]) if "k" in inputs else slices


def select_rows(inputs: Tensors, row_indices: np.ndarray) -> Tensors:
    return {name: array[row_indices] for name, array in inputs.items()}


def merge_rows(slices: Sequence[np.ndarray], slice_outputs: Sequence[Tensors]) -> Tensors:
    """Merge the slices' outputs. Those of `recommend` are as wide as their slice's largest `k`, so they are padded."""
    row_count = 1 + max(row_indices.max() for row_indices in slices)
    merged = {}
    for name, first_array in slice_outputs[0].items():
        row_shapes = {outputs[name].shape[1:] for outputs in slice_outputs}
        merged[name] = np.empty((row_count, *max(row_shapes)), first_array.dtype)
        if len(row_shapes) > 1:
            merged[name].fill(b"" if first_array.dtype.hasobject else NO_SCORE)
        for row_indices, outputs in zip(slices, slice_outputs, strict=True):
            column_slices = [slice(size) for size in outputs[name].shape[1:]]
            index: tuple[np.ndarray | slice, ...] = (row_indices, *column_slices)
            merged[name][index] = outputs[name]
    return merged


def _count_row_values(array: np.ndarray) -> np.ndarray:
    is_value = array != b"" if array.dtype.hasobject and array.ndim > 1 else np.ones(array.shape, bool)
    return is_value.sum(tuple(range(1, array.ndim)))


def _add_valid_row(slices: list[np.ndarray], k: np.ndarray) -> list[np.ndarray]:
    """Add the row with the lowest non-negative `k` to each slice: `recommend` fails if no row has a valid `k`."""
    if k.ndim != 1 or not (k >= 0).any():
        return slices
    row_index = np.argmax(k == k[k >= 0].min())
    return [indices if k[row_index] in k[indices] else np.append(indices, row_index) for indices in slices]
