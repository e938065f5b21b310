"""How the server and `serving.batch` select, validate and run the versions of a real export."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from serving import batch
from serving.saved_model.servable import LoadError, Servable
from serving.saved_model.versions import METADATA_FILE
from serving.server.slicing import merge_rows, select_rows, split_rows
from tests.support.helpers import run_training

FORMAT_ERROR = "has format_version 99, and this release of Hearsay reads up to"


@pytest.fixture(scope="module")
def exported_version(tiny_config: Path, tmp_path_factory: pytest.TempPathFactory) -> str:
    return run_training(tiny_config, tmp_path_factory.mktemp("job"), "model={name: ease, search: {}}")[0]


@pytest.fixture
def export_directory(exported_version: str, tmp_path: Path) -> Path:
    """A base path with versions 1 and 2."""
    for number in "12":
        shutil.copytree(exported_version, tmp_path / "export" / number)
    return tmp_path / "export"


def run_batch(model: Path, output_directory: Path) -> None:
    batch.main(["--model", str(model), "--output", f"{output_directory}/top.jsonl"])


def test_sliced_outputs_match_a_single_run(exported_version: str) -> None:
    servable = Servable(exported_version)
    row_count = 60
    users, items = (Path(exported_version, f"assets/{name}.txt").read_bytes().split() for name in ("user", "item"))
    inputs = {
        "user_id": np.array(users[:row_count], object),
        "k": np.repeat(np.int32([2, -1, 10**6, 5]), [19, 19, 19, 3]),  # Two slices have no valid k of their own.
        "recent_items": np.random.default_rng(0).choice(np.array(items, object), (row_count, 50)),
        **dict.fromkeys(("follows", "exclude", "categories"), np.full((row_count, 1), b"", object)),
    }
    slices = split_rows(inputs)
    slice_outputs = [servable.predict("recommend", select_rows(inputs, row_indices)) for row_indices in slices]
    actual, expected = merge_rows(slices, slice_outputs), servable.predict("recommend", inputs)
    assert servable.is_hearsay_export
    assert [outputs["item_ids"].shape for outputs in slice_outputs] == [(19, 2), (20, 2), (20, 2), (4, 5)]
    assert actual.keys() == expected.keys()
    assert actual["item_ids"].tolist() == expected["item_ids"].tolist()
    assert actual["source"].tolist() == expected["source"].tolist()
    np.testing.assert_allclose(actual["scores"], expected["scores"], atol=1e-5, strict=True)


def test_a_newer_format_version_is_rejected(export_directory: Path, capsys: pytest.CaptureFixture[str]) -> None:
    (export_directory / "2" / METADATA_FILE).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(LoadError, match=FORMAT_ERROR):
        Servable(str(export_directory / "2"))
    for model in (export_directory, export_directory / "2"):
        with pytest.raises(SystemExit, match="2"):
            run_batch(model, export_directory.parent)
        assert FORMAT_ERROR in capsys.readouterr().err


def test_batch_uses_the_highest_complete_version(export_directory: Path, caplog: pytest.LogCaptureFixture) -> None:
    missing_files = {3: "saved_model.pb", 4: "assets/user.txt", 5: "variables/variables.index"}
    for number, name in missing_files.items():
        (shutil.copytree(export_directory / "2", export_directory / str(number)) / name).unlink()
    (export_directory / "6").mkdir()
    (export_directory / "1" / METADATA_FILE).write_text(json.dumps({"format_version": 99}))  # Fails if it is selected.
    run_batch(export_directory, export_directory.parent)
    assert len((export_directory.parent / "top-00000-of-00001.jsonl").read_text().splitlines()) == 90
    warnings = caplog.text
    for number, name in missing_files.items():
        assert f"Skipping {export_directory / str(number)}: missing or corrupt {name}" in warnings


def test_batch_without_a_complete_version_fails(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    (tmp_path / "1").mkdir()
    with pytest.raises(SystemExit, match="2"):
        run_batch(tmp_path, tmp_path)
    assert "has no complete version" in capsys.readouterr().err
