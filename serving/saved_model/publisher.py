"""Atomic publication of validated SavedModel versions, and pruning of old ones."""

import json
import os
import posixpath
import re
import uuid
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from configs.errors import UserError
from configs.paths import is_remote_path
from preprocessing.storage.atomic_files import publish_directory
from serving.saved_model.checksums import write_checksums
from serving.saved_model.op_allowlist import find_disallowed_ops
from serving.saved_model.servable import WARMUP_FILE, Servable
from serving.saved_model.signatures import RecommenderModule
from serving.saved_model.versions import FORMAT_VERSION, GRAPH_FILE, METADATA_FILE, list_version_directories


def publish_version(
    recommender: RecommenderModule,
    base_path: str,
    example_user_id: str,
    metadata: Mapping[str, Any],
    extra_files: Mapping[str, bytes] | None = None,
    last_version: int = 0,
) -> str:
    """Save `recommender`, validate it with a trial load, and publish it as the next version.

    Args:
        recommender: The module to save.
        base_path: The directory that contains the numbered versions.
        example_user_id: The user in the warm-up requests.
        metadata: The content of `METADATA_FILE`, besides `format_version`.
        extra_files: Contents of additional files, keyed by relative path.
        last_version: The new version's number exceeds this, and that of every version in `base_path`.

    Returns:
        The new version's directory.
    """
    _remove_temporary_directories(base_path)
    temporary_directory = _build_temporary_path(base_path)
    try:
        tf.saved_model.save(recommender, temporary_directory, recommender.build_signatures())
        write_checksums(temporary_directory)
        warmup_requests = recommender.build_example_requests(example_user_id)
        _write_warmup(posixpath.join(temporary_directory, WARMUP_FILE), warmup_requests)
        metadata_json = json.dumps({"format_version": FORMAT_VERSION, **metadata})
        tf.io.write_file(posixpath.join(temporary_directory, METADATA_FILE), metadata_json)
        for name, content in (extra_files or {}).items():
            tf.io.write_file(posixpath.join(temporary_directory, name), content)
        _validate_export(temporary_directory)
        version_number = 1 + max([last_version, *list_version_directories(base_path)])
        version_directory = posixpath.join(base_path, str(version_number))
        # On an object store files move one at a time, and servers wait for the graph file.
        publish_directory(temporary_directory, version_directory, last=[GRAPH_FILE])
    finally:
        _remove_temporary_directories(base_path)
    return version_directory


def prune_versions(base_path: str, keep_count: int) -> list[str]:
    """Delete all but the highest `keep_count` Hearsay versions, and return the deleted directories."""
    versions = [path for _, path in sorted(list_version_directories(base_path).items())]
    hearsay_versions = [path for path in versions if tf.io.gfile.exists(posixpath.join(path, METADATA_FILE))]
    pruned_directories = hearsay_versions[:-keep_count]
    for path in pruned_directories:
        if is_remote_path(path):
            tf.io.gfile.rmtree(path)
        else:  # Rename first, so that a server never sees a partially deleted version.
            tf.io.gfile.rename(path, _build_temporary_path(base_path))
    _remove_temporary_directories(base_path)
    return pruned_directories


def check_writable(base_path: str) -> None:
    """Raise `UserError` if `base_path` is local and versions cannot be published to it."""
    if is_remote_path(base_path):
        return
    directory = os.path.abspath(base_path)
    while not tf.io.gfile.exists(directory):
        directory = posixpath.dirname(directory)
    if not (tf.io.gfile.isdir(directory) and os.access(directory, os.W_OK)):
        raise UserError(f"Cannot publish to {base_path}: {directory} is not a writable directory. Change `export.dir`.")


def _validate_export(directory: str) -> None:
    """Check the graph's ops, then load the export and replay its warm-up requests as a server does."""
    disallowed_ops = find_disallowed_ops(tf.io.read_file(posixpath.join(directory, GRAPH_FILE)).numpy())
    if disallowed_ops:
        raise RuntimeError(f"The export uses ops that are not known to be in TF Serving: {sorted(disallowed_ops)}")
    Servable(directory).close()


def _write_warmup(path: str, requests: Mapping[str, Mapping[str, list]]) -> None:
    tf.io.gfile.makedirs(posixpath.dirname(path))
    with tf.io.TFRecordWriter(path) as writer:
        for signature, inputs in requests.items():
            log = PredictionLog()
            log.predict_log.request.model_spec.signature_name = signature
            for name, value in inputs.items():
                log.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(value))
            writer.write(log.SerializeToString())


def _build_temporary_path(base_path: str) -> str:
    # Servers ignore non-numeric names. The prefix is stable, so that cleanup finds the leftovers of any release.
    return posixpath.join(base_path, f".draft-{uuid.uuid4().hex}")


def _remove_temporary_directories(base_path: str) -> None:
    for name in tf.io.gfile.listdir(base_path) if tf.io.gfile.isdir(base_path) else ():
        if re.fullmatch(r"\.draft-[0-9a-f]{32}/?", name):
            tf.io.gfile.rmtree(posixpath.join(base_path, name))
