"""Multiplication of each vector by the matrix of its relation."""

import tensorflow as tf

from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy

MAX_BLOCK_SIZE = 64


def project_by_relation(
    vectors: tf.Tensor,
    relations: tf.Tensor,
    matrices: tf.Tensor,
    expected_batch_size: int,
    policy: ComputePolicy = DEFAULT_POLICY,
) -> tf.Tensor:
    """Compute `vectors[b] @ matrices[relations[b]]` for each b.

    Gathering one matrix for each vector would copy B d k values. Instead, the vectors are arranged in zero-padded
    blocks of one relation each, and one matrix is gathered for each block.

    Args:
        vectors: [B, d].
        relations: [B] int32 indices into `matrices`.
        matrices: [R, d, k].
        expected_batch_size: A static estimate of B, which sets the block size.
        policy: The precision of the product, and whether shapes must be static.

    Returns:
        [B, k].
    """
    num_relations = matrices.shape[0]
    block_size = min(max(expected_batch_size // (2 * num_relations), 1), MAX_BLOCK_SIZE)
    order = tf.argsort(relations, stable=True)
    vector_counts = tf.math.unsorted_segment_sum(tf.ones_like(relations), relations, num_relations)
    block_counts = (vector_counts + block_size - 1) // block_size
    preceding_padding = tf.cumsum(block_counts * block_size - vector_counts, exclusive=True)
    positions = tf.math.invert_permutation(order) + tf.gather(preceding_padding, relations)
    if policy.is_compiled:  # A static upper bound. The unused blocks are zero.
        total_blocks = min(vectors.shape[0] // block_size + num_relations, vectors.shape[0])
    else:
        total_blocks = tf.reduce_sum(block_counts)
    block_relations = tf.searchsorted(tf.cumsum(block_counts), tf.range(total_blocks), "right")
    block_relations = tf.minimum(block_relations, num_relations - 1)
    padded = tf.math.unsorted_segment_sum(vectors, positions, total_blocks * block_size)
    blocks = tf.reshape(padded, [-1, block_size, vectors.shape[-1]])
    products = policy.matmul(blocks, tf.gather(matrices, block_relations))
    return tf.gather(tf.reshape(products, [-1, matrices.shape[-1]]), positions)
