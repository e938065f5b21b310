"""The compute policy of a training step: with or without XLA, and in mixed or full precision."""

import dataclasses

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class ComputePolicy:
    """Selects kernels and precision.

    Layers take the policy as a call argument, because one layer serves both the training step, under the model's
    policy, and scoring, under `DEFAULT_POLICY`.
    """

    is_compiled: bool = False
    """Whether XLA compiles the step. XLA requires static shapes and has no CSR kernels."""
    is_mixed: bool = False
    """Whether large products use bfloat16. It has the range of float32, so the loss needs no scaling."""

    def downcast(self, values: tf.Tensor) -> tf.Tensor:
        """Cast `values` to bfloat16 under mixed precision."""
        return tf.cast(values, tf.bfloat16) if self.is_mixed else values

    def matmul(self, left: tf.Tensor, right: tf.Tensor, **transposes: bool) -> tf.Tensor:
        """Compute `tf.matmul` and its gradients in this precision, and return float32."""
        return upcast(tf.matmul(self.downcast(left), self.downcast(right), **transposes))

    def project(self, vectors: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
        """Multiply `vectors` [..., d] by `matrix` [d, k] in this precision, and return float32 [..., k]."""
        # One flat product: oneDNN's broadcasting matmul is slower, and can crash when fused.
        return upcast(tf.tensordot(self.downcast(vectors), self.downcast(matrix), 1))

    def deduplicate(self, indices: tf.Tensor, table_size: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Select the table entries to compute so that `indices` are covered.

        Under XLA the number of entries must be static, so they are either `indices` or the full table, whichever is
        shorter. Otherwise they are the unique indices.

        Returns:
            `selected` [K] and `positions`, shaped like `indices`, with `tf.gather(selected, positions) == indices`.
        """
        flat_indices = tf.reshape(indices, [-1])
        if not self.is_compiled:
            selected, positions = tf.unique(flat_indices)
        elif table_size <= flat_indices.shape[0]:
            selected = tf.range(table_size)
            positions = flat_indices
        else:
            selected = flat_indices
            positions = tf.range(flat_indices.shape[0])
        return selected, tf.reshape(positions, indices.shape)


DEFAULT_POLICY = ComputePolicy()
"""Float32 without XLA. Sampling, scoring and exports always use it."""


def upcast(values: tf.Tensor) -> tf.Tensor:
    """Cast bfloat16 `values` to float32, and return any others unchanged."""
    return tf.cast(values, tf.float32) if values.dtype == tf.bfloat16 else values
