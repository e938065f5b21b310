"""The base class of layers that are built from training data."""

from typing import Any, Self

import tf_keras as keras


class DataLayer(keras.layers.Layer):
    """A layer whose constructor takes arrays from the training data, such as a vocabulary or an edge list.

    The arrays are too large for a config, so `get_config` returns only hyperparameters and `from_config` takes the
    arrays again. Weights are created in the constructor, outside any name scope, which keeps their names stable.
    """

    @classmethod
    def from_config(cls, config: dict[str, Any], **data_arguments: Any) -> Self:
        """Create a layer from the result of `get_config` and the constructor arguments that it omits."""
        return cls(**config, **data_arguments)
