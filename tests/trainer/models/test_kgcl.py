"""KGCL's triples, views and negatives, which the shared contract does not cover."""

import numpy as np
import pytest

from tests.support.helpers import build_dataset_from_files, make_model
from tests.trainer.models.reference.common import normalize
from tests.trainer.models.reference.graph import encode_kgcl_items


def test_item_triples_include_attributes_links_and_inverses(tmp_path):
    files = {
        "clicks.csv": "user,item\nann,tea\nann,jam\nann,pie\n",
        "items.csv": "item,flavor\ntea,bitter|warm\npie,warm\n",
        "kg.csv": "head,relation,tail\ntea,from,india\nindia,from,jam\nindia,in,asia\n",
    }
    items = {"path": "items.csv", "attributes": ["flavor"], "list_separator": "|"}
    dataset = build_dataset_from_files(tmp_path, files, interactions="clicks.csv", items=items, triples="kg.csv")
    triples = make_model(dataset, "kgcl").triples
    item_ids = dataset.read_ids("item")
    tea, jam, pie = (triples.select_triples(triples.items == item_ids.index(name)) for name in ("tea", "jam", "pie"))
    assert [len(selected.items) for selected in (tea, jam, pie)] == [3, 1, 1]
    assert {*jam.entities, *pie.entities} < set(tea.entities)
    assert jam.relations[0] not in tea.relations


def test_keep_probabilities_follow_consistency(tiny):
    model = make_model(tiny, "kgcl", view_keep=0.7)
    triple_masks = np.random.default_rng(0).random((2, len(model.attended_triples.items))) < 0.5
    first_view, second_view = (normalize(encode_kgcl_items(model, mask)) for mask in triple_masks)
    weights = np.exp((first_view * second_view).sum(1))
    weights = np.maximum((weights - weights.min()) / (weights.max() - weights.min()), 0.3)
    expected = np.minimum(0.7 * weights / weights.mean(), 0.95)
    np.testing.assert_allclose(model.compute_keep_probabilities(triple_masks), expected, atol=1e-4)


def test_views_keep_triples_and_edges_at_expected_rates(tiny):
    probabilities = np.resize([0.9, 0.3], tiny.num_items)
    edge_items = make_model(tiny, "kgcl").graph.items
    is_consistent = probabilities[edge_items] > 0.5

    def sample_edge_masks(**settings):
        """Return the keep rates of triples, of consistent edges and of other edges, and the masks [views, E]."""
        model = make_model(tiny, "kgcl", view_keep=0.6, **settings)
        if model.settings.knowledge_contrast:
            model.compute_keep_probabilities = lambda triple_masks: probabilities
        epochs = [model.sample_examples(np.random.default_rng(seed))[1] for seed in range(40)]
        masks = np.concatenate([np.array(epoch["edge_weights"])[:, : len(edge_items)] > 0 for epoch in epochs])
        triple_rate = np.mean([epoch["triple_masks"] for epoch in epochs])
        return (triple_rate, masks[:, is_consistent].mean(), masks[:, ~is_consistent].mean()), masks

    def count_item_outcomes(mask):
        return len(set(zip(edge_items, mask, strict=True)))

    rates, masks = sample_edge_masks()
    assert rates == pytest.approx((0.5, 0.9, 0.3), abs=0.02)
    assert count_item_outcomes(masks[0]) > len(set(edge_items))
    assert count_item_outcomes(sample_edge_masks(drop="items")[1][0]) == len(set(edge_items))

    uniform_rates, _ = sample_edge_masks(guided_augmentation=False)
    assert uniform_rates == pytest.approx((0.5, masks.mean(), masks.mean()), abs=0.02)
    full_graph_rates, _ = sample_edge_masks(knowledge_contrast=False)
    assert full_graph_rates == pytest.approx((1, 0.6, 0.6), abs=0.02)


def test_negatives_are_never_positives(tiny):
    model = make_model(tiny, "kgcl", loss="bpr")
    rng = np.random.default_rng(0)
    examples, _ = model.sample_examples(rng)
    assert not model.data.positives.toarray()[examples["user"], examples["negative"]].any()

    triples = set(zip(model.triples.items, model.triples.relations, model.triples.entities, strict=True))
    sampled, _ = model.sample_triples(rng)
    assert sampled["head"].tolist() == sorted(set(model.triples.items))
    assert set(zip(sampled["head"], sampled["relation"], sampled["tail"], strict=True)) <= triples
    assert not set(zip(sampled["head"], sampled["relation"], sampled["corrupted_tail"], strict=True)) & triples
