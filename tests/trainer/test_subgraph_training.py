"""Training on stored subgraphs, blockwise scoring, and the selection of the graph mode."""

import glob
import math
import os

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_gnn as tfgnn

from configs.errors import UserError
from configs.job import TrainConfig
from configs.loading import load_config
from configs.models import get_settings_class
from preprocessing.columns import DataSplit, concatenate_rows, encode_pairs, select_rows
from preprocessing.features import subgraphs
from preprocessing.features.cache import FeatureCache
from preprocessing.features.subgraphs import sample_subgraphs
from tests.support.fake_validator import make_fake_validator
from tests.support.helpers import compute_dense_scores, load_training_data, make_settings, make_trainer
from tests.support.short_fits import fit_model
from tests.support.synthetic_signals import build_signal_dataset
from trainer.evaluation.evaluator import Evaluator
from trainer.models import MODELS
from trainer.runtime import device_memory
from trainer.training.memory_estimate import estimate_peak_bytes, resolve_graph_mode
from trainer.training.model_builder import build_model

SUBGRAPH_MODELS = [name for name in MODELS if get_settings_class(name).supports_subgraphs]
SMALL_SETTINGS = {"embedding_dim": 8, "initial_scale": 0.5}
SUBGRAPH_SIZE = 150


def build_graph_model(dataset, name, subgraph_size=None, **settings):
    train = TrainConfig(graph="sampled" if subgraph_size else "full", subgraph_size=subgraph_size)
    settings = make_settings(name, **SMALL_SETTINGS | settings)
    return build_model(settings, load_training_data(dataset, name), train, FeatureCache.from_dataset(dataset))


def sample_ranking_steps(model, batch_size, replica_count):
    """Return the declared step count of the last phase, and each step's examples and shared inputs."""
    phase = model.get_phases()[-1]
    step_count, constants, batches = phase.sample_batches(np.random.default_rng(0), batch_size, replica_count)
    return step_count, [(examples, constants | step_inputs) for examples, step_inputs in batches]


def encode_rows(rows):
    return encode_pairs(rows["user"], rows["item"]).ravel()


@pytest.mark.parametrize("name", SUBGRAPH_MODELS)
def test_blockwise_scores_equal_full_graph_scores(tiny, name):
    shape = tiny.num_users, tiny.num_items
    expected_scores = compute_dense_scores(build_graph_model(tiny, name).build_scorer(), shape)
    blockwise_scores = compute_dense_scores(build_graph_model(tiny, name, SUBGRAPH_SIZE).build_scorer(), shape)
    np.testing.assert_allclose(blockwise_scores, expected_scores, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"), [("lightgcn", {"loss": "bpr"}), ("kgcl", {"graph_keep": 0.8}), ("gorec", {"loss": "squared"})]
)
def test_a_subgraph_with_all_edges_gives_the_full_graph_loss(tiny, name, settings):
    full_model = build_graph_model(tiny, name, **settings)
    sampled_model = build_graph_model(tiny, name, 10_000, **settings)
    _, steps = sample_ranking_steps(sampled_model, 64, 1)
    examples, shared_inputs = steps[0]
    batch = tf.nest.map_structure(tf.convert_to_tensor, select_rows(examples, 0) | shared_inputs)
    np.testing.assert_allclose(sampled_model.compute_batch_loss(batch), full_model.compute_batch_loss(batch), rtol=1e-5)


def test_an_epoch_covers_every_positive_in_steps_of_equal_shape(tiny):
    model = build_graph_model(tiny, "kgcl", SUBGRAPH_SIZE, loss="bpr")
    step_count, steps = sample_ranking_steps(model, 100, 2)
    positives = encode_rows(model.data.get_positive_rows())
    assert len(steps) == step_count == math.ceil(len(positives) / 100)
    assert len({tuple(tuple(leaf.shape) for leaf in tf.nest.flatten(step)) for step in steps}) == 1
    all_examples = concatenate_rows(examples for examples, _ in steps)
    assert set(encode_rows(all_examples)) == set(positives)
    assert len(encode_rows(all_examples)) < len(positives) + 2 * step_count
    assert not np.isin(encode_rows(all_examples | {"item": all_examples["negative"]}), positives).any()
    edge_indices = [np.asarray(shared_inputs["subgraph"][0]) for _, shared_inputs in steps]
    for (examples, _), indices in zip(steps, edge_indices, strict=True):  # No step propagates over its own examples.
        users, items = np.split(indices, 2)[0].T
        assert not np.isin(encode_rows(examples), encode_pairs(users, items - tiny.num_users)).any()
    assert len({indices.tobytes() for indices in edge_indices}) > 1
    assert len(edge_indices[0]) <= 2 * SUBGRAPH_SIZE


def test_stored_subgraphs_partition_the_positives_and_contain_no_held_out_row(tiny, monkeypatch):
    monkeypatch.setattr(subgraphs, "BLOCK_EDGES", 200)
    cache = FeatureCache.from_dataset(tiny)
    sample_subgraphs(tiny.load_training_data(DataSplit.TEST), 300, cache)  # This entry must not be reused below.
    data = tiny.load_training_data(DataSplit.TRAIN)
    directory = sample_subgraphs(data, 300, cache).directory
    spec = tfgnn.create_graph_spec_from_schema_pb(tfgnn.read_schema(f"{directory}/schema.pbtxt"))
    stored_weights = np.zeros((tiny.num_users, tiny.num_items))
    for record in tf.data.TFRecordDataset(glob.glob(f"{directory}/*.tfrecord")):
        edges = tfgnn.parse_single_example(spec, record).edge_sets["interactions"]
        assert (np.diff(encode_pairs(edges.adjacency.source.numpy(), edges.adjacency.target.numpy())) > 0).all()
        stored_weights[edges.adjacency.source, edges.adjacency.target] += edges[subgraphs.WEIGHT_FEATURE]
    np.testing.assert_array_equal(stored_weights, data.positives.toarray())
    for split in (DataSplit.VALIDATION, DataSplit.TEST):
        assert not stored_weights[tiny.read_targets(split).nonzero()].any()


