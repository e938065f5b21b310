"""The public datasets of the benchmarks, by name."""

import dataclasses
from pathlib import Path
from typing import Any

from pyarrow import parquet

from benchmarks.datasets.content import CONTENT_DATASETS
from benchmarks.datasets.files import require_file, write_tsv
from benchmarks.datasets.interactions import PUBLISHED_SPLITS, check_dataset_name, convert_dataset

FIXED_SPLITS = (
    "ml-100k",
    "lastfm-2k-kg",
    "lastfm-2k",
    "filmtrust",
    "ciao-5core",
    "epinions-10core",
    "filmtrust-rating",
)
DATASET_NAMES = (*FIXED_SPLITS, *PUBLISHED_SPLITS, *CONTENT_DATASETS)

SIDE_TABLES: dict[str, dict[str, dict[str, Any]]] = {
    "ml-100k": {
        "triples": {
            "path": "ml-100k/ml-100k.kg",
            "head": "head_id:token",
            "relation": "relation_id:token",
            "tail": "tail_id:token",
        },
        "item_entities": {"path": "ml-100k/ml-100k.link", "item": "item_id:token", "entity": "entity_id:token"},
    },
    "lastfm-2k-kg": {
        "triples": {"path": "lastfm-2k/kgcn/kg.txt", "columns": ["head", "relation", "tail"]},
        "item_entities": {"path": "lastfm-2k/kgcn/item_index2entity_id.txt", "columns": ["item", "entity"]},
    },
    "lastfm-2k": {
        "follows": {"path": "lastfm-2k/user_friends.dat", "follower": "userID", "followee": "friendID", "mutual": True},
        "tags": {"path": "lastfm-2k/user_taggedartists.dat", "user": "userID", "item": "artistID", "tag": "tagID"},
    },
    **{
        name: {"follows": {"path": "filmtrust/trust.txt", "columns": ["follower", "followee", "trust"]}}
        for name in ("filmtrust", "filmtrust-rating")
    },
}
# The MATLAB dataset that has the follows of a fixed split.
FOLLOWS_SOURCES = {"ciao-5core": "ciao", "epinions-10core": "epinions"}


@dataclasses.dataclass(frozen=True)
class PublicDataset:
    """A split as TSV files with `user` and `item` columns, and the `data` section of a config that reads it."""

    train: Path
    validation: Path | None
    test: Path
    data: dict[str, Any]


def prepare_dataset(name: str, data_directory: Path, splits_directory: Path, work_directory: Path) -> PublicDataset:
    """Locate the files of a dataset, converting them into `work_directory` if their format requires it."""
    check_dataset_name(name, DATASET_NAMES)
    if name in CONTENT_DATASETS:
        return _prepare_content_dataset(name, data_directory, splits_directory, work_directory)
    validation: Path | None = None
    if name in PUBLISHED_SPLITS:
        train, test = convert_dataset(name, data_directory, work_directory)
    else:
        train, validation, test = (
            require_file(splits_directory / name / f"{split}.tsv.gz") for split in ("train", "validation", "test")
        )
    held_out = {split: str(path) for split, path in {"validation": validation, "test": test}.items() if path}
    data: dict[str, Any] = {
        "interactions": {"path": str(train)},
        "min_rating": None,  # The published protocols count every rating as a positive.
        "split": {"kind": "given", **held_out},
    }
    for table, source in SIDE_TABLES.get(name, {}).items():
        data[table] = source | {"path": str(require_file(data_directory / source["path"]))}
    if name in FOLLOWS_SOURCES:
        _, follows_path = convert_dataset(FOLLOWS_SOURCES[name], data_directory, work_directory)
        data["follows"] = {"path": str(follows_path)}
    return PublicDataset(train, validation, test, data)


def _prepare_content_dataset(
    name: str, data_directory: Path, splits_directory: Path, work_directory: Path
) -> PublicDataset:
    content = CONTENT_DATASETS[name]
    if content.reads_splits:
        tables, section = content.convert(data_directory.resolve(), splits_directory)
    else:
        tables, section = content.convert(data_directory.resolve())
    directory = work_directory.resolve() / name
    directory.mkdir(parents=True, exist_ok=True)
    for file_name, table in tables.items():
        write_table = write_tsv if file_name.endswith(".tsv") else parquet.write_table
        write_table(table, directory / file_name)
    if content.base_dataset:
        base = prepare_dataset(content.base_dataset, data_directory, splits_directory, work_directory)
    else:
        base = PublicDataset(directory, None, directory, {})
    return dataclasses.replace(base, data=base.data | section | {"root": str(directory), "min_rating": None})
