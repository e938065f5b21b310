"""Batch prediction with `serving.batch`."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from serving import batch
from serving.saved_model import batch_pipeline


def read_rows(path):
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.open()]
    return pq.read_table(path).to_pylist()


@pytest.mark.parametrize("suffix", ["", ".jsonl"])
def test_batch_output_matches_serving_default(ials_export, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(batch_pipeline, "USERS_PER_SHARD", 300)
    batch.main(["--model", ials_export.version.removesuffix("/1"), "--output", f"{tmp_path}/out/top{suffix}"])
    paths = sorted((tmp_path / "out").iterdir())
    assert [path.name for path in paths] == [f"top-0000{shard}-of-00002{suffix or '.parquet'}" for shard in (0, 1)]
    rows = [row for path in paths for row in read_rows(path)]
    expected = ials_export("serving_default", user_id=ials_export.users)
    assert [(row["user_id"], row["item_ids"], row["source"]) for row in rows] == list(
        zip(ials_export.users, expected["item_ids"].tolist(), expected["source"], strict=True)
    )
    np.testing.assert_allclose([row["scores"] for row in rows], expected["scores"], atol=1e-6)


def test_batch_preserves_unusual_user_ids_and_reports_invalid_arguments(ials_export, tmp_path, capsys):
    user = ials_export.users[1]
    (tmp_path / "users.txt").write_text(f'\ufeff{user}\r\n\r\nsay "hi"\\\t!\r\n')
    arguments = ["--model", ials_export.version, "--output", f"{tmp_path}/x", "--format", "jsonl", "--users"]
    batch.main([*arguments, f"{tmp_path}/users.txt"])
    rows = read_rows(tmp_path / "x-00000-of-00001.jsonl")
    assert [(row["user_id"], row["source"]) for row in rows] == [(user, "model"), ('say "hi"\\\t!', "popular")]
    (tmp_path / "x-00001-of-00002.jsonl").touch()
    for invalid_arguments, message in (
        ([*arguments, f"{tmp_path}/none.txt"], "none.txt is not a readable file"),
        ([*arguments, f"{tmp_path}/users.txt"], "from an earlier run"),
        (["--model", str(tmp_path), "--output", "x"], "contains no Hearsay export"),
    ):
        with pytest.raises(SystemExit, match="2"):
            batch.main(invalid_arguments)
        assert message in capsys.readouterr().err
