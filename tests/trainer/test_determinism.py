"""Training on a CPU is bitwise reproducible, regardless of the order in which ops are scheduled."""

from collections.abc import Callable

import pytest
import tensorflow as tf

from configs.job import TrainConfig
from preprocessing.dataset.reader import Dataset
from preprocessing.features.cache import FeatureCache
from tests.support.helpers import load_training_data, make_settings
from trainer.checkpointing.history import EpochState
from trainer.checkpointing.variables import assign_variables, read_variables
from trainer.layers.ops.determinism import pin_summation_order
from trainer.training.epoch_runner import EpochRunner

pytestmark = pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="Only CPU training is covered.")


def sum_with_add_n(first: tf.Tensor, second: tf.Tensor, third: tf.Tensor) -> tf.Tensor:
    return tf.add_n([first, second, tf.abs(third)])


def sum_with_operators(first: tf.Tensor, second: tf.Tensor, third: tf.Tensor) -> tf.Tensor:
    return first + second + tf.abs(third)


@pytest.mark.parametrize("sum_inputs", [sum_with_add_n, sum_with_operators])
def test_summation_order_ignores_buffer_reuse(sum_inputs: Callable[..., tf.Tensor]) -> None:
    """Only the output buffer of `tf.abs` is reusable, so AddN would start with it: (1 - 1e8) + 1e8 is 0 in float32."""
    inputs = [tf.fill([4], value) for value in (1e8, -1e8, 1.0)]
    with pin_summation_order():
        assert tf.function(sum_inputs, autograph=False)(*inputs).numpy().tolist() == [1.0] * 4


def test_gradient_of_expanded_add_n_counts_each_input_once() -> None:
    @tf.function(autograph=False)
    def compute_gradient(value: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(value)
            total = tf.add_n([value, 2 * value, value * value])
        return tape.gradient(total, value)

    with pin_summation_order():
        assert float(compute_gradient(tf.constant(5.0))) == 13


def test_tensorflow_state_is_restored_after_an_exception() -> None:
    expected_options = tf.config.optimizer.get_experimental_options()
    with pytest.raises(ZeroDivisionError), pin_summation_order():
        raise ZeroDivisionError
    assert tf.config.optimizer.get_experimental_options() == expected_options
    function = tf.function(lambda value: tf.add_n([value] * 3), autograph=False).get_concrete_function(tf.ones(2))
    assert "AddV2" not in {op.type for op in function.graph.get_operations()}


def make_single_threaded(step: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def run_step(*batch: object) -> tf.Tensor:
        with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            return step(*batch)

    return run_step


def test_kgcl_weights_do_not_depend_on_op_scheduling(tiny: Dataset) -> None:
    """The single-threaded executor forces a second schedule, so a failure does not require a race to occur."""
    data = load_training_data(tiny, "kgcl")
    strategy = tf.distribute.get_strategy()
    runner = EpochRunner(make_settings("kgcl"), data, TrainConfig(), strategy, FeatureCache.from_dataset(tiny))
    initial_values = read_variables(runner.variables)

    def train_from_initial_state() -> list[bytes]:
        assign_variables(runner.variables, initial_values)
        for epoch in range(3):
            runner.run_epoch(EpochState(epoch))
        return [value.tobytes() for value in read_variables(runner.variables).values()]

    expected = train_from_initial_state()
    assert train_from_initial_state() == expected
    assert runner._steps.functions
    runner._steps.functions = [make_single_threaded(step) for step in runner._steps.functions]
    assert train_from_initial_state() == expected
