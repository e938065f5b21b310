"""Converters for the public datasets that have item content, reviews or labeled clicks."""

import dataclasses
import gzip
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from benchmarks.datasets.files import read_string_table

type Converted = tuple[dict[str, pa.Table], dict[str, Any]]
"""Tables by file name, and the `data` section that reads them."""

CLICK_SPLIT = {"kind": "random", "validation_share": 0.2, "test_share": 0.2}
TRIPLE_COLUMNS = ["head", "relation", "tail"]


def convert_movielens_content(data_directory: Path) -> Converted:
    """Join the titles of ML-100K with the plots and posters of the same movies in ML-1M."""
    movies = read_string_table(data_directory / "ml-100k/ml-100k.item")
    id_map = read_string_table(data_directory / "ml-100k/ml100k_to_ml1m.tsv")
    with zipfile.ZipFile(data_directory / "ml-1m/ml_plot.zip") as archive:
        lines = pa.array(archive.read("movielens/ml_plot.dat").decode().strip().split("\r\n"))
    plots = pc.extract_regex(pc.replace_substring_regex(lines, r"[\t|\"]", " "), "^(?P<film>\\d+)::(?P<plot>.*)")
    ml1m_ids = id_map["ml1m_id"].take(pc.index_in(movies["item_id:token"], id_map["ml100k_id"]))
    posters = sorted((data_directory / "ml-posters").glob("*.jpg"))
    items = {
        "item": movies["item_id:token"],
        "title": pc.replace_substring(movies["movie_title:token_seq"], '"', ""),
        "text": plots.field("plot").take(pc.index_in(ml1m_ids, plots.field("film"))),
        "image": pa.array(map(str, posters)).take(pc.index_in(ml1m_ids, pa.array(path.stem for path in posters))),
    }
    return {"items.tsv": pa.table(items)}, {"items": "items.tsv"}


def convert_movielens_with_mkr_graph(data_directory: Path) -> Converted:
    """Convert the content of ML-100K, and replace RecBole's graph by MKR's graph of ML-1M."""
    tables, section = convert_movielens_content(data_directory)
    id_map = read_string_table(data_directory / "ml-100k/ml100k_to_ml1m.tsv").rename_columns(["item", "film"])
    graph_tables, graph_section = _link_mkr_graph(data_directory, id_map)
    return tables | graph_tables, section | graph_section


def convert_movielens_1m_graph(data_directory: Path) -> Converted:
    id_map = read_string_table(data_directory / "ml-1m/item_map.txt", ["film", "item"], " ")
    return _link_mkr_graph(data_directory, id_map)


def convert_book_crossing(data_directory: Path) -> Converted:
    rows = np.load(data_directory / "book-crossing-kg/ratings_final.npy")
    triples = {"path": str(data_directory / "book-crossing-kg/kg_final.txt"), "columns": TRIPLE_COLUMNS}
    clicks = pa.table(dict(zip(("user", "item", "label"), rows.T, strict=True)))
    return {"clicks.tsv": clicks}, {"interactions": "clicks.tsv", "triples": triples, "split": CLICK_SPLIT}


def convert_lastfm_clicks(data_directory: Path) -> Converted:
    clicks = {"path": str(data_directory / "lastfm-2k/mkr/ratings_final.txt"), "columns": ["user", "item", "label"]}
    triples = {"path": str(data_directory / "lastfm-2k/mkr/kg_final.txt"), "columns": TRIPLE_COLUMNS}
    return {}, {"interactions": clicks, "triples": triples, "split": CLICK_SPLIT}


def convert_citeulike(data_directory: Path) -> Converted:
    """Convert all of citeulike-t, expanding each bag of words to a text."""
    directory = data_directory / "citeulike-t"
    item_indices, entries = _read_counted_lists(directory / "mult.dat")
    fields = pc.split_pattern(entries, ":")
    word_indices, word_counts = (pc.list_element(fields, index).cast(pa.int32()).to_numpy() for index in (0, 1))
    vocabulary = pa.array((directory / "vocabulary.dat").read_text().splitlines())
    tokens = vocabulary.take(word_indices.repeat(word_counts))
    offsets = np.searchsorted(item_indices.repeat(word_counts), np.arange(item_indices[-1] + 2)).astype(np.int32)
    texts = pc.binary_join(pa.ListArray.from_arrays(offsets, tokens), " ")
    tables = {
        "readers.tsv": pa.table(_read_counted_lists(directory / "users.dat"), ["user", "item"]),
        "items.tsv": pa.table({"item": np.arange(len(texts)), "text": texts}),
        "tags.tsv": pa.table(_read_counted_lists(directory / "tag-item.dat"), ["tag", "item"]),
        "citations.tsv": pa.table(_read_counted_lists(directory / "citations.dat"), ["source", "target"]),
    }
    section = {"interactions": "readers.tsv", "items": "items.tsv", "tags": "tags.tsv", "item_links": "citations.tsv"}
    return tables, section


