"""The private TensorFlow APIs behind `SessionRunner`."""

import inspect

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import RunOptions

from serving.saved_model.session_runner import SessionRunner

REVIEWED_TENSORFLOW_RELEASE = "2.22"


def test_private_apis_were_reviewed_for_this_tensorflow_release() -> None:
    assert tf.__version__.startswith(f"{REVIEWED_TENSORFLOW_RELEASE}."), (
        "Compare serving/saved_model/session_runner.py with this release's BaseSession._do_run, "
        "then update REVIEWED_TENSORFLOW_RELEASE."
    )
    parameters = inspect.signature(tf.compat.v1.Session._call_tf_sessionrun).parameters
    assert list(parameters) == ["self", "options", "feed_dict", "fetch_list", "target_list", "run_metadata"]


def test_results_match_session_run() -> None:
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [None])
        y = tf.compat.v1.placeholder(tf.float32, [None])
        fetch_names = [(x - y).name, tf.strings.as_string(x).name]
        feeds = {x.name: np.float32([5, 7]), y.name: np.float32([1, 2])}
        runner = SessionRunner(session, fetch_names)
        actual = runner.run({runner.get_tensor_handle(name): value for name, value in feeds.items()}, RunOptions())
        expected = session.run(fetch_names, feeds)
    assert actual[0].tolist() == [4, 5]
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)
