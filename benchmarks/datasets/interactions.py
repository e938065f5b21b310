"""Converters for interactions that are published as adjacency lists, sparse matrices or MATLAB files."""

import gzip
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from scipy.io import loadmat

from benchmarks.datasets.files import require_file, write_tsv
from configs.errors import UserError, suggest_name

# The training file of each dataset that its authors split. The test file is always an adjacency list.
PUBLISHED_SPLITS = {"amazon-book-kgcl": "train.txt.gz", "gowalla": "s_adj_mat.npz", "ml-1m": "train.txt.gz"}
MATLAB_COLUMNS = {"rating": {"user": 0, "item": 1, "rating": 3}, "trustnetwork": {"follower": 0, "followee": 1}}
CONVERTIBLE_DATASETS = (*PUBLISHED_SPLITS, "ciao", "epinions")


def convert_dataset(name: str, data_directory: Path, output_directory: Path) -> list[Path]:
    """Write a dataset as TSV files in `output_directory / name`.

    Returns:
        The paths of the training and test files of a published split, or else of the ratings and follows.
    """
    check_dataset_name(name, CONVERTIBLE_DATASETS)
    if name in PUBLISHED_SPLITS:
        file_names = {"train": PUBLISHED_SPLITS[name], "test": "test.txt.gz"}
    else:
        file_names = {"ratings": "rating.mat", "follows": "trustnetwork.mat"}
    readers = {".npz": _read_bipartite_matrix, ".gz": _read_adjacency_lists, ".mat": _read_matlab}
    source_paths = {
        (output_directory / name / f"{table}.tsv").resolve(): require_file(data_directory / name / file_name)
        for table, file_name in file_names.items()
    }
    for output_path, source_path in source_paths.items():
        write_tsv(readers[source_path.suffix](source_path), output_path)
    return list(source_paths)


def check_dataset_name(name: str, valid_names: Sequence[str]) -> None:
    """Raise a `UserError` with a suggestion if `name` is not in `valid_names`."""
    if name not in valid_names:
        raise UserError(f"Unknown dataset '{name}'. {suggest_name(name, valid_names)}")


def _read_matlab(path: Path) -> pa.Table:
    matrix = loadmat(path)[path.stem]
    return pa.table({name: matrix[:, column] for name, column in MATLAB_COLUMNS[path.stem].items()})


def _read_adjacency_lists(path: Path) -> pa.Table:
    """Read lines of the form `user item item ...`."""
    lines = pa.array(gzip.decompress(path.read_bytes()).decode().splitlines())
    fields = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
    items = pc.list_slice(fields, 1)
    users = pc.list_element(fields, 0).take(pc.list_parent_indices(items))
    return pa.table({"user": users, "item": pc.list_flatten(items)})


def _read_bipartite_matrix(path: Path) -> pa.Table:
    """Read a symmetric adjacency matrix whose nodes are the users followed by the items."""
    users, item_nodes = sparse.triu(sparse.load_npz(path)).nonzero()
    return pa.table({"user": users, "item": item_nodes - (np.max(users) + 1)})