def test_subgraphs_are_cached_and_rewritten_if_one_is_missing(tiny):
    data = tiny.load_training_data(DataSplit.TRAIN)
    cache = FeatureCache.from_dataset(tiny)
    original = sample_subgraphs(data, 400, cache)
    expected_edges = original.read_edges(1)
    path = f"{original.directory}/00001.tfrecord"
    os.truncate(path, 100)
    with pytest.raises(UserError, match=r"00001\.tfrecord is corrupt"):
        sample_subgraphs(data, 400, cache).read_edges(1)
    os.remove(path)
    np.testing.assert_equal(sample_subgraphs(data, 400, cache).read_edges(1), expected_edges)
    assert sorted(os.listdir(original.directory)) == ["00000.tfrecord", "00001.tfrecord", "schema.pbtxt"]


@pytest.mark.parametrize("name", SUBGRAPH_MODELS)
def test_sampled_training_improves_the_test_metric(name, tmp_path_factory, tmp_path):
    dataset = build_signal_dataset("leaders", False, tmp_path_factory.getbasetemp())
    data = load_training_data(dataset, name)
    settings = make_settings(name, embedding_dim=32, num_negatives=128)
    evaluator = Evaluator(dataset, DataSplit.TEST, data, data)
    trainer = make_trainer(tmp_path, graph="sampled", subgraph_size=1500)
    initial_scorer = build_model(settings, data, trainer.train, FeatureCache.from_dataset(dataset)).build_scorer()
    trained_scorer = trainer.fit("fit", settings, data, 12, None).scorer
    initial_metric = evaluator.compute_user_metrics(initial_scorer, evaluator.users).mean()
    assert evaluator.compute_user_metrics(trained_scorer, evaluator.users).mean() > 1.2 * initial_metric


@pytest.mark.parametrize(("name", "strategy"), [("lightgcn", "mirrored"), ("kgcl", "one_device")])
def test_a_resumed_sampled_fit_equals_an_uninterrupted_one(tiny, tmp_path, name, strategy):
    def fit_sampled(directory_name, *validation_scores):
        train = {"graph": "sampled", "subgraph_size": SUBGRAPH_SIZE, "strategy": strategy, "checkpoint_seconds": 0}
        settings = SMALL_SETTINGS | {"loss": "bpr"}
        validator = make_fake_validator(*validation_scores)
        return fit_model(tiny, tmp_path / directory_name, name, 3, validator, settings, **train)[1]

    with pytest.raises(KeyboardInterrupt):
        fit_sampled("resumed", 0.1)
    np.testing.assert_allclose(fit_sampled("resumed", 0.2, 0.3), fit_sampled("uninterrupted", 0.1, 0.2, 0.3), atol=1e-4)


@pytest.mark.parametrize("name", SUBGRAPH_MODELS)
def test_the_memory_estimate_selects_a_mode_or_names_the_setting_to_change(tiny, name):
    settings = make_settings(name)
    data = load_training_data(tiny, name)
    full_gb = estimate_peak_bytes(settings, data, TrainConfig(), is_sampled=False) / 1e9
    sampled_gb = estimate_peak_bytes(settings, data, TrainConfig(), is_sampled=True) / 1e9

    def resolve_mode(memory_gb, graph="auto"):
        return resolve_graph_mode(settings, data, TrainConfig(graph=graph, memory_gb=memory_gb)).graph

    midpoint_gb = (full_gb + sampled_gb) / 2
    assert [resolve_mode(None), resolve_mode(1.01 * full_gb), resolve_mode(midpoint_gb)] == ["full", "full", "sampled"]
    assert resolve_mode(None, "sampled") == "sampled"
    with pytest.raises(UserError, match=r"Lower `model\.embedding_dim`"):
        resolve_mode(0.99 * sampled_gb)
    with pytest.raises(UserError, match=r"Set `train\.graph: sampled`"):
        resolve_mode(midpoint_gb, "full")


def test_other_models_are_rejected_only_for_oversized_embeddings_or_sampled_mode(tiny, tiny_config):
    data = tiny.load_training_data(DataSplit.TRAIN)
    with pytest.raises(UserError, match="'bpr' needs at least 2560"):
        resolve_graph_mode(make_settings("bpr", embedding_dim=10**9), data, TrainConfig(memory_gb=8))
    train = TrainConfig(memory_gb=0.1, graph="sampled")
    for name in set(MODELS) - set(SUBGRAPH_MODELS):
        assert resolve_graph_mode(make_settings(name), data, train).graph == "full"
    with pytest.raises(UserError, match="which 'bpr' lacks"):
        load_config(str(tiny_config), ["model.name=bpr", "train.graph=sampled"])


@pytest.mark.parametrize(
    ("process_cgroups", "limit_files"),
    [
        ("0::/pod/job", {"pod/memory.max": "5000", "pod/job/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/outside", {"memory/memory.limit_in_bytes": "5000"}),
    ],
)
def test_a_cgroup_limits_host_memory(tmp_path, monkeypatch, process_cgroups, limit_files):
    for name, text in (limit_files | {"process_cgroups": process_cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(device_memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(device_memory, "PROCESS_CGROUPS_FILE", tmp_path / "process_cgroups")
    assert device_memory.get_host_memory_bytes() == 5000
