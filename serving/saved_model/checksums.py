"""Checksums of a version's files. TensorFlow verifies its variables, but loads a truncated vocabulary file."""

import json
import posixpath

import google_crc32c
import tensorflow as tf

CHECKSUMS_FILE = "assets.extra/checksums.json"

_BLOCK_BYTES = 2**24


def write_checksums(directory: str) -> None:
    """Write the checksums of the graph and the assets of a complete SavedModel."""
    assets = posixpath.join(directory, "assets")
    asset_names = tf.io.gfile.listdir(assets) if tf.io.gfile.isdir(assets) else []
    names = ["saved_model.pb", *(f"assets/{name}" for name in sorted(asset_names))]
    path = posixpath.join(directory, CHECKSUMS_FILE)
    tf.io.gfile.makedirs(posixpath.dirname(path))
    with tf.io.gfile.GFile(path, "w") as file:
        json.dump({name: _compute_checksum(directory, name) for name in names}, file)


def find_corrupt_files(directory: str) -> list[str]:
    """Return the files that are missing or fail their checksums. A version without `CHECKSUMS_FILE` has none."""
    path = posixpath.join(directory, CHECKSUMS_FILE)
    if not tf.io.gfile.exists(path):
        return []
    with tf.io.gfile.GFile(path) as file:
        return [name for name, expected in json.load(file).items() if _compute_checksum(directory, name) != expected]


def _compute_checksum(directory: str, name: str) -> int | None:
    """Return the file's CRC-32C, or None if it does not exist."""
    path = posixpath.join(directory, name)
    if not tf.io.gfile.exists(path):
        return None
    checksum = 0
    with tf.io.gfile.GFile(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = google_crc32c.extend(checksum, block)
    return checksum
