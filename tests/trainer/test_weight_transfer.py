"""A warm start moves each entry of a weight to the same ID, regardless of its index in the new dataset.

Expected IDs are the strings of the input tables. They are never read from the weights' own declarations.
"""

import collections
import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from preprocessing.dataset.reader import Dataset
from preprocessing.features.opinions import OPINION_KINDS, build_opinion_triples
from preprocessing.storage.array_files import to_npz
from preprocessing.storage.atomic_files import write_file
from tests.support.helpers import build_dataset_from_files, make_model, make_settings
from trainer.checkpointing.weight_transfer import PARAMETERS_FILE, load_parameters, save_parameters
from trainer.models import MODELS, get_model_class
from trainer.models.base.model import GradientModel, SolverModel
from trainer.runtime.id_hashing import get_id_hashes

SETTINGS = {
    "cke": [{"text_layers": [5]}],
    "dkn": [{"num_filters": 3}, {"num_filters": 3, "translation": "transe", "filter_widths": [2, 2]}],
    "gorec": [{"min_uses": 2, "num_leaders": 8, "loss": "squared"}],
    "hft": [{"topic_iterations": 1}, {"topic_iterations": 1, "topics": "user"}],
    "kgcl": [{"translation": "transd"}],
    "lda_factors": [{"topic_iterations": 1}],
    "review_encoder": [{"task": "rating", "topic_weight": 0, "item_vectors": True}],
    "ripplenet": [{"self_links": True}],
    "spf": [{}, {"inference": "stochastic"}],
}
CASES = [
    (name, settings)
    for name in MODELS
    if issubclass(get_model_class(name), GradientModel | SolverModel)
    for settings in SETTINGS.get(name, [{}])
]
# These names are keys of released parameter files.
USER_WEIGHTS = "users user user_biases trusted trusters_p trusters_w trustees_p trustees_w preferences_shapes"
ITEM_WEIGHTS = "items item item_biases had trusters_q trustees_q attributes_shapes offsets decoder biases places walk"


@dataclasses.dataclass
class Source:
    """A dataset, with the strings that it was built from."""

    dataset: Dataset
    titles: dict[str, list[str]]
    reviews: dict[tuple[str, str], list[str]]
    relations: dict[tuple[str, str], str]


