"""Denoising autoencoders that compute item codes from text or images."""

import abc
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import tensorflow as tf
import tf_keras as keras

from preprocessing.readers.item_content import IMAGE_SIDE
from trainer.layers.base import DataLayer
from trainer.layers.id_embedding import index_by
from trainer.layers.ops.batching import map_batches
from trainer.layers.ops.noise import apply_dropout, sample_normal_noise
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy, upcast
from trainer.runtime.id_hashing import Vocabulary

FILTER_SIDE = 5
STRIDE = 2
ENCODING_BATCH_SIZE = 256


class ScaledLayer(keras.layers.Layer):
    """An affine layer whose kernel is stored at unit scale, so that it can share the learning rate of embeddings.

    Args:
        kernel_shape: Shape of the kernel.
        units: The number of output channels.
        fan_in: The expected squared norm of an input. The kernel is divided by its square root.
        seed: Seed of the initializer.
        name: Name of the layer, and prefix of its weights.
    """

    def __init__(
        self, kernel_shape: Sequence[int], units: int, fan_in: float, seed: int, name: str, **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.units = units
        self.fan_in = fan_in
        self.seed = seed
        self.scale = fan_in**-0.5
        initializer = keras.initializers.RandomNormal(0, 1, seed)
        self.unscaled_kernel = self.add_weight(f"{name}_kernel", kernel_shape, initializer=initializer)
        self.bias = self.add_weight(f"{name}_bias", (units,), initializer="zeros")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "kernel_shape": self.unscaled_kernel.shape.as_list(),
            "units": self.units,
            "fan_in": float(self.fan_in),
            "seed": self.seed,
        }


