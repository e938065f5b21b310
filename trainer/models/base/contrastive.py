"""The base class of graph models that also contrast two augmented views of each node."""

import abc

import numpy as np
import tensorflow as tf

from configs.models.collaborative import ContrastSettings
from preprocessing.dataset.training_data import TrainingData
from trainer.layers.losses import compute_in_batch_softmax_loss, sum_exponentials
from trainer.layers.ops.vectors import compute_dots, map_rows, normalize_vectors
from trainer.layers.sampling import sample_indices
from trainer.models.base.graph import GraphModel
from trainer.models.base.phase import Batch


class ContrastiveModel(GraphModel):
    """Adds `contrast_weight` (nce(u) + nce(i)) to the ranking loss, where for the views z1 and z2

        nce(n) = ln sum_m exp(cos(z1_n, z2_m) / t) - cos(z1_n, z2_n) / t

    t is `contrast_temperature`, and m runs over the nodes of n's kind. A sum over a sample of those nodes is scaled to
    estimate the full sum.
    """

    settings: ContrastSettings

    @abc.abstractmethod
    def encode_view(self, batch: Batch, view: int) -> tf.Tensor:
        """Compute z [N + M, d] for `view` 0 or 1."""

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        inputs = super().sample_step_inputs(rng)
        negative_count = self.settings.contrast_negatives
        if isinstance(negative_count, int):
            for kind in ("user", "item"):
                inputs[f"{kind}_contrast_negatives"] = sample_indices(rng, self.data.counts[kind], negative_count)
        return inputs

    def compute_batch_loss(self, batch: Batch) -> tf.Tensor:
        if not self.settings.contrast_weight:
            return super().compute_batch_loss(batch)
        views = [self.encode_view(batch, view) for view in (0, 1)]
        ranking_loss = self.compute_ranking_loss(views[0] if self.settings.reuse_view else self.encode(batch), batch)
        sizes = [self.data.num_users, self.data.num_items]
        user_views, item_views = zip(*(tf.split(view, sizes) for view in views), strict=True)
        user_loss = self._compute_contrastive_loss(batch, "user", *user_views)
        item_loss = self._compute_contrastive_loss(batch, "item", *item_views)
        return ranking_loss + self.settings.contrast_weight * (user_loss + item_loss)

    def _compute_contrastive_loss(
        self, batch: Batch, kind: str, first_view: tf.Tensor, second_view: tf.Tensor
    ) -> tf.Tensor:
        temperature = self.settings.contrast_temperature
        if self.settings.contrast_negatives == "batch":
            keys = tf.gather(second_view, batch.get("global_batch", batch)[kind])
            queries = tf.gather(first_view, batch[kind])
            return compute_in_batch_softmax_loss(normalize_vectors(queries), normalize_vectors(keys), temperature)
        if self.settings.contrast_negatives == "all":
            negatives = second_view
        else:
            negatives = tf.gather(second_view, batch[f"{kind}_contrast_negatives"])

        def compute_nce(anchors: tf.Tensor, positives: tf.Tensor) -> tf.Tensor:
            anchors = normalize_vectors(anchors) / temperature
            sampling_correction = tf.fill(negatives.shape[:1], second_view.shape[0] / negatives.shape[0])
            denominators = sum_exponentials(anchors, normalize_vectors(negatives), sampling_correction, self.policy)
            return tf.math.log(denominators) - compute_dots(anchors, normalize_vectors(positives))

        return map_rows(compute_nce, batch[kind], first_view, second_view)


def count_contrastive_logits(settings: ContrastSettings, data: TrainingData, batch_size: int) -> int:
    """Count the logits that the contrastive loss of one step holds in memory."""
    negatives = settings.contrast_negatives
    if not settings.contrast_weight:
        return 0
    if negatives == "batch":
        return 2 * batch_size**2
    return sum(
        min(batch_size, node_count) * (min(negatives, node_count) if isinstance(negatives, int) else node_count)
        for node_count in (data.num_users, data.num_items)
    )
