"""End-to-end tests of the Beam pipeline and the dataset that it writes."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_gnn as tfgnn

from configs.errors import UserError
from configs.loading import load_config
from preprocessing.columns import DataSplit
from preprocessing.dataset import tfrecords
from preprocessing.dataset.manifest import describe_manifest
from preprocessing.dataset.reader import Dataset
from preprocessing.pipeline import partitioning
from preprocessing.pipeline.build import ensure_dataset
from preprocessing.readers import batches
from preprocessing.synthetic_data import generate_shop
from tests.support.helpers import build_dataset, build_dataset_from_files, read_pairs, write_config

CLICKS = "user,item\nann,tea\nann,jam\nbob,tea\ncat,pie\n"
ALL_TRAIN = {"validation_share": 0, "test_share": 0}


def read_edge_ids(dataset, name, last_split=DataSplit.UNMEASURED):
    """Read an edge set as sorted (source, *features, target) tuples of external IDs."""
    edge_set = dataset.read_graph(last_split).edge_sets[name]
    adjacency = edge_set.adjacency
    index_columns = [
        (adjacency.source_name, adjacency.source),
        *edge_set.features.items(),
        (adjacency.target_name, adjacency.target),
    ]
    id_columns = [np.array(dataset.read_ids(kind))[indices.numpy()].tolist() for kind, indices in index_columns]
    return sorted(zip(*id_columns, strict=True))


def test_side_tables_are_joined_and_counted(tmp_path):
    files = {
        "clicks.csv": CLICKS + "ann,tea\n,tea\n",
        "follows.csv": "follower,followee\nann,bob\nbob,ann\nbob,bob\ndan,eve\n",
        "items.jsonl": '{"item":"tea","title":"Thé","genre":["hot","green"]}\n{"item":"ale","genre":["cold"]}',
        "kg.txt": "Q1 from Q9\nQ1 from Q9\nQ9 in Q8\n",
        "links.tsv": "item\tentity\ntea\tQ1\njam\tQ5\nale\tQ9x\n",
    }
    dataset = build_dataset_from_files(
        tmp_path,
        files,
        interactions="clicks.csv",
        follows={"path": "follows.csv", "mutual": True},
        items={"path": "items.jsonl", "attributes": ["genre"]},
        triples={"path": "kg.txt", "columns": ["head", "relation", "tail"]},
        item_entities="links.tsv",
        split=ALL_TRAIN,
    )
    assert read_edge_ids(dataset, "interactions") == [("ann", "jam"), ("ann", "tea"), ("bob", "tea"), ("cat", "pie")]
    assert read_edge_ids(dataset, "follows") == [("ann", "bob"), ("bob", "ann"), ("dan", "eve"), ("eve", "dan")]
    assert read_edge_ids(dataset, "attributes") == [
        ("ale", "genre", "genre=cold"),
        ("tea", "genre", "genre=green"),
        ("tea", "genre", "genre=hot"),
    ]
    assert read_edge_ids(dataset, "triples") == [("Q1", "from", "Q9"), ("Q9", "in", "Q8")]
    assert read_edge_ids(dataset, "item_entities") == [("tea", "Q1")]
    assert dataset.read_rows("items")["title"].tolist() == ["Thé".encode(), b""]

    manifest = json.loads(Path(dataset.directory, "manifest.json").read_text())
    assert (manifest["format_version"], manifest["counts"]["user"], manifest["counts"]["item"]) == (2, 5, 4)
    assert {
        name: (table["rows_read"], table["dropped"], table["joined"]) for name, table in manifest["tables"].items()
    } == {
        "interactions": (6, {"merged into a repeat": 1, "no user": 1}, None),
        "follows": (4, {"repeated": 1, "self-loop": 1}, 2),
        "items": (2, {}, 1),
        "titles": (1, {}, None),
        "attributes": (3, {}, 3),
        "triples": (3, {"repeated": 1}, 1),
        "item_entities": (3, {"entity not in triples": 2}, 1),
    }
    assert describe_manifest(dataset.manifest)[1].endswith("; merged 1 repeated rows; dropped 1 (no user)")


def test_entity_is_linked_to_the_item_with_the_same_id(tmp_path):
    files = {"clicks.csv": CLICKS, "kg.csv": "head,relation,tail\ntea,from,india\nfruit,makes,jam\n"}
    dataset = build_dataset_from_files(tmp_path, files, interactions="clicks.csv", triples="kg.csv")
    assert read_edge_ids(dataset, "item_entities") == [("jam", "jam"), ("tea", "tea")]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"follows": "follower,followee\nAnn,Bob\n"}, "data.follows joins nothing: .*'Ann'.* 'ann'"),
        ({"items": "item\nTEA\n"}, "data.items joins nothing"),
        ({"triples": "head,relation,tail\nQ1,r,Q2\n"}, "data.triples joins nothing.*item_entities"),
        (
            {"triples": "head,relation,tail\nQ1,r,Q2\n", "item_entities": "item,entity\ntea,q1\n"},
            "data.item_entities joins nothing: .*'q1'.*'Q1'",
        ),
        ({"follows": "follower,followee\n"}, "data.follows has no usable rows"),
        ({"interactions": "user,item,label\na,x,0\n"}, "No training row is a positive"),
        ({"interactions": "user,item,rating\na,x,bad\n"}, "row 2, column 'rating'"),
    ],
)
def test_failed_build_reports_the_cause_and_leaves_no_files(tmp_path, tables, message):
    tables = {"interactions": CLICKS} | tables
    config = write_config(
        tmp_path, {f"{name}.csv": text for name, text in tables.items()}, **{n: f"{n}.csv" for n in tables}
    )
    with pytest.raises(UserError, match=message):
        ensure_dataset(load_config(str(config)).data, str(tmp_path / "job"))
    assert os.listdir(tmp_path / "job") == []


def test_dataset_is_rebuilt_only_if_stale_or_corrupt(tmp_path):
    config = write_config(tmp_path, {"a.csv": CLICKS}, interactions="a.csv")
    manifest = tmp_path / "job/dataset/manifest.json"

    def run_build(*overrides):
        dataset = ensure_dataset(load_config(str(config), overrides).data, str(tmp_path / "job"))
        return dataset, manifest.stat().st_mtime_ns

    _, first_mtime = run_build()
    (tmp_path / "a.csv").write_text(CLICKS)
    assert run_build()[1] == first_mtime
    (tmp_path / "a.csv").write_text("user,item\nann\n")
    with pytest.raises(UserError):
        run_build()
    assert Dataset(str(manifest.parent)).num_users == 3

    (tmp_path / "a.csv").write_text(CLICKS.replace("cat", "dog"))
    dataset, second_mtime = run_build()
    assert "dog" in dataset.read_ids("user")
    Path(dataset.get_vocabulary_path("user")).write_text("corrupt")
    assert run_build()[0].read_ids("user") == ["ann", "bob", "dog"]
    assert run_build("data.split.seed=1")[1] != second_mtime
    assert os.listdir(tmp_path / "job") == ["dataset"]

    (manifest.parent / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"notes\.txt"):
        run_build()
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 99'))
    with pytest.raises(UserError, match="Upgrade"):
        Dataset(str(manifest.parent))


def test_small_buckets_and_records_give_the_same_dataset(tiny_config, monkeypatch):
    unsharded = build_dataset(tiny_config)
    monkeypatch.setattr(partitioning, "BUCKET_ROWS", 500)
    monkeypatch.setattr(batches, "BLOCK_BYTES", 8192)
    monkeypatch.setattr(tfrecords, "BLOCK_ROWS", 64)
    sharded = build_dataset(tiny_config)
    assert len(sharded.manifest.files) > len(unsharded.manifest.files)
    assert sharded.manifest.tables == unsharded.manifest.tables
    for split in DataSplit:
        assert read_pairs(sharded, split) == read_pairs(unsharded, split)
    for name in ("interactions", "follows", "triples"):
        assert read_edge_ids(sharded, name) == read_edge_ids(unsharded, name)

    # Stock TF-GNN reads each record as a graph that fits the schema.
    schema = tfgnn.read_schema(f"{sharded.directory}/graph/schema.pbtxt")
    tfgnn.validate_schema(schema)
    spec = tfgnn.create_graph_spec_from_schema_pb(schema)
    records = tf.data.TFRecordDataset(tf.io.gfile.glob(f"{sharded.directory}/graph/triples/*"))
    sizes = [int(tfgnn.parse_single_example(spec, record).edge_sets["triples"].total_size) for record in records]
    assert (max(sizes), sum(sizes)) == (64, len(read_edge_ids(unsharded, "triples")))


def test_side_tables_do_not_change_the_split(tiny_config):
    interactions_only = build_dataset(tiny_config, "data.split.kind=random", "data.follows=null", "data.triples=null")
    assert read_pairs(interactions_only, DataSplit.TEST) == read_pairs(
        build_dataset(tiny_config, "data.split.kind=random"), DataSplit.TEST
    )


def test_validation_falls_back_to_latest_rows_with_few_known_users(tiny_config, tmp_path):
    assert "each user's latest rows" in "".join(describe_manifest(build_dataset(tiny_config).manifest))
    dataset = build_dataset(generate_shop(0, 600, 200).write(tmp_path))
    assert dataset.manifest.split.validation == "time"
    train, validation, test = (dataset.read_interactions(split)["time"] for split in list(DataSplit)[:3])
    assert train.max() < validation.min() <= validation.max() < test.min()


def test_nothing_after_the_cutoff_reaches_training(tmp_path):
    clicks = (
        "user,item,plays,time\n" + "".join(f"u{n % 2},i{n},1,{n}\n" for n in range(18)) + "u0,i0,50,98\nu1,new,1,99\n"
    )
    files = {"clicks.csv": clicks, "follows.csv": "follower,followee,time\nu0,u1,3\nu1,u0,99\nu1,u2,\n"}
    dataset = build_dataset_from_files(
        tmp_path, files, interactions={"path": "clicks.csv", "weight": "plays"}, follows="follows.csv"
    )
    assert read_pairs(dataset, DataSplit.TEST) == {("u1", "new")}
    assert dataset.load_training_data(DataSplit.TEST).interactions["weight"].max() == 1
    assert dataset.load_training_data(DataSplit.UNMEASURED).interactions["weight"].max() == 51
    assert read_edge_ids(dataset, "follows", DataSplit.VALIDATION) == [("u0", "u1"), ("u1", "u2")]
    assert len(read_edge_ids(dataset, "follows")) == 3


def test_given_split_is_kept_and_overlap_is_excluded_from_test(tmp_path):
    files = {"train.csv": CLICKS, "valid.csv": "item,user\npie,bob\n", "test.tsv": "user\titem\nann\ttea\nann\tpie\n"}
    dataset = build_dataset_from_files(
        tmp_path, files, interactions="train.csv", split={"validation": "valid.csv", "test": "test.tsv"}
    )
    assert [read_pairs(dataset, split) for split in list(DataSplit)[1:]] == [
        {("bob", "pie")},
        {("ann", "pie")},
        {("ann", "tea")},
    ]


def test_low_ratings_and_zero_labels_are_seen_but_not_positive(tmp_path):
    files = {"a.csv": "user,item,rating,label\nann,tea,5,1\nann,jam,2,1\nann,pie,5,0\nann,ale,,1\n"}
    dataset = build_dataset_from_files(tmp_path, files, interactions="a.csv", min_rating=3, split=ALL_TRAIN)
    data = dataset.load_training_data(DataSplit.TRAIN)
    assert {dataset.read_ids("item")[item] for item in data.positives.indices} == {"tea", "ale"}
    assert data.excluded.nnz == 4
    assert dataset.manifest.low_rating_share == pytest.approx(1 / 3)


def test_repeats_setting_makes_repeats_targets(tmp_path):
    files = {"a.csv": "user,item,time\n" + "".join(f"ann,milk,{day}\n" for day in range(20))}
    dataset = build_dataset_from_files(tmp_path, files, interactions="a.csv", repeats=True)
    assert read_pairs(dataset, DataSplit.TRAIN) == read_pairs(dataset, DataSplit.TEST) == {("ann", "milk")}
    assert dataset.load_training_data(DataSplit.TRAIN).excluded.nnz == 0
