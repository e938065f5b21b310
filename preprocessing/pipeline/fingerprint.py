"""Decides whether a stored dataset is what this release would build from the current inputs."""

import functools
import hashlib
import importlib.metadata
import posixpath
from contextlib import suppress
from pathlib import Path

import tensorflow as tf
from apache_beam.io.filesystems import FileSystems

import configs.data
from configs.data import DataConfig
from configs.paths import is_remote_path
from preprocessing.dataset.manifest import MANIFEST_FILE, SCHEMA_FILE, read_manifest
from preprocessing.readers.row_validation import list_image_paths
from preprocessing.readers.sources import Source
from preprocessing.storage.scratch_files import Workspace

PARSING_LIBRARIES = ("pillow", "pyarrow", "python-dateutil")
CONTENT_FIELDS = ("files", "split", "min_rating", "repeats")


def compute_fingerprint(data: DataConfig, sources: list[Source]) -> str:
    """Digest the reader's code, the settings and the files' contents. Paths and modification times are excluded."""
    path_settings = {name: {"path"} for name in data.get_tables()} | {"split": {"validation", "test"}}
    settings = data.model_dump_json(exclude={"root": True, "dataset": True, **path_settings}, exclude_defaults=True)
    digest = hashlib.sha256(f"{digest_reader()} {settings}".encode())
    for source in sources:
        digest.update(f"{source.name} {source.split.label} {_compute_checksum(source.path)}".encode())
        for path in list_image_paths(source):
            with suppress(OSError, ValueError):  # The pipeline reports it.
                digest.update(f"{posixpath.basename(path)} {_compute_checksum(path)}".encode())
    return digest.hexdigest()


@functools.cache
def digest_reader() -> str:
    """Digest all the code that can change how a file is read, so that no revision number needs maintaining."""
    digest = hashlib.sha256(" ".join(map(importlib.metadata.version, PARSING_LIBRARIES)).encode())
    for path in (Path(configs.data.__file__), *sorted(Path(__file__).parents[1].rglob("*.py"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def inherit_fingerprint(workspace: Workspace, directory: str) -> None:
    """Give a rebuilt dataset the fingerprint of the one in `directory` if they are equal, to keep its checkpoints."""
    previous = read_manifest(directory)
    rebuilt = read_manifest(workspace.output_directory)
    if not (previous and rebuilt and previous.is_complete(directory)):
        return
    if any(getattr(previous, field) != getattr(rebuilt, field) for field in CONTENT_FIELDS):
        return
    names = rebuilt.files.keys() - {SCHEMA_FILE}  # The schema is determined by the other files' names.
    if all(_read_bytes(directory, name) == _read_bytes(workspace.output_directory, name) for name in names):
        inherited = rebuilt.model_copy(update={"fingerprint": previous.fingerprint})
        workspace.write_text(MANIFEST_FILE, inherited.to_json())


def _read_bytes(directory: str, name: str) -> bytes:
    return tf.io.read_file(posixpath.join(directory, name)).numpy()


def _compute_checksum(path: str) -> str:
    if is_remote_path(path):
        return FileSystems.checksum(path)
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
