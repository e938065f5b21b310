"""A training step gives the same result on two replicas and under XLA, and a close one in bfloat16."""

import functools
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from configs.job import TrainConfig
from configs.tasks import Task
from preprocessing.features.cache import FeatureCache
from serving.saved_model.op_allowlist import find_disallowed_ops
from tests.support.helpers import load_training_data, make_settings, run_training
from tests.support.model_cases import CASES, RICH_CASES
from trainer.checkpointing.variables import assign_variables, get_named_weights, read_variables, select_prefix
from trainer.layers.graph.propagation import build_sparse_product
from trainer.layers.precision import ComputePolicy
from trainer.models import MODELS, get_model_class
from trainer.models.base.model import GradientModel
from trainer.runtime.strategy import choose_strategy
from trainer.training.model_builder import build_model
from trainer.training.train_step import TrainSteps

GRADIENT_MODELS = [name for name in MODELS if issubclass(get_model_class(name), GradientModel)]
# `CASES` disables noise. It is enabled here, because the random masks must also agree.
NOISE_SETTINGS = {
    "kgcl": {"dropout": 0.3, "graph_keep": 0.8},
    "gorec": {"edge_dropout": 0.3},
    "cke": {"text_noise": 0.2, "image_noise": 20},
    "kgat": {"dropout": 0.2},
    "kgin": {"dropout": 0.2, "edge_dropout": 0.3},
    "dkn": {"dropout": 0.2},
}
IN_BATCH_NEGATIVES_CASE = ("sgl", 1)
GLOBAL_BATCH_SIZE = 24


class StepHarness:
    """A model of `CASES`, with one global batch for each phase that is the same under all `train` settings."""

    def __init__(self, dataset, name, case_index, **train):
        train = TrainConfig(**{"strategy": "one_device"} | train)
        settings = CASES[name][case_index] | NOISE_SETTINGS.get(name, {})
        data = load_training_data(dataset, name, settings.pop("task", Task.RANKING))
        strategy = choose_strategy(train.strategy)
        with strategy.scope():
            self.model = build_model(make_settings(name, **settings), data, train, FeatureCache.from_dataset(dataset))
        self.steps = TrainSteps(self.model, strategy)
        self.batches = [sample_batch(phase, strategy.num_replicas_in_sync) for phase in self.steps.phases]

    def compute_losses_and_gradients(self):
        """Run each phase's step from the initial state. After one step, Adam's first moment is 0.1 x the gradient."""
        variables = get_named_weights(self.model) | self.steps.optimizer_variables
        initial_values = read_variables(variables)
        results = {}
        for phase_index, (run_step, batch) in enumerate(zip(self.steps.functions, self.batches, strict=True)):
            results[phase_index, "loss"] = run_step(*batch).numpy()
            for name, first_moment in select_prefix("m/", self.steps.optimizer_variables).items():
                results[phase_index, "gradient", name] = 10 * first_moment.numpy()
            assign_variables(variables, initial_values)
        return results

    def is_loss_decreasing(self):
        losses = [float(self.steps.functions[-1](*self.batches[-1])) for _ in range(6)]
        return losses[-1] < losses[0]


def sample_batch(phase, replica_count):
    _, constants, batches = phase.sample_batches(np.random.default_rng(0), 1 << 20, 1)
    examples, step_inputs = next(batches)
    shards = np.arange(GLOBAL_BATCH_SIZE).reshape(replica_count, -1)
    examples = {name: np.take(column[0], shards, 0, mode="wrap") for name, column in examples.items()}
    return examples, constants | step_inputs


@functools.cache
def compute_baseline(dataset, name, case_index):
    """Return the losses and gradients on one device, in float32 and without XLA."""
    return StepHarness(dataset, name, case_index).compute_losses_and_gradients()


def compute_relative_errors(actual, expected):
    assert actual.keys() == expected.keys()
    return {
        key: float(np.linalg.norm(actual[key] - values) / (np.linalg.norm(values) + 1e-4))
        for key, values in expected.items()
    }


def compute_max_error(actual, expected):
    return max(compute_relative_errors(actual, expected).values())


@pytest.fixture
def dataset(request, name):
    return request.getfixturevalue("rich" if name in RICH_CASES else "tiny")