def convert_citeulike_sparse(data_directory: Path) -> Converted:
    """Convert the split with one training row for each user, moving 10% of its test users to validation."""
    tables, section = convert_citeulike(data_directory)
    directory = data_directory / "citeulike-t/cvae-split"
    train = pa.table(_read_counted_lists(directory / "cf-train-1-users.dat"), ["user", "item"])
    held_out = pa.table(_read_counted_lists(directory / "cf-test-1-users.dat"), ["user", "item"])
    users = np.unique(held_out["user"])
    is_validation = np.isin(held_out["user"], np.random.default_rng(0).permutation(users)[: len(users) // 10])
    tables |= {
        "readers.tsv": train,
        "validation.tsv": held_out.filter(is_validation),
        "test.tsv": held_out.filter(~is_validation),
    }
    return tables, section | {"split": {"validation": "validation.tsv", "test": "test.tsv"}}


def convert_musical_instruments(data_directory: Path, splits_directory: Path) -> Converted:
    """Join the ratings of the fixed split with their reviews."""
    raw = pyarrow.json.read_json(data_directory / "amazon-musical-instruments/reviews_Musical_Instruments_5.json.gz")
    reviews = pa.table(
        {
            "user": raw["reviewerID"],
            "item": raw["asin"],
            "text": raw["reviewText"],
            "votes": pc.list_element(raw["helpful"], 0),
        }
    )
    tables = {}
    for split in ("train", "validation", "test"):
        ratings = read_string_table(splits_directory / f"amazon-musical-instruments-rating/{split}.tsv.gz")
        tables[f"{split}.parquet"] = ratings.join(reviews, ["user", "item"])
    section = {"interactions": "train.parquet", "split": {"validation": "validation.parquet", "test": "test.parquet"}}
    return tables, section


def convert_amazon_apps(data_directory: Path) -> Converted:
    """Parse the input format of the reference implementation of HFT."""
    lines = gzip.decompress((data_directory / "amazon-apps-15k/Apps.votes.gz").read_bytes()).decode().splitlines()
    fields = pc.extract_regex(lines, r"^(?P<user>\S+) (?P<item>\S+) (?P<rating>\S+) \d+ \d+ ?(?P<text>.*)")
    return {"reviews.parquet": pa.Table.from_struct_array(fields)}, {"interactions": "reviews.parquet"}


def _link_mkr_graph(data_directory: Path, id_map: pa.Table) -> Converted:
    """Link items to MKR's entities. `id_map` maps each `item` to its ML-1M ID, `film`."""
    entities = read_string_table(data_directory / "ml-1m/mkr/item_index2entity_id.txt", ["film", "entity"])
    links = entities.join(id_map, "film", join_type="inner")
    triples = {"path": str(data_directory / "ml-1m/mkr/kg.txt"), "columns": TRIPLE_COLUMNS}
    return {"links.tsv": links.sort_by("item")}, {"triples": triples, "item_entities": "links.tsv"}


def _read_counted_lists(path: Path) -> list[Any]:
    """Read lines of the form `count value value ...` as two columns: the line index and the value."""
    values = pc.list_slice(pc.ascii_split_whitespace(pc.ascii_trim_whitespace(path.read_text().splitlines())), 1)
    return [pc.list_parent_indices(values).to_numpy(), values.flatten()]


@dataclasses.dataclass(frozen=True)
class ContentDataset:
    """How to build one dataset."""

    convert: Callable[..., Converted]
    base_dataset: str | None = None
    """The dataset whose split and side tables this one extends."""
    reads_splits: bool = False
    """Whether `convert` takes the splits directory after the data directory."""


CONTENT_DATASETS = {
    "ml-100k-content": ContentDataset(convert_movielens_content, base_dataset="ml-100k"),
    "ml-100k-mkr": ContentDataset(convert_movielens_with_mkr_graph, base_dataset="ml-100k"),
    "musical-instruments": ContentDataset(convert_musical_instruments, reads_splits=True),
    "amazon-apps-15k": ContentDataset(convert_amazon_apps),
    "ml-1m-kg": ContentDataset(convert_movielens_1m_graph, base_dataset="ml-1m"),
    "book-crossing-kg": ContentDataset(convert_book_crossing),
    "lastfm-clicks": ContentDataset(convert_lastfm_clicks),
    "citeulike-t": ContentDataset(convert_citeulike),
    "citeulike-t-sparse": ContentDataset(convert_citeulike_sparse),
}
