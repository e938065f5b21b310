"""The shared layers and tensor operations."""

import json

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

from tests.support.helpers import load_training_data, make_settings
from trainer.layers.content.autoencoders import ImageAutoencoder, TextAutoencoder
from trainer.layers.graph.attention import LeaderAttention, RelationAttention
from trainer.layers.graph.interaction_graph import LightGraphConvolution
from trainer.layers.graph.kg_embedding import Translation
from trainer.layers.graph.relation_projection import project_by_relation
from trainer.layers.id_embedding import IdEmbedding, get_id_axis
from trainer.layers.ops.noise import apply_dropout
from trainer.models.knowledge.dkn import PairNetwork
from trainer.models.knowledge.kgat import BiInteractionAggregator
from trainer.models.knowledge.kgin import IntentAttention
from trainer.models.knowledge.title_encoder import TitleEncoder

VOCABULARY = np.array([11, 7, 42], np.uint64)
COUNTS = scipy.sparse.csr_array(np.array([[1, 0, 2], [0, 1, 1]], np.float32))
TRIPLES = {"items": np.array([0, 1]), "relations": np.array([0, 0]), "entities": np.array([3, 5])}


def assert_config_round_trips(layer, **data_arguments):
    restored = type(layer).from_config(json.loads(json.dumps(layer.get_config())), **data_arguments)
    assert restored.get_config() == layer.get_config()
    assert [weight.name for weight in restored.weights] == [weight.name for weight in layer.weights]
    for actual, expected in zip(restored.get_weights(), layer.get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("layer_class", "data_arguments", "hyperparameters"),
    [
        (IdEmbedding, {"vocabulary": VOCABULARY}, {"entry_shape": (2, 3), "stddev": 0.5, "seed": 1, "name": "users"}),
        (Translation, {"relations": VOCABULARY}, {"kind": "transd", "embedding_dim": 4, "seed": 1, "clip": True}),
        (RelationAttention, TRIPLES, {"num_items": 2, "embedding_dim": 4, "seed": 1}),
        (LeaderAttention, {"followed": COUNTS}, {"embedding_dim": 4, "hidden_dim": 2, "seed": 1}),
        (LightGraphConvolution, {}, {"num_layers": 3}),
        (TextAutoencoder, {"counts": COUNTS, "vocabulary": VOCABULARY}, {"layer_dims": (4, 2), "noise": 0, "seed": 1}),
        (BiInteractionAggregator, {}, {"dims": (4, 3), "seeds": (1, 2)}),
        (IntentAttention, {"relations": VOCABULARY}, {"num_intents": 2, "embedding_dim": 4, "seeds": (1, 2)}),
        (PairNetwork, {}, {"input_dim": 4, "hidden_dim": 2, "seeds": (1, 2, 3, 4), "name": "attention"}),
    ],
)
def test_layer_config_round_trips(layer_class, data_arguments, hyperparameters):
    assert_config_round_trips(layer_class(**data_arguments, **hyperparameters), **data_arguments)


def test_content_encoder_configs_round_trip(rich):
    data = load_training_data(rich, "dkn")
    assert_config_round_trips(TitleEncoder(make_settings("dkn", embedding_dim=4), data, 1), data=data)
    images = data.read_catalog("images", "pixels")
    autoencoder = ImageAutoencoder(images, data.num_items, (2, 3), 4, 3.0, 1)
    assert_config_round_trips(autoencoder, images=images)
    for layer in autoencoder.stack:
        assert_config_round_trips(layer)


def test_id_embedding_looks_up_entries_and_declares_vocabulary():
    layer = IdEmbedding(VOCABULARY, (4,), 0.1, 0, "users")
    np.testing.assert_array_equal(layer(tf.constant([2, 0])), layer.embeddings.numpy()[[2, 0]])
    assert [weight.name for weight in layer.weights] == ["users:0"]
    np.testing.assert_array_equal(get_id_axis(layer.embeddings).vocabulary, VOCABULARY)


@pytest.mark.parametrize("kind", ["transe", "transh", "transr", "transd"])
def test_translation_distances_match_equations(kind):
    rng = np.random.default_rng(0)
    layer = Translation(kind, 3, 4)
    for variable in layer.weights:
        variable.assign(rng.normal(size=variable.shape))
    heads, tails = rng.normal(size=(2, 5, layer.entity_dim)).astype(np.float32)
    relations = np.array([0, 2, 1, 2, 0])

    def project_entity(entity, relation):
        if kind == "transe":
            return entity
        projection = layer.projections.numpy()[relation]
        if kind == "transh":
            return entity - (projection @ entity) * projection / (projection @ projection)
        if kind == "transr":
            return entity @ projection
        return (np.outer(projection, entity[4:]) + np.eye(4)) @ entity[:4]

    expected = [
        ((project_entity(h, r) + layer.relations.numpy()[r] - project_entity(t, r)) ** 2).sum()
        for h, r, t in zip(heads, relations, tails, strict=True)
    ]
    with tf.GradientTape() as tape:
        distances = layer(heads, relations, tails)
    np.testing.assert_allclose(distances, expected, rtol=1e-4)
    assert all(np.any(tf.convert_to_tensor(gradient)) for gradient in tape.gradient(distances, layer.weights))


@pytest.mark.parametrize("expected_batch_size", [1, 300])
def test_project_by_relation_matches_einsum(expected_batch_size):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(300, 4))
    matrices = rng.normal(size=(7, 4, 3))
    relations = rng.choice([0, 2, 3, 6], 300, p=[0.7, 0.2, 0.09, 0.01]).astype(np.int32)
    actual = project_by_relation(*map(tf.constant, (vectors, relations, matrices)), expected_batch_size)
    np.testing.assert_allclose(actual, np.einsum("bd,bdk->bk", vectors, matrices[relations]))


def test_dropout_preserves_mean_and_depends_on_seed_and_stream():
    ones = tf.ones([999, 101])
    seed = tf.constant([1, 2], tf.int64)
    outputs = apply_dropout(ones, 0.4, seed, 0).numpy()
    assert ((outputs == 0).mean(), outputs.mean()) == pytest.approx((0.4, 1), abs=0.01)
    assert (outputs == apply_dropout(ones, 0.4, seed, 0).numpy()).all()
    assert (outputs != apply_dropout(ones, 0.4, seed, 1).numpy()).any()
