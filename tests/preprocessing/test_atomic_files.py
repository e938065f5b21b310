"""Atomic writes. A `file://` path is treated as an object store."""

import os

import pytest
import tensorflow as tf

from preprocessing.storage.atomic_files import publish_directory, replace_atomically, write_file


@pytest.mark.parametrize("concurrent", [False, True])
def test_write_file_replaces_content_and_leaves_no_temporary_file(tmp_path, concurrent):
    for content in ("old", "new"):
        write_file(str(tmp_path / "a.txt"), content, concurrent=concurrent)
    assert os.listdir(tmp_path) == ["a.txt"]
    assert (tmp_path / "a.txt").read_text() == "new"


def test_failed_write_keeps_the_previous_content(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")

    def write_partially():
        with replace_atomically(str(path), str(tmp_path / "temporary")) as temporary_path:
            tf.io.write_file(temporary_path, "ne")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_partially()
    assert path.read_text() == "old"


def test_remote_directory_is_published_in_the_requested_order(tmp_path, monkeypatch):
    for name in ("a", "nested/b", "z"):
        tf.io.write_file(str(tmp_path / "source" / name), name)
    target_directory = f"file://{tmp_path}/target"
    renamed = []
    rename = tf.io.gfile.rename

    def record_rename(source, target, overwrite):
        renamed.append(target.removeprefix(f"{target_directory}/"))
        rename(source, target, overwrite)

    monkeypatch.setattr(tf.io.gfile, "rename", record_rename)
    publish_directory(f"file://{tmp_path}/source", target_directory, first=["z"], last=["a"])
    assert renamed == ["z", "nested/b", "a"]
    assert (tmp_path / "target/nested/b").read_text() == "nested/b"
