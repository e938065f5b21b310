"""The numbered version directories under an export's base path, and the metadata in each."""

import json
import os
import posixpath
import re
from typing import Any

import tensorflow as tf

from configs.errors import UserError

FORMAT_VERSION = 1
METADATA_FILE = "assets.extra/hearsay.json"
GRAPH_FILE = "saved_model.pb"
MAX_VERSION = 2**63 - 1


def list_version_directories(base_path: str) -> dict[int, str]:
    """Return the children of `base_path` that have numeric names, keyed by version number."""
    if not tf.io.gfile.isdir(base_path):
        return {}
    names = (name.rstrip("/") for name in tf.io.gfile.listdir(base_path))  # Object stores add the slash.
    numeric_names = (name for name in names if re.fullmatch("[0-9]+", name))
    return {int(name): os.path.join(base_path, name) for name in numeric_names if int(name) <= MAX_VERSION}


def find_live_version(base_path: str) -> str | None:
    """Return the directory of the highest version that has a `saved_model.pb`, or None if there is none."""
    for _, directory in sorted(list_version_directories(base_path).items(), reverse=True):
        if tf.io.gfile.exists(posixpath.join(directory, GRAPH_FILE)):
            return directory
    return None


def read_metadata(version_directory: str) -> dict[str, Any] | None:
    """Return the content of `METADATA_FILE`, or None for a SavedModel without that file.

    Raises:
        UserError: The file is corrupt, or its `format_version` is above `FORMAT_VERSION`.
    """
    path = posixpath.join(version_directory, METADATA_FILE)
    if not tf.io.gfile.exists(path):
        return None
    try:
        metadata = json.loads(tf.io.read_file(path).numpy())
        is_newer = metadata["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is not a JSON object with a numeric format_version. Delete that version, or export it again."
        ) from error
    if is_newer:
        raise UserError(
            f"{path} has format_version {metadata['format_version']}, and this release of Hearsay reads up to "
            f"{FORMAT_VERSION}. Upgrade Hearsay."
        )
    return metadata
