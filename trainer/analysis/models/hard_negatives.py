"""The distribution of a contrastive model's negatives, compared with the gradient that each contributes."""

import dataclasses
from typing import Any

import numpy as np

from preprocessing.dataset.training_data import TrainingData
from serving.scoring.scorer import Scorer
from trainer.layers.ops.vectors import normalize_vectors

SAMPLE_SIZE = 1024
BIN_COUNT = 40


@dataclasses.dataclass(frozen=True)
class HardNegativesResult:
    """A histogram of the cosine similarities between item embeddings.

    Attributes:
        cosines: [BIN_COUNT] The bin centers.
        relative_counts: [BIN_COUNT] The number of item pairs, scaled to a maximum of 1.
        relative_gradients: [BIN_COUNT] The gradient magnitude of one negative, relative to that at `peak_cosine`.
        peak_cosine: The similarity at which the gradient magnitude is largest.
        hard_fraction: The fraction of negatives whose relative gradient exceeds 0.5.
        hard_gradient_fraction: Their fraction of the total gradient magnitude.
    """

    cosines: np.ndarray
    relative_counts: np.ndarray
    relative_gradients: np.ndarray
    peak_cosine: float
    hard_fraction: float
    hard_gradient_fraction: float


def compute_gradient_magnitude(cosine: np.ndarray, temperature: float) -> np.ndarray:
    """Return the InfoNCE gradient magnitude of a negative with similarity `cosine`, up to a constant factor."""
    return np.sqrt(1 - cosine**2) * np.exp(cosine / temperature)


def analyze_hard_negatives(settings: Any, data: TrainingData, scorer: Scorer) -> HardNegativesResult | None:
    """Analyze a sample of the item embeddings. Return None if there are fewer than two items."""
    factors = scorer.components.factors
    assert factors is not None
    embeddings = factors.item_embeddings.numpy()[: data.num_items, : settings.embedding_dim]
    sample = normalize_vectors(np.random.default_rng(0).permutation(embeddings)[:SAMPLE_SIZE]).numpy()
    cosines = (sample @ sample.T)[np.triu_indices(len(sample), 1)].clip(-1, 1)
    if not len(cosines):
        return None

    counts, bin_edges = np.histogram(cosines, BIN_COUNT, (-1, 1))
    bin_centers = (bin_edges[1:] + bin_edges[:-1]) / 2
    temperature = settings.contrast_temperature
    peak_cosine = (np.sqrt(temperature**2 + 4) - temperature) / 2
    gradients = compute_gradient_magnitude(bin_centers, temperature)
    relative_gradients = gradients / compute_gradient_magnitude(peak_cosine, temperature)
    is_hard = relative_gradients > 0.5
    total_gradients = counts * gradients
    return HardNegativesResult(
        cosines=bin_centers,
        relative_counts=counts / counts.max(),
        relative_gradients=relative_gradients,
        peak_cosine=float(peak_cosine),
        hard_fraction=float(counts[is_hard].sum() / counts.sum()),
        hard_gradient_fraction=float(total_gradients[is_hard].sum() / total_gradients.sum()),
    )