class ScaledDense(ScaledLayer):
    """A fully connected layer."""

    def call(self, inputs: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        return self.scale * policy.matmul(inputs, self.unscaled_kernel) + self.bias


class ScaledConv2D(ScaledLayer):
    """A strided convolution that halves the height and the width."""

    def call(self, inputs: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        kernel = policy.downcast(self.scale * self.unscaled_kernel)
        return upcast(tf.nn.conv2d(policy.downcast(inputs), kernel, STRIDE, "SAME")) + self.bias


class ScaledConv2DTranspose(ScaledLayer):
    """A transposed convolution that doubles the height and the width."""

    def call(self, inputs: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        batch_size, height, width, _ = inputs.shape
        output_shape = [batch_size, STRIDE * height, STRIDE * width, self.units]
        kernel = policy.downcast(self.scale * self.unscaled_kernel)
        outputs = tf.nn.conv2d_transpose(policy.downcast(inputs), kernel, output_shape, STRIDE, "SAME")
        return upcast(outputs) + self.bias


def _apply_centered_sigmoid(values: tf.Tensor) -> tf.Tensor:
    # Centered, so that the zero code of an item without content is neutral.
    return tf.sigmoid(values) - 0.5


class ItemAutoencoder(DataLayer, abc.ABC):
    """A denoising autoencoder of one kind of item content. Inputs and reconstructions are in [0, 1].

    Args:
        items: [K] the items that have this content. The `positions` that methods take index this array.
        num_items: M, the size of the catalog.
    """

    def __init__(self, items: np.ndarray, num_items: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.items = items.astype(np.int32)
        self.num_items = num_items
        self.stack: list[ScaledLayer] = []

    @abc.abstractmethod
    def gather_inputs(self, positions: tf.Tensor) -> tf.Tensor:
        """Return the clean inputs [B, ...] of `positions` [B]."""

    @abc.abstractmethod
    def corrupt_inputs(self, inputs: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Add noise to `inputs`."""

    @abc.abstractmethod
    def encode_inputs(self, inputs: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        """Map `inputs` [B, ...] to codes [B, d]."""

    @abc.abstractmethod
    def decode_codes(self, codes: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        """Reconstruct inputs [B, ...] from `codes` [B, d]."""

    def call(
        self, codes: tf.Tensor, positions: tf.Tensor, seed: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Recompute the codes of `positions` [B] from corrupted inputs.

        Returns:
            `codes` [M, d] with those entries replaced, and half the summed squared reconstruction error.
        """
        inputs = self.gather_inputs(positions)
        batch_codes = self.encode_inputs(self.corrupt_inputs(inputs, seed), policy)
        codes = tf.tensor_scatter_nd_update(codes, tf.gather(self.items, positions)[:, None], batch_codes)
        return codes, tf.nn.l2_loss(self.decode_codes(batch_codes, policy) - inputs)

    @tf.function(autograph=False)
    def encode_catalog(self) -> tf.Tensor:
        """Return the codes [M, d] of clean inputs, with zero for an item that has no content."""
        codes = map_batches(
            lambda positions: self.encode_inputs(self.gather_inputs(positions)), len(self.items), ENCODING_BATCH_SIZE
        )
        return tf.math.unsorted_segment_sum(codes, self.items, self.num_items)

    def compute_l2_penalty(self) -> tf.Tensor:
        """Compute half the summed squares of the scaled kernels."""
        return tf.add_n([layer.scale**2 * tf.nn.l2_loss(layer.unscaled_kernel) for layer in self.stack])


class TextAutoencoder(ItemAutoencoder):
    """Dense layers over TF-IDF vectors, each scaled to a maximum of 1.

    Args:
        counts: [M, V] word counts.
        vocabulary: [V] the words.
        layer_dims: Output sizes of the encoder's layers. The last is the size of the code.
        noise: Probability that a word is masked.
        seed: Seed of the initializers.
    """

    def __init__(
        self,
        counts: scipy.sparse.csr_array,
        vocabulary: Vocabulary,
        layer_dims: Sequence[int],
        noise: float,
        seed: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(np.flatnonzero(np.diff(counts.indptr)), counts.shape[0], **kwargs)
        self.layer_dims = tuple(layer_dims)
        self.noise = noise
        self.seed = seed
        self.vocabulary_size = counts.shape[1]

        counts = counts[self.items]
        tf_idf = counts.log1p() * np.log1p(len(self.items) / np.maximum((counts > 0).sum(0), 1))
        tf_idf = (tf_idf / tf_idf.max(1).toarray()[:, None]).tocsr()
        self._offsets = tf.constant(tf_idf.indptr, tf.int64)
        self._words = tf.constant(tf_idf.indices, tf.int64)
        self._values = tf.constant(tf_idf.data, tf.float32)
        self._max_length = int(np.diff(tf_idf.indptr).max())
        # Most words are absent from any one text, so reconstructions start at the mean input.
        self.output_offset = float(np.log(tf_idf.mean()))

        dims = [self.vocabulary_size, *layer_dims, *layer_dims[-2::-1], self.vocabulary_size]
        fan_ins = [tf_idf.power(2).sum() / len(self.items), *dims[1:]]
        for index, shape in enumerate(itertools.pairwise(dims)):
            self.stack.append(ScaledDense(shape, shape[1], fan_ins[index], seed + index, f"text_{index}"))
        index_by(vocabulary, self.stack[0].unscaled_kernel)
        index_by(vocabulary, self.stack[-1].unscaled_kernel, axis=1)
        index_by(vocabulary, self.stack[-1].bias)

    def gather_inputs(self, positions: tf.Tensor) -> tf.Tensor:
        # Every text is read to the maximum length and then masked, because XLA requires static shapes.
        batch_size = positions.shape[0]
        stops = tf.gather(self._offsets, positions + 1)[:, None]
        entries = tf.gather(self._offsets, positions)[:, None] + tf.range(self._max_length, dtype=tf.int64)
        clipped_entries = tf.minimum(entries, stops - 1)
        words = tf.gather(self._words, clipped_entries)
        values = tf.where(entries < stops, tf.gather(self._values, clipped_entries), 0.0)
        flat_indices = tf.range(batch_size, dtype=tf.int64)[:, None] * self.vocabulary_size + words
        inputs = tf.scatter_nd(flat_indices[..., None], values, [batch_size * self.vocabulary_size])
        return tf.reshape(inputs, [batch_size, self.vocabulary_size])

    def corrupt_inputs(self, inputs: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        return apply_dropout(inputs, self.noise, seed, 0)

    def encode_inputs(self, inputs: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        for layer in self.stack[: len(self.layer_dims)]:
            inputs = _apply_centered_sigmoid(layer(inputs, policy=policy))
        return inputs

    def decode_codes(self, codes: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        *hidden_layers, output_layer = self.stack[len(self.layer_dims) :]
        for layer in hidden_layers:
            codes = _apply_centered_sigmoid(layer(codes, policy=policy))
        return tf.sigmoid(output_layer(codes, policy=policy) + self.output_offset)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"layer_dims": self.layer_dims, "noise": self.noise, "seed": self.seed}


class ImageAutoencoder(ItemAutoencoder):
    """Strided convolutions and a dense layer, with a mirrored decoder.

    Args:
        images: The columns `item` and `pixels` (raw RGB bytes).
        num_items: M, the size of the catalog.
        filters: Output channels of each convolution.
        code_dim: Size of the code.
        noise: Standard deviation of the pixel noise, on the scale 0 to 255.
        seed: Seed of the initializers.
    """

    def __init__(
        self,
        images: dict[str, np.ndarray],
        num_items: int,
        filters: Sequence[int],
        code_dim: int,
        noise: float,
        seed: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(images["item"], num_items, **kwargs)
        self.filters = tuple(filters)
        self.code_dim = code_dim
        self.noise = noise
        self.seed = seed
        self._pixels = tf.reshape(tf.io.decode_raw(images["pixels"], tf.uint8), [-1, IMAGE_SIDE, IMAGE_SIDE, 3])
        feature_side = IMAGE_SIDE // STRIDE ** len(filters)
        self._feature_shape = (feature_side, feature_side, filters[-1])

        def add_layer(layer_class: type[ScaledLayer], shape: tuple[int, ...], units: int, fan_in: float) -> None:
            index = len(self.stack)
            self.stack.append(layer_class(shape, units, fan_in, seed + index, f"image_{index}"))

        feature_dim = math.prod(self._feature_shape)
        kernel_shapes = [(FILTER_SIDE, FILTER_SIDE, *channels) for channels in itertools.pairwise((3, *filters))]
        for shape in kernel_shapes:
            add_layer(ScaledConv2D, shape, shape[3], FILTER_SIDE**2 * shape[2])
        add_layer(ScaledDense, (feature_dim, code_dim), code_dim, feature_dim)
        add_layer(ScaledDense, (code_dim, feature_dim), feature_dim, code_dim)
        for shape in reversed(kernel_shapes):
            add_layer(ScaledConv2DTranspose, shape, shape[2], FILTER_SIDE**2 * shape[3] / STRIDE**2)

    def gather_inputs(self, positions: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(self._pixels, positions), tf.float32) / 255

    def corrupt_inputs(self, inputs: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        if not self.noise:
            return inputs
        return inputs + self.noise / 255 * sample_normal_noise(inputs.shape, seed)

    def encode_inputs(self, inputs: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        *convolutions, dense = self.stack[: len(self.filters) + 1]
        features = inputs - 0.5
        for convolution in convolutions:
            features = _apply_centered_sigmoid(convolution(features, policy=policy))
        return _apply_centered_sigmoid(dense(tf.reshape(features, [features.shape[0], -1]), policy=policy))

    def decode_codes(self, codes: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        dense, *convolutions = self.stack[len(self.filters) + 1 :]
        features = tf.reshape(dense(codes, policy=policy), [-1, *self._feature_shape])
        for convolution in convolutions:
            features = convolution(_apply_centered_sigmoid(features), policy=policy)
        return tf.sigmoid(features)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "num_items": self.num_items,
            "filters": self.filters,
            "code_dim": self.code_dim,
            "noise": self.noise,
            "seed": self.seed,
        }