def build_source(directory, seed, offset, size):
    """`offset` shifts every ID, so equal `seed` and `size` give vocabularies of equal size in another order."""
    rng = np.random.default_rng(seed)

    def make_ids(kind, count):
        return [f"{kind}{chr(97 + number // 26)}{chr(97 + number % 26)}" for number in range(offset, offset + count)]

    def sample_ids(ids, count):
        return rng.choice(ids, count, replace=False).tolist()

    def format_csv(header, rows):
        return "\n".join([header, *(",".join(map(str, row)) for row in rows)])

    users, items, entities, words = (make_ids(kind, size) for kind in ("user", "item", "entity", "word"))
    relation_ids, tag_ids = make_ids("relation", size // 4), make_ids("tag", size // 2)
    titles = {item: sample_ids(words, 3) for item in items}
    reviews = {(user, item): sample_ids(words, 4) for user in users for item in sample_ids(items, 8)}
    relations = {(item, entity): rng.choice(relation_ids) for item in items for entity in sample_ids(entities, 3)}
    tags = [(item, tag) for item in items for tag in sample_ids(tag_ids[1:], 2)] + [(items[0], tag_ids[0])]
    follows = [(user, other) for user in users for other in sample_ids(users, 8) if other != user]
    times = rng.permutation(len(reviews)) + 10**9
    purchases = [
        (*pair, rng.integers(1, 6), time, " ".join(text))
        for (pair, text), time in zip(reviews.items(), times, strict=True)
    ]
    files = {
        "interactions.csv": format_csv("user,item,rating,time,review", purchases),
        "items.csv": format_csv("item,title", ((item, " ".join(title)) for item, title in titles.items())),
        "triples.csv": format_csv("head,tail,relation", ((*pair, relation) for pair, relation in relations.items())),
        "tags.csv": format_csv("item,tag,user", ((*pair, rng.choice(users)) for pair in tags)),
        "follows.csv": format_csv("follower,followee", follows),
    }
    tables = {name.removesuffix(".csv"): {"path": name} for name in files}
    tables["interactions"]["text"] = "review"
    return Source(build_dataset_from_files(directory, files, **tables), titles, reviews, relations)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    layouts = {"original": (0, 1, 20), "reordered": (0, 0, 20), "resized": (1, 2, 28)}
    return {name: build_source(tmp_path_factory.mktemp(name), *layout) for name, layout in layouts.items()}


def build_model(source, name, **settings):
    defaults = make_settings(name)
    small = {"embedding_dim": 4} if hasattr(defaults, "embedding_dim") else {}
    return make_model(source.dataset, name, **{"task": defaults.tasks[0]} | small | settings)


def get_ids(model, kind, indices=None):
    ids = model.data.read_ids(kind)[: model.data.counts[kind]]
    return ids if indices is None else [ids[index] for index in indices]


def order_by_index(pairs):
    """Return the IDs of (index, ID) pairs in index order. An index must always have the same ID."""
    pairs = sorted(set(pairs))
    assert [index for index, _ in pairs] == list(range(len(pairs)))
    return [external_id for _, external_id in pairs]


def get_knowledge_graph(model):
    match model.settings.name:
        case "dkn":
            return model.encoder.titles.graph
        case "ripplenet":
            return model.features.graph
    return model.graph


def get_graph_ids(model, source, graph):
    """Return node IDs and relation IDs. A relation is identified by the heads and tails of its input triples."""
    entities = dict(zip(graph.entity_nodes, get_ids(model, "entity"), strict=True))
    nodes = get_ids(model, "item") + [entities[node] for node in sorted(entities) if node >= model.data.num_items]
    nodes += get_ids(model, "user") if model.settings.name == "kgat" else []

    def identify_relation(head, tail):
        if (tail, head) in source.relations:
            return f"inverse {source.relations[tail, head]}"
        return source.relations.get((head, tail), f"{head[:4]} to {tail[:4]}")

    triples = zip(graph.heads, graph.relations, graph.tails, strict=True)
    return nodes, order_by_index((index, identify_relation(nodes[head], nodes[tail])) for head, index, tail in triples)


def get_frequent_title_words(source):
    counts = collections.Counter(word for title in source.titles.values() for word in title)
    return sorted((word for word in counts if counts[word] > 1), key=lambda word: (-counts[word], word))


def get_expected_ids(model, source):
    """Return for each of `model.weights` its ID axis and the IDs along it, or None if it has no such axis."""
    name = model.settings.name
    users, items = get_ids(model, "user"), get_ids(model, "item")
    ids = dict.fromkeys(USER_WEIGHTS.split(), users) | dict.fromkeys(ITEM_WEIGHTS.split(), items)
    ids["nodes"] = users + items
    ids["tastes"], ids["traits"] = (items, users) if getattr(model.settings, "topics", "") == "user" else (users, items)
    explicit = []
    relations = None
    tags = get_ids(model, "tag", model.data.read_edges("tags")["tag"])
    if name in ("cke", "kgat", "kgin", "ripplenet", "dkn"):
        ids["nodes"], relations = get_graph_ids(model, source, get_knowledge_graph(model))
    match name:
        case "kgcl":
            ids["entities"] = entities = get_ids(model, "entity", model.triples.entity_indices)
            triples = zip(model.triples.items, model.triples.relations, model.triples.entities, strict=True)
            relations = order_by_index((r, source.relations[items[item], entities[tail]]) for item, r, tail in triples)
        case "kgin":
            explicit = [(model.intents.relation_logits, 1, relations)]
        case "dkn":
            titles = zip(model.encoder.titles.words, items, strict=True)
            pairs = (pair for row, item in titles for pair in zip(row, source.titles[item], strict=False))
            ids["words"] = order_by_index(pair for pair in pairs if pair[0] >= 0)
        case "review_encoder":
            words = order_by_index(
                pair
                for item, slot in np.argwhere(model.authors >= 0)
                for text in [source.reviews[users[model.authors[item, slot]], items[item]]]
                for pair in zip(model.tokens[item, slot], text, strict=True)
            )
            ids["words"] = ["padding", *words]
        case "cke":
            words = get_frequent_title_words(source)
            first, *_, last = model.autoencoders["text"].stack
            explicit = [(first.unscaled_kernel, 0, words), (last.unscaled_kernel, 1, words), (last.bias, 0, words)]
        case "cdne":
            ids["word"] = get_frequent_title_words(source)
            counts = collections.Counter(tags)
            ids["tag"] = sorted(tag for tag in counts if counts[tag] > 1)
        case "nerm":
            ids["tag"] = sorted(set(tags))
        case "hft":
            explicit = [(model.phi, 1, get_ids(model, "word", model.lda.word_indices))]
        case "gorec":
            ids["leaders"] = get_ids(model, "user", model.leaders)
            ids["opined_items"] = get_ids(model, "item", model.elicitation.item_indices)
            triples = build_opinion_triples(model.data, model.leaders, model.settings.min_uses)
            kinds = [OPINION_KINDS[kind] for kind in triples["kind"]]
            assert {"rating", "tag", "word"} <= set(kinds)
            tokens = {kind: get_ids(model, kind) for kind in ("tag", "word")}
            relations = order_by_index(
                (index, tokens[kind][int(value)] if kind in tokens else f"{kind} {value}")
                for index, kind, value in zip(triples["opinion"], kinds, triples["value"], strict=True)
            )
        case "spf" | "sf":
            links = [(users[a], users[b]) for a, b in zip(*model.links.tocoo().coords, strict=True)]
            ids["influence_shapes"] = links
    ids |= dict.fromkeys(("relations", "projections", "matrices"), relations)
    by_variable = {weight.ref(): (axis, axis_ids) for weight, axis, axis_ids in explicit}
    by_name = {weight_name: (0, axis_ids) for weight_name, axis_ids in ids.items()}
    return [by_variable.get(weight.ref()) or by_name.get(weight.name.removesuffix(":0")) for weight in model.weights]


def randomize_weights(model):
    rng = np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(rng.uniform(10, 20, weight.shape))


@pytest.mark.parametrize("change", ["reordered", "resized"])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_weights_follow_their_ids(sources, tmp_path, name, settings, change):
    old, new = (build_model(sources[key], name, **settings) for key in ("original", change))
    randomize_weights(old)
    initial_values = [weight.numpy() for weight in new.weights]
    save_parameters(old, str(tmp_path))
    loaded_fraction = load_parameters(new, str(tmp_path))

    loaded_count, total_count = 0, 0
    all_ids = get_expected_ids(old, sources["original"]), get_expected_ids(new, sources[change])
    for stored, weight, expected, old_axis, new_axis in zip(
        old.weights, new.weights, initial_values, *all_ids, strict=True
    ):
        if weight.name == "influence_rates:0":  # A constant of the new dataset.
            np.testing.assert_array_equal(weight, expected)
            continue
        total_count += expected.size
        if new_axis is None:  # An ID axis that `get_expected_ids` lacks would differ in size, and fail below.
            expected = stored.numpy()
            loaded_count += expected.size
        else:
            (axis, old_ids), (_, new_ids) = old_axis, new_axis
            assert old_ids != new_ids, weight.name
            assert set(old_ids) & set(new_ids), weight.name
            stored_entries = dict(zip(old_ids, np.moveaxis(stored.numpy(), axis, 0), strict=True))
            entries = np.moveaxis(expected, axis, 0)
            assert len(entries) == len(new_ids)
            for index, external_id in enumerate(new_ids):
                if external_id in stored_entries:
                    entries[index] = stored_entries[external_id]
                    loaded_count += entries[index].size
        np.testing.assert_array_equal(weight.numpy(), expected, weight.name, strict=True)
    assert loaded_fraction == pytest.approx(loaded_count / total_count)


def test_weights_transfer_from_a_mirrored_model(sources, tmp_path):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        old = build_model(sources["original"], "review_encoder", topic_weight=0)
    new = build_model(sources["original"], "review_encoder", topic_weight=0)
    randomize_weights(old)
    save_parameters(old, str(tmp_path))
    assert load_parameters(new, str(tmp_path)) == 1
    np.testing.assert_array_equal(new.words, old.words.numpy())


def test_weights_of_another_dimension_keep_their_initial_values(sources, tmp_path):
    save_parameters(build_model(sources["original"], "ials"), str(tmp_path))
    assert load_parameters(build_model(sources["original"], "ials", embedding_dim=5), str(tmp_path)) == 0


def test_duplicate_weight_names_are_rejected(sources, tmp_path):
    model = build_model(sources["original"], "ials")
    model.add_normal_weight("users", (2,), 1.0)
    with pytest.raises(ValueError, match="two weights named 'users'"):
        save_parameters(model, str(tmp_path))


@pytest.mark.parametrize(
    ("node_kinds", "are_nodes_loaded"), [((), False), (("item", "entity"), True), (("user", "item"), False)]
)
def test_release_0_3_parameters_are_migrated(sources, tmp_path, node_kinds, are_nodes_loaded):
    """That release inferred ID hashes from a weight's length, so they can be missing or of the wrong kinds."""
    old, new = (build_model(sources[key], "dkn", num_filters=3) for key in ("original", "reordered"))
    randomize_weights(old)
    old_nodes, new_nodes = (
        get_graph_ids(model, sources[key], model.encoder.titles.graph)[0]
        for model, key in ((old, "original"), (new, "reordered"))
    )
    id_hashes = {
        external_id: id_hash
        for kind in ("entity", "user", "item")  # An item is an entity too, but its node has the item's hash.
        for external_id, id_hash in zip(get_ids(old, kind), get_id_hashes(old.data, kind), strict=True)
    }
    labels = (
        old_nodes if are_nodes_loaded else [external_id for kind in node_kinds for external_id in get_ids(old, kind)]
    )
    arrays = {}
    for index, weight in enumerate(old.weights):
        rows = (
            [id_hashes[external_id] for external_id in labels[: len(old_nodes)]] if weight is old.encoder.nodes else []
        )
        arrays |= {f"values_{index}": weight.numpy(), f"rows_{index}": np.array(rows, np.uint64)}
    write_file(str(tmp_path / PARAMETERS_FILE), to_npz(arrays))
    initial_words, initial_nodes = new.encoder.word_vectors.numpy(), new.encoder.nodes.numpy()

    load_parameters(new, str(tmp_path))

    stored = dict(zip(old_nodes, old.encoder.nodes.numpy(), strict=True)) if are_nodes_loaded else {}
    expected_nodes = [stored.get(external_id, row) for external_id, row in zip(new_nodes, initial_nodes, strict=True)]
    np.testing.assert_array_equal(new.encoder.nodes, expected_nodes)
    np.testing.assert_array_equal(new.encoder.word_vectors, initial_words)
    np.testing.assert_array_equal(new.encoder.entity_kernel, old.encoder.entity_kernel)
