"""The Beam pipeline of `serving.batch`. Each element is one output shard, computed by the export's SavedModel."""

import fnmatch
import io
import itertools
import json
import logging
import os
import posixpath
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import tensorflow as tf

from configs.errors import UserError
from preprocessing.runners.options import build_pipeline_options, open_pipeline
from preprocessing.storage.atomic_files import write_file
from serving.saved_model.checksums import CHECKSUMS_FILE, find_corrupt_files
from serving.saved_model.servable import DEFAULT_SIGNATURE, LoadError, Servable
from serving.saved_model.versions import GRAPH_FILE, list_version_directories, read_metadata

logger = logging.getLogger(__name__)

USERS_PER_SHARD = 1 << 17
SCORES_PER_BLOCK = 1 << 23
MAX_USERS_PER_BLOCK = 2048


def write_recommendations(
    model_path: str, prefix: str, file_format: str, users_path: str | None, beam_options: Sequence[str] = ()
) -> tuple[list[str], int]:
    """Write each user's top-k recommendations to sharded files.

    Args:
        model_path: A version directory, or a base path whose highest complete version is used.
        prefix: The path of the output files, before `-00000-of-00001.parquet`.
        file_format: `parquet` or `jsonl`.
        users_path: A file with one user ID per line, or None for every user in the export.
        beam_options: Beam's command-line options.

    Returns:
        The paths of the files, and the number of users in them.
    """
    accessed_paths = [model_path, posixpath.dirname(prefix)]
    if users_path:
        accessed_paths.append(users_path)
    build_pipeline_options(beam_options, accessed_paths)  # Validates the options before any file access.
    version_directory = _select_version(model_path)
    items_path = posixpath.join(version_directory, "assets/item.txt")
    if not tf.io.gfile.exists(items_path):
        raise UserError(
            f"--model {model_path} contains no Hearsay export. Pass a job's export directory, or one version in it."
        )
    users_path = users_path or posixpath.join(version_directory, "assets/user.txt")
    num_users = len(_read_ids(users_path))
    num_items = len(_read_ids(items_path))
    users_per_block = int(np.clip(SCORES_PER_BLOCK // num_items, 1, MAX_USERS_PER_BLOCK))
    offsets = range(0, num_users, USERS_PER_SHARD)
    paths = [f"{prefix}-{index:05d}-of-{len(offsets):05d}.{file_format}" for index in range(len(offsets))]
    _prepare_output_directory(prefix, file_format, paths)
    shards = [(path, start, start + USERS_PER_SHARD) for path, start in zip(paths, offsets, strict=True)]
    write_shard = WriteShard(version_directory, users_path, users_per_block, file_format)
    try:
        with open_pipeline(shards, beam_options, accessed_paths) as pcollection:
            _ = pcollection | "WriteShards" >> beam.ParDo(write_shard)
    except (LoadError, RuntimeError) as error:
        if "Cannot load" not in str(error):  # Runners propagate only the error's message.
            raise
        raise UserError(f"--model {model_path} does not load. Export it again.") from None
    finally:
        _remove_temporary_files(prefix)
    return paths, num_users


def _select_version(model_path: str) -> str:
    """Return the highest complete version under `model_path`, or that path itself if it has no version directories.

    Raises:
        UserError: That version's `format_version` is unsupported, or no version is complete.
    """
    versions = list_version_directories(model_path)
    if not versions:
        read_metadata(model_path)
        return model_path
    for _, directory in sorted(versions.items(), reverse=True):
        if tf.io.gfile.exists(posixpath.join(directory, GRAPH_FILE)):
            read_metadata(directory)
            invalid_files = _find_invalid_files(directory)
        else:
            invalid_files = [GRAPH_FILE]
        if not invalid_files:
            return directory
        logger.warning("Skipping %s: missing or corrupt %s.", directory, ", ".join(invalid_files))
    raise UserError(f"--model {model_path} has no complete version. Export the model again.")


def _find_invalid_files(directory: str) -> list[str]:
    """Return the variable files that are missing, and the files that do not match their checksums."""
    patterns = ("variables.index", "variables.data-*")
    variables_directory = posixpath.join(directory, "variables")
    names = tf.io.gfile.listdir(variables_directory) if tf.io.gfile.isdir(variables_directory) else []
    missing_files = [f"variables/{pattern}" for pattern in patterns if not fnmatch.filter(names, pattern)]
    try:
        return missing_files + find_corrupt_files(directory)
    except ValueError:  # The checksum file is not valid JSON.
        return [*missing_files, CHECKSUMS_FILE]


class WriteShard(beam.DoFn):
    """Predicts and writes one shard, given as `(path, start, stop)` with a range of lines in `users_path`."""

    def __init__(self, version_directory: str, users_path: str, users_per_block: int, file_format: str) -> None:
        self._version_directory = version_directory
        self._users_path = users_path
        self._users_per_block = users_per_block
        self._file_format = file_format
        self._servable: Servable | None = None

    def process(self, shard: tuple[str, int, int]) -> None:
        # Load here, not in `setup`, which Dask also calls for empty partitions. The IDs are too large to pickle.
        if self._servable is None:
            self._user_ids = _read_ids(self._users_path)
            self._servable = Servable(self._version_directory)
        path, start, stop = shard
        users = self._user_ids[start:stop]
        blocks = (users.slice(offset, self._users_per_block) for offset in range(0, len(users), self._users_per_block))
        with ThreadPoolExecutor(1 + (os.cpu_count() or 1)) as pool:
            table = pa.concat_tables(pool.map(self._predict_block, itertools.repeat(self._servable), blocks))
        table = table.combine_chunks()
        content = io.BytesIO()
        if self._file_format == "parquet":
            pq.write_table(table, content)
        else:
            content.write(_encode_json_lines(table))
        write_file(path, content.getvalue(), concurrent=True)  # A runner may execute a step twice concurrently.

    def _predict_block(self, servable: Servable, users: pa.Array) -> pa.Table:
        outputs = servable.predict(DEFAULT_SIGNATURE, {"user_id": users.to_numpy(zero_copy_only=False)})
        items = pa.array(outputs["item_ids"].ravel(), pa.binary()).cast(pa.string())
        is_item = pc.binary_length(items).to_numpy() > 0
        offsets = np.append(0, is_item.reshape(len(users), -1).sum(1).cumsum()).astype(np.int32)
        flat_columns = {"item_ids": items.filter(is_item), "scores": outputs["scores"].ravel()[is_item]}
        columns = {name: pa.ListArray.from_arrays(offsets, values) for name, values in flat_columns.items()}
        return pa.table({"user_id": users, **columns, "source": pa.array(outputs["source"], pa.string())})


def _read_ids(path: str) -> pa.Array:
    try:
        text = tf.io.read_file(path).numpy().decode("utf-8-sig")
    except tf.errors.OpError, UnicodeError:
        raise UserError(f"{path} is not a readable file of UTF-8 text. Expected one ID per line.") from None
    lines = pc.utf8_trim_whitespace(pc.split_pattern(pa.array([text], pa.large_string()), "\n").flatten())
    ids = lines.filter(pc.not_equal(lines, ""))
    if not len(ids):
        raise UserError(f"{path} has no IDs. Expected one ID per line.")
    return ids


def _prepare_output_directory(prefix: str, file_format: str, paths: list[str]) -> None:
    directory, name = posixpath.split(prefix)
    try:
        tf.io.gfile.makedirs(directory)
        names = tf.io.gfile.listdir(directory)
    except tf.errors.OpError as error:
        raise UserError(f"Cannot write to {directory}: {error.message}. Choose another --output.") from None
    shard_pattern = re.compile(rf"{re.escape(name)}-\d+-of-\d+\.{file_format}")
    existing_paths = {posixpath.join(directory, file_name) for file_name in names if shard_pattern.fullmatch(file_name)}
    if stale_paths := sorted(existing_paths - set(paths)):
        raise UserError(
            f"{stale_paths[0]} is from an earlier run, and would be read with the new shards. "
            "Move it, or change --output."
        )


def _remove_temporary_files(prefix: str) -> None:
    """Remove the temporary files that killed workers left, in this run or an earlier one."""
    directory, name = posixpath.split(prefix)
    for file_name in tf.io.gfile.listdir(directory):
        if re.fullmatch(rf"\.{re.escape(name)}-\d+-of-\d+\.\w+\.[0-9a-f]{{32}}", file_name):
            tf.io.gfile.remove(posixpath.join(directory, file_name))


def _encode_json_strings(strings: pa.Array) -> pa.Array:
    """Quote and escape `strings`. For speed, only those that need escaping are converted to Python objects."""
    strings = strings.cast(pa.string())
    needs_escaping = pc.match_substring_regex(strings, r'["\\\x00-\x1f]')
    escaped = pa.array([json.dumps(value)[1:-1] for value in strings.filter(needs_escaping).to_pylist()], pa.string())
    return pc.binary_join_element_wise('"', pc.replace_with_mask(strings, needs_escaping, escaped), '"', "")


def _encode_json_lines(table: pa.Table) -> pa.Buffer:
    users, items, scores, sources = (column.chunk(0) for column in table.columns)

    def join_rows(values: pa.Array) -> pa.Array:
        return pc.binary_join(pa.ListArray.from_arrays(items.offsets, values), ", ")

    fragments = (
        '{"user_id": ',
        _encode_json_strings(users),
        ', "item_ids": [',
        join_rows(_encode_json_strings(items.flatten())),
        '], "scores": [',
        join_rows(scores.flatten().cast(pa.string())),
        '], "source": ',
        _encode_json_strings(sources),
    )
    lines = pc.binary_join_element_wise(*fragments, "}\n", "")
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()
