"""`run_job`: reruns, the evaluation protocol, input validation and atomic publication."""

import csv
import os
from collections import defaultdict

import numpy as np
import pytest
import tensorflow as tf

from configs.errors import UserError
from serving.saved_model.op_allowlist import find_disallowed_ops
from serving.saved_model.servable import LoadError, Servable
from tests.support.helpers import request_top_items, run_training, write_config
from trainer.models import MODELS, get_model_class


def test_reruns_publish_only_what_changed(tiny_config, tmp_path, caplog):
    first_version, _ = run_training(tiny_config, tmp_path, "model.name=ials")
    assert run_training(tiny_config, tmp_path, "model.name=ials")[0] == first_version
    assert run_training(tmp_path / "config.yaml", tmp_path)[0] == first_version
    assert "resuming" not in caplog.text

    second_version, _ = run_training(tiny_config, tmp_path, "model.name=ials", "export.top_k=3")
    assert "resuming" in caplog.text
    assert request_top_items(second_version, ["x"]) == [request_top_items(first_version, ["x"])[0][:3]]

    caplog.clear()
    run_training(tiny_config, tmp_path, "model.name=ials", "train.seed=1")
    assert "resuming" not in caplog.text
    assert sorted(os.listdir(tmp_path / "export")) == ["1", "2", "3"]
    assert len(os.listdir(tmp_path / "checkpoints")) == 1


def test_refit_uses_every_row_and_excludes_purchased_items(tiny_config, tmp_path):
    purchases = defaultdict(set)
    for row in csv.DictReader(tiny_config.with_name("purchases.csv").read_text().splitlines()):
        purchases[row["user"]].add(row["item"])
    version, _ = run_training(tiny_config, tmp_path, "model.name=popularity", "data.min_rating=null")
    for user, items in zip(purchases, request_top_items(version, list(purchases)), strict=True):
        assert purchases[user].isdisjoint(items)
    response = Servable(version).predict("serving_default", {"user_id": np.array(["unknown"], object)})
    expected = [np.mean([item.decode() in items for items in purchases.values()]) for item in response["item_ids"][0]]
    assert response["scores"][0] == pytest.approx(expected)


def test_test_split_does_not_affect_selection_and_validation_rows_are_trained_on(tiny_config, tmp_path):
    header, *rows = tiny_config.with_name("purchases.csv").read_text().splitlines()
    metrics = []
    for name, sample in (("a", rows[::2]), ("b", rows[1::2])):
        directory = tmp_path / name
        directory.mkdir()
        # Pair each row's user with another row's item.
        test_rows = [
            f"{row.split(',')[0]},{other.split(',', 1)[1]}" for row, other in zip(sample, sample[::-1], strict=True)
        ]
        files = {"train.csv": "\n".join([header, *rows]), "test.csv": "\n".join([header, *test_rows])}
        config = write_config(directory, files, interactions="train.csv", split={"test": "test.csv"})
        metrics.append(run_training(config, directory, "model.name=ials", "train.refit=false")[1])
    assert metrics[0]["history"]["scores"] == pytest.approx(metrics[1]["history"]["scores"])
    assert metrics[0]["test"] != metrics[1]["test"]
    assert list((tmp_path / "a/checkpoints").glob("*/with-validation"))


def test_missing_table_error_names_the_setting(tiny_config, tmp_path):
    with pytest.raises(UserError, match=r"needs `data\.triples` or `data\.items\.attributes`"):
        run_training(tiny_config, tmp_path, "data.triples=null")


def test_user_written_config_is_not_overwritten(tiny_config, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        run_training(tiny_config, tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_export_with_a_disallowed_op_is_never_visible(tiny_config, tmp_path, monkeypatch):
    monkeypatch.setattr("serving.saved_model.op_allowlist.ALLOWED_OPS", frozenset())
    with pytest.raises(RuntimeError, match="TopKV2"):
        run_training(tiny_config, tmp_path, "model.name=popularity")
    assert os.listdir(tmp_path / "export") == []


def test_export_that_fails_its_warmup_is_never_visible(tiny_config, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "serving.saved_model.signatures.RecommenderModule.build_example_requests",
        lambda *_: {"rank": {"user_id": ["x"]}},
    )
    with pytest.raises(LoadError, match=r"warm-?up"):
        run_training(tiny_config, tmp_path, "model.name=popularity")
    assert os.listdir(tmp_path / "export") == []


def test_python_and_xla_ops_are_disallowed(tmp_path):
    module = tf.Module()
    module.f = tf.function(
        lambda x: tf.numpy_function(abs, [x], tf.float32), input_signature=[tf.TensorSpec([])], jit_compile=True
    )
    tf.saved_model.save(module, str(tmp_path))
    assert find_disallowed_ops((tmp_path / "saved_model.pb").read_bytes()) == {"PyFunc", "XLA"}


def test_publishing_to_a_url_moves_the_graph_last(tiny_config, tmp_path, monkeypatch):
    targets = []
    original_rename = tf.io.gfile.rename

    def record_rename(source, target, overwrite=False):
        targets.append(target)
        original_rename(source, target, overwrite)

    monkeypatch.setattr(tf.io.gfile, "rename", record_rename)
    version, _ = run_training(tiny_config, tmp_path, "model.name=popularity", f"export.dir=file://{tmp_path}/shop")
    version_files = [target for target in targets if target.startswith(f"{version}/")]
    assert len(version_files) > 1
    assert version_files[-1] == f"{version}/saved_model.pb" == f"file://{tmp_path}/shop/1/saved_model.pb"
    assert len(set(request_top_items(version, ["unknown"])[0])) == 20


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_model_trains_on_three_rows(tmp_path_factory, tmp_path, name):
    files = {
        "a.csv": "user,item\n007,tea\n007,jam\n7,tea\n",
        "kg.csv": "head,relation,tail\ntea,is,hot\n",
        "f.csv": "follower,followee\n7,007\n",
        "i.csv": "item,title\ntea,Tea\n",
    }
    needs_reviews = get_model_class(name).__module__.startswith("trainer.models.reviews.")
    if needs_reviews:
        files["a.csv"] = "user,item,rating,text\n007,tea,5,hot\n007,jam,5,\n7,tea,5,the\n"
    shared_dataset = tmp_path_factory.getbasetemp() / f"three-rows-{needs_reviews}"
    tables = {"interactions": "a.csv", "triples": "kg.csv", "follows": "f.csv", "items": "i.csv"}
    split = {"validation_share": 0, "test_share": 0}
    config = write_config(tmp_path, files, **tables, dataset=str(shared_dataset), split=split)
    overrides = f"model.name={name}", "train.epochs=2", "train.refit=false", "export.top_k=3"
    version, _ = run_training(config, tmp_path / "job", *overrides)
    assert request_top_items(version, ["007", "7", "07"]) == [["", "", ""], ["jam", "", ""], ["tea", "jam", ""]]
