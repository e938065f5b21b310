"""Item content and links, the readers for RecBole and MIND, cold-start items, and cached features."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from configs.errors import UserError
from configs.loading import load_config
from preprocessing import task
from preprocessing.columns import DataSplit
from preprocessing.dataset.documents import Documents
from preprocessing.dataset.manifest import describe_manifest
from preprocessing.features import cache
from preprocessing.features.cache import FeatureCache
from preprocessing.features.knowledge_graph import KnowledgeGraph
from preprocessing.features.random_walks import build_item_links, sample_random_walks
from preprocessing.features.ripple_sets import sample_ripple_sets
from preprocessing.pipeline.build import ensure_dataset
from tests.support.helpers import build_dataset, build_dataset_from_files, make_settings, read_pairs, write_config

CLICKS = "user,item\nann,tea\nann,jam\nbob,tea\ncat,pie\n"
ALL_TRAIN = {"validation_share": 0, "test_share": 0}


def load_all_splits(dataset):
    return dataset.load_training_data(DataSplit.UNMEASURED, new_items=True)


def decode_tokens(dataset, table, field, kind):
    rows = load_all_splits(dataset).read_catalog(table)
    names = [*dataset.read_ids(kind), ""]
    items = dataset.read_ids("item")
    return {
        items[item]: [names[n] for n in np.frombuffer(cell, "<i4")]
        for item, cell in zip(rows["item"], rows[field], strict=True)
    }


def test_titles_text_and_entities_are_stored_once_for_each_item(tmp_path):
    items = [
        {
            "item": "tea",
            "title": "Earl Grey of New York",
            "text": ["Hot &amp; <b>dark</b>", "leaf"],
            "entities": ["Q1:Earl Grey", "Q2:new york"],
        },
        {"item": "tea", "title": "A later row"},
        {"item": "jam", "title": "Jam: the film", "entities": ["Q3"]},
        {"item": "ale", "title": "Pale ale", "entities": ["Q4:stout"]},
        {"item": "pie"},
    ]
    files = {"a.csv": CLICKS, "i.jsonl": "\n".join(map(json.dumps, items))}
    dataset = build_dataset_from_files(tmp_path, files, interactions="a.csv", items="i.jsonl")
    titles = {"tea": ["earl", "grey", "of", "new", "york"], "jam": ["jam", "the", "film"], "ale": ["pale", "ale"]}
    assert decode_tokens(dataset, "titles", "words", "word") == titles
    entities = {"tea": ["Q1", "Q1", "", "Q2", "Q2"], "jam": ["Q3"] * 3, "ale": ["", ""]}
    assert decode_tokens(dataset, "titles", "entities", "entity") == entities
    assert decode_tokens(dataset, "descriptions", "words", "word") == {"tea": ["hot", "dark", "leaf"]}
    assert dataset.read_ids("item")[-1] == "ale"
    assert dataset.manifest.new_items == 1
    assert dataset.load_training_data(DataSplit.TRAIN).num_items == 3


def test_images_are_decoded_and_unreadable_ones_are_reported(tmp_path):
    Image.new("RGB", (200, 300), (250, 10, 10)).save(tmp_path / "tea.jpg")
    Image.new("LA", (5, 5), (0, 0)).save(tmp_path / "jam.png")
    files = {
        "a.csv": CLICKS,
        "i.csv": "item,image\ntea,tea.jpg\njam,jam.png\npie,pie.jpg\nale,gone.jpg\noat,\n",
        "pie.jpg": "text",
    }
    config = load_config(str(write_config(tmp_path, files, interactions="a.csv", items="i.csv"))).data

    def read_mean_colors():
        dataset = ensure_dataset(config, str(tmp_path))
        rows = load_all_splits(dataset).read_catalog("images", "pixels")
        means = [np.frombuffer(pixels, np.uint8).reshape(64 * 64, 3).mean(0) for pixels in rows["pixels"]]
        item_ids = np.array(dataset.read_ids("item"))[rows["item"]]
        return dict(zip(item_ids, means, strict=True)), describe_manifest(dataset.manifest)

    actual, lines = read_mean_colors()
    assert actual == {"tea": pytest.approx([250, 10, 10], abs=3), "jam": pytest.approx([255] * 3)}
    assert "pie.jpg: not a readable picture" in "".join(lines)
    assert "gone.jpg: no such file" in "".join(lines)
    Image.new("RGB", (9, 9), (0, 0, 200)).save(tmp_path / "pie.jpg")
    assert read_mean_colors()[0]["pie"] == pytest.approx([0, 0, 200], abs=3)


def test_missing_images_are_an_error_only_if_the_column_is_configured(tmp_path):
    files = {"a.csv": CLICKS, "i.csv": "item,image\ntea,elsewhere/tea.jpg\njam,https://shop.invalid/jam.png\n"}
    dataset = build_dataset_from_files(tmp_path, files, interactions="a.csv", items="i.csv")
    assert "images" not in load_all_splits(dataset).tables
    assert dataset.manifest.tables["images"].dropped["a web address, which is never fetched"] == 1
    with pytest.raises(UserError, match=r"elsewhere/tea\.jpg.*data\.root"):
        build_dataset_from_files(tmp_path, files, interactions="a.csv", items={"path": "i.csv", "image": "image"})


def test_recbole_atomic_files_need_no_column_mapping(tmp_path):
    files = {
        "s.inter": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
        "1\t7\t4\t881250949\n2\t8\t2\t881250999\n",
        "s.item": "item_id:token\tname:token_seq\tclass:token_seq\n7\tToy Story\tAnimation Comedy\n",
        "s.kg": "head_id:token\trelation_id:token\ttail_id:token\nm.1\tby\tm.2\n",
        "s.link": "item_id:token\tentity_id:token\n7\tm.1\n",
    }
    items = {"path": "s.item", "title": "name", "attributes": ["class"]}
    dataset = build_dataset_from_files(
        tmp_path, files, interactions="s.inter", items=items, triples="s.kg", item_entities="s.link"
    )
    assert load_all_splits(dataset).interactions["rating"].tolist() == [4, 2]
    assert dataset.manifest.split.kind == "time"
    assert set(dataset.read_ids("entity")) == {"m.1", "m.2", "class=Animation", "class=Comedy"}
    assert decode_tokens(dataset, "titles", "words", "word") == {"7": ["toy", "story"]}


def build_mind_dataset(tmp_path, behaviors):
    entity = {"Label": "Paris, France", "WikidataId": "Q90", "OccurrenceOffsets": [6], "SurfaceForms": ["Paris"]}
    news = (
        f'N1\tnews\tworld\t"Rain" Paris\tWet.\turl\t{json.dumps([entity])}\t[]\nN2\tsport\tgolf\tHole\t\turl\t[]\t[]\n'
    )
    (tmp_path / "news.tsv").write_text(news)
    (tmp_path / "behaviors.tsv").write_text(behaviors)
    overrides = [f"data.root={tmp_path}", "data.split={test_share: 0.5, validation_share: 0}"]
    return ensure_dataset(load_config("mind", overrides).data, str(tmp_path))


def test_mind_impressions_are_labeled_and_histories_are_training_rows(tmp_path):
    dataset = build_mind_dataset(
        tmp_path, "1\tU1\t11/10/2019 1:00:00 PM\tN1 N9\tN2-0 N3-1\n2\tU2\t11/9/2019 9:05:00 AM\t\tN1-1 N2-0\n"
    )
    assert read_pairs(dataset, DataSplit.TRAIN) == {("U1", "N1"), ("U1", "N9"), ("U2", "N1"), ("U2", "N2")}
    test = dataset.read_interactions(DataSplit.TEST)
    assert dict(zip(np.array(dataset.read_ids("item"))[test["item"]], test["label"], strict=True)) == {"N2": 0, "N3": 1}
    assert np.datetime64(int(test["time"][0]), "us") == np.datetime64("2019-11-10T13:00")
    assert decode_tokens(dataset, "titles", "entities", "entity") == {"N1": ["", "Q90"], "N2": [""]}


@pytest.mark.parametrize(
    ("line", "cause"), [("U1\tsoon\t\tN2-0", "row 1: the time"), ("U1\t11/9/2019 9:05:00 AM\t\tN2 N3", "-0 or -1")]
)
def test_invalid_mind_line_is_reported(tmp_path, line, cause):
    with pytest.raises(UserError, match=cause):
        build_mind_dataset(tmp_path, f"1\t{line}\n")


def test_item_split_assigns_each_item_to_one_split(tiny_config):
    dataset = build_dataset(tiny_config, "data.split={kind: items, test_share: 0.3}")
    train, validation, test = ({item for _, item in read_pairs(dataset, split)} for split in list(DataSplit)[:3])
    assert len(train | validation | test) == len(train) + len(validation) + len(test)
    assert 0.15 < len(test) / dataset.num_items < 0.45
    assert validation


@pytest.fixture(scope="module")
def graph_dataset(tmp_path_factory):
    files = {
        "train.csv": "user,item\nann,tea\nann,jam\nbob,tea\nbob,jam\ncat,pie\ndan,oat\n",
        "test.csv": "user,item\ncat,tea\ndan,tea\n",
        "kg.csv": "head,relation,tail\nT,from,india\nJ,from,kent\nP,from,kent\nkent,in,england\nengland,in,europe\n",
        "links.csv": "item,entity\ntea,T\njam,J\npie,P\n",
        "cites.csv": "source,target\ntea,pie\ntea,tea\npie,oat\ntea,ale\n",
    }
    tables = {"interactions": "train.csv", "triples": "kg.csv", "item_entities": "links.csv", "item_links": "cites.csv"}
    return build_dataset_from_files(
        tmp_path_factory.mktemp("graph"), files, **tables, split={"test": "test.csv", "validation_share": 0}
    )


def get_node_names(dataset, graph):
    names = dict(zip(graph.entity_nodes, dataset.read_ids("entity"), strict=True))
    names.update(enumerate(dataset.read_ids("item")))
    return np.array([names[node] for node in range(graph.num_nodes)])


@pytest.mark.parametrize(
    ("hops", "min_links", "expected"),
    [
        (1, 1, "jam-kent pie-kent tea-india"),
        (2, 1, "india-tea jam-kent kent-england kent-jam kent-pie pie-kent tea-india"),
        (2, 2, "jam-kent kent-england kent-jam kent-pie pie-kent"),
    ],
)
def test_knowledge_graph_contains_the_triples_reachable_from_items(graph_dataset, hops, min_links, expected):
    graph = KnowledgeGraph.from_data(graph_dataset.load_training_data(DataSplit.TRAIN), hops, True, min_links)
    names = get_node_names(graph_dataset, graph)
    assert (
        sorted(f"{head}-{tail}" for head, tail in zip(names[graph.heads], names[graph.tails], strict=True))
        == expected.split()
    )


def test_ripple_sets_start_from_training_items_and_record_their_origin(graph_dataset, monkeypatch):
    monkeypatch.setattr(cache, "BLOCK_SIZE", 3)
    settings = make_settings("ripplenet", preset="paper", num_hops=3, ripple_size=4)
    data = graph_dataset.load_training_data(DataSplit.TRAIN)
    graph, sets = sample_ripple_sets(data, settings, 0, FeatureCache.from_dataset(graph_dataset))
    names = get_node_names(graph_dataset, graph)
    actual = dict(zip(graph_dataset.read_ids("user"), sets, strict=True))

    def get_hop(user, hop_index):
        return set(zip(names[actual[user][1, hop_index]], names[graph.tails[actual[user][0, hop_index]]], strict=True))

    assert get_hop("ann", 0) == {("tea", "india"), ("jam", "kent")}
    assert get_hop("ann", 1) == {("jam", "england")}
    assert [get_hop("cat", hop_index) for hop_index in range(3)] == [
        {("pie", entity)} for entity in ("kent", "england", "europe")
    ]
    assert (actual["dan"] == -1).all()


def test_triples_are_sampled_without_replacement_when_possible(tiny):
    data = tiny.load_training_data(DataSplit.TRAIN)
    settings = make_settings("ripplenet", preset="paper", ripple_size=6)
    graph, sets = sample_ripple_sets(data, settings, 1, FeatureCache.from_dataset(tiny))
    available = (data.positives > 0) @ graph.degrees[: data.num_items]
    assert [len(set(sampled) - {-1}) for sampled in sets[:, 0, 0]] == np.minimum(available, 6).tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "oat-pie pie-tea"),
        ({"links": "attributes"}, "jam-pie"),
        ({"links": "readers", "min_shared": 1}, "jam-tea"),
        ({"links": "readers"}, ""),
    ],
)
def test_walks_follow_given_or_derived_item_links(graph_dataset, settings, expected):
    data = graph_dataset.load_training_data(DataSplit.TRAIN)
    settings = make_settings("cdne", **settings)
    items = np.array(graph_dataset.read_ids("item"))
    links = build_item_links(data, settings)
    assert (
        sorted(f"{a}-{b}" for a, b in zip(*(items[end] for end in links.nonzero()), strict=True) if a < b)
        == expected.split()
    )
    for start, walks in enumerate(sample_random_walks(data, settings, 0, FeatureCache.from_dataset(graph_dataset))):
        steps = np.c_[np.full(len(walks), start), walks]
        assert links.toarray()[steps[:, :-1], steps[:, 1:]].all() if links[[start]].nnz else (walks == -1).all()


def test_preprocessing_command_caches_features_for_training(tiny_config, tmp_path, monkeypatch):
    task.main(["--config", str(tiny_config), "--job-dir", str(tmp_path), "model.name=ripplenet"])
    assert len(list(Path(tmp_path, "dataset/samples").glob("ripples-*/*.tfrecord"))) == 1
    monkeypatch.delattr(cache, "open_pipeline")
    dataset = ensure_dataset(load_config(str(tiny_config)).data, str(tmp_path))
    data = dataset.load_training_data(DataSplit.TRAIN, new_items=True)
    _, sets = sample_ripple_sets(data, make_settings("ripplenet"), 0, FeatureCache.from_dataset(dataset))
    assert sets.shape == (data.num_users, 2, 2, 64)


def test_documents_count_and_pad_the_selected_words():
    documents = Documents.unpack(Documents(np.array([2, 0, 2, 1, 3, 3, 3, 2]), np.array([0, 3, 4, 8])).pack())
    word_indices = documents.find_most_frequent(["tea", "the", "jam", "pie"], 2)
    assert word_indices.tolist() == [2, 3]
    assert documents.count_words(word_indices).toarray().tolist() == [[2, 0], [0, 0], [1, 3]]
    assert documents.keep_words(word_indices).to_padded(np.array([2, 1, 0]), 3).tolist() == [
        [1, 1, 1],
        [-1] * 3,
        [0, 0, -1],
    ]