@pytest.mark.parametrize(
    ("name", "case_index"),
    [*(pytest.param(name, 0, marks=pytest.mark.slow) for name in GRADIENT_MODELS), ("lightgcn", 1)],
)
def test_two_replicas_and_xla_match_the_baseline_step(dataset, name, case_index):
    expected = compute_baseline(dataset, name, case_index)
    assert all(np.any(values) for key, values in expected.items() if key[1] == "loss")
    for train in ({"strategy": "mirrored"}, {"jit": True}):
        harness = StepHarness(dataset, name, case_index, **train)
        errors = compute_relative_errors(harness.compute_losses_and_gradients(), expected)
        assert errors == pytest.approx(dict.fromkeys(expected, 0), abs=1e-4)
        assert harness.is_loss_decreasing()


@pytest.mark.parametrize("jit", [False, True])
def test_in_batch_negatives_span_the_replicas(tiny, jit):
    actual = StepHarness(tiny, *IN_BATCH_NEGATIVES_CASE, strategy="mirrored", jit=jit).compute_losses_and_gradients()
    assert compute_max_error(actual, compute_baseline(tiny, *IN_BATCH_NEGATIVES_CASE)) < 1e-4


def test_a_subgraph_step_compiles_on_two_replicas(tiny):
    create_harness = functools.partial(StepHarness, tiny, "lightgcn", 0, graph="sampled", subgraph_size=150)
    actual = create_harness(strategy="mirrored", jit=True).compute_losses_and_gradients()
    assert compute_max_error(actual, create_harness().compute_losses_and_gradients()) < 1e-4
    assert compute_max_error(actual, compute_baseline(tiny, "lightgcn", 0)) > 1e-4


@pytest.mark.parametrize(("name", "jit"), [("lightgcn", True), ("kgcl", False), ("cke", False), ("trustsvd", False)])
def test_mixed_precision_approximates_float32(dataset, name, jit):
    harness = StepHarness(dataset, name, 0, mixed_precision=True, jit=jit)
    assert 1e-4 < compute_max_error(harness.compute_losses_and_gradients(), compute_baseline(dataset, name, 0)) < 0.03
    assert {variable.dtype for variable in harness.model.weights} == {tf.float32}
    assert harness.is_loss_decreasing()


def test_mixed_precision_sums_all_neighbors_of_a_high_degree_node():
    edges = np.stack([np.zeros(5000, np.int64), np.arange(5000)], 1)
    multiply = build_sparse_product(edges, tf.ones(5000), (1, 5000), ComputePolicy(is_mixed=True))
    assert multiply(tf.ones([5000, 1])) == 5000


@pytest.mark.parametrize(("is_compiled", "table_size", "expected_count"), [(False, 5, 3), (True, 5, 5), (True, 9, 6)])
def test_deduplicated_indices_cover_the_requested_ones(is_compiled, table_size, expected_count):
    indices = tf.constant([[4, 0, 4], [2, 2, 0]])
    selected, inverse = ComputePolicy(is_compiled).deduplicate(indices, table_size)
    assert len(selected) == expected_count
    np.testing.assert_array_equal(tf.gather(selected, inverse), indices)


def test_an_export_is_independent_of_training_devices_and_precision(tiny_config, tmp_path):
    train = "train={strategy: mirrored, jit: true, mixed_precision: true, epochs: 1, refit: false}"
    version_directory, _ = run_training(tiny_config, tmp_path, "model.name=lightgcn", train)
    serialized = Path(version_directory, "saved_model.pb").read_bytes()
    graph = SavedModel.FromString(serialized).meta_graphs[0].graph_def
    # TensorFlow itself pins the saving and restoring of variables to the CPU, with one constant.
    model_functions = [function for function in graph.library.function if "_traced_" not in function.signature.name]
    nodes = [*graph.node, *(node for function in model_functions for node in function.node_def)]
    assert [(node.op, node.device) for node in nodes if node.device] == [("Const", "/device:CPU:0")]
    assert find_disallowed_ops(serialized) == set()
    assert tf.bfloat16.as_datatype_enum not in {value.type for node in nodes for value in node.attr.values()}
