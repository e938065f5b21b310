"""Low-overhead session runs. All of the server's use of private TensorFlow APIs is in this module.

`Session.run` costs more than executing a small graph, and a session callable fixes its timeout at creation.
tests/serving/server/test_session_runner.py fails on a TensorFlow upgrade, so that these calls are reviewed.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import RunOptions
from tensorflow.python.client import pywrap_tf_session


class SessionRunner:
    """A thread-safe equivalent of `Session.run` for a fixed list of fetches, given by tensor name."""

    def __init__(self, session: tf.compat.v1.Session, fetch_names: Iterable[str]) -> None:
        session._extend_graph()
        self._run_session = session._call_tf_sessionrun
        self._graph = session.graph
        self._fetches = [self.get_tensor_handle(name) for name in fetch_names]

    def get_tensor_handle(self, tensor_name: str) -> Any:
        """Return the key under which `run` takes a tensor's value."""
        return self._graph.get_tensor_by_name(tensor_name)._as_tf_output()

    def run(self, feeds: dict[Any, np.ndarray], options: RunOptions) -> list[Any]:
        """Return the fetched values. `feeds` maps tensor handles to arrays of the tensors' dtypes."""
        options_buffer = pywrap_tf_session.TF_NewBufferFromString(options.SerializeToString())
        try:
            return self._run_session(options_buffer, feeds, self._fetches, [], None)
        finally:
            pywrap_tf_session.TF_DeleteBuffer(options_buffer)
