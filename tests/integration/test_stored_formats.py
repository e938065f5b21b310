"""Datasets, checkpoints and exports of releases 0.1.0 and 0.3.0 still open. Their inputs were synthetic."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from configs.errors import RunError
from preprocessing.columns import DataSplit
from preprocessing.dataset.reader import Dataset
from preprocessing.synthetic_data import generate_shop
from tests.support.helpers import build_dataset, request_top_items, run_training

KGCL_OVERRIDES = "model={name: kgcl, embedding_dim: 4}", "train.epochs=2"


def extract_release(version, directory):
    with tarfile.open(Path(__file__).parents[1] / "released" / f"{version}.tar.gz") as archive:
        archive.extractall(directory)


@pytest.fixture
def release_0_1_0(tmp_path):
    extract_release("0.1.0", tmp_path)
    (tmp_path / "shop.yaml").write_text("data: {dataset: shop/dataset}\ntrain: {epochs: 2, refit: false}")
    return tmp_path


@pytest.mark.parametrize("version", ["0.1.0", "0.3.0"])
def test_a_released_export_returns_its_original_recommendations(tmp_path, version):
    extract_release(version, tmp_path)
    expected = json.loads((tmp_path / "lists.json").read_text())
    assert request_top_items(str(tmp_path / "shop/export/1"), list(expected)) == list(expected.values())


def test_a_0_3_0_job_resumes_after_the_upgrade_step_and_protects_its_live_version(tmp_path, caplog):
    extract_release("0.3.0", tmp_path)
    config = next((tmp_path / "tables").glob("*.yaml"))
    job_dir = tmp_path / "shop"
    assert Dataset(str(job_dir / "dataset")).load_training_data(DataSplit.UNMEASURED).positives.nnz == 165
    version, _ = run_training(config, job_dir, *KGCL_OVERRIDES, "data.min_rating=null")
    assert "kgcl fit: resuming after epoch 2" in caplog.text
    assert "kgcl refit: resuming after epoch 2" in caplog.text
    expected = json.loads((tmp_path / "lists.json").read_text())
    assert version == f"{job_dir}/export/2"
    assert request_top_items(version, list(expected)) == list(expected.values())

    shutil.rmtree(version)
    purchases = config.with_name("purchases.csv")
    purchases.write_text("\n".join(purchases.read_text().splitlines()[:60]))
    with pytest.raises(RunError, match="of 167 interactions"):
        run_training(config, job_dir, *KGCL_OVERRIDES)


def test_0_1_0_checkpoints_resume(release_0_1_0, caplog):
    run_training(release_0_1_0 / "shop.yaml", release_0_1_0 / "shop", "model.name=kgcl", "model.embedding_dim=4")
    assert "kgcl fit: resuming after epoch 2" in caplog.text
    run_training(release_0_1_0 / "clicks.yaml", release_0_1_0 / "clicks")
    assert "bpr refit: resuming" in caplog.text


def test_0_1_0_reviews_equal_those_of_a_new_dataset_and_train_hft(release_0_1_0):
    config = generate_shop(1, 30, 25, purchases_per_user=6).write(release_0_1_0 / "tables")
    new_dataset = build_dataset(config, "data.split.kind=random")

    def read_words_and_authors(dataset):
        reviews = dataset.load_training_data(DataSplit.TRAIN).read_reviews("text")
        return sorted(word for text in reviews["text"] for word in text.split()), np.unique(reviews["user"]).tolist()

    assert read_words_and_authors(Dataset(str(release_0_1_0 / "shop/dataset"))) == read_words_and_authors(new_dataset)
    _, metrics = run_training(
        release_0_1_0 / "shop.yaml", release_0_1_0 / "hft", "model={name: hft, embedding_dim: 2, search: {}}"
    )
    assert len(metrics["findings"]["topics"]) == 2
