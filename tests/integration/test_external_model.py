"""A model defined outside the package trains, joins an ensemble and exports with no edit to shared code."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from configs.models import MODEL_SETTINGS, ModelSettings
from preprocessing.columns import DataSplit
from preprocessing.dataset.reader import Dataset
from serving.scoring.scorer import Scorer
from tests.support.helpers import Export, read_pairs, run_training, write_config
from trainer.models import register_model, unregister_model
from trainer.models.base.model import SolverModel

REGION_COUNT = 12
MODEL_NAME = "region_affinity"


def parse_regions(ids):
    """Return the region of each ID of the form `<region>-<number>`."""
    return np.array([int(identifier.split("-")[0]) for identifier in ids], np.int32)


@dataclasses.dataclass(frozen=True)
class RegionScorer(Scorer):
    """Scores an item by the affinity between its region and the user's."""

    user_regions: tf.Tensor
    item_regions: tf.Tensor
    affinities: tf.Tensor

    def score_items(self, query, catalog):
        user_affinities = tf.gather(self.affinities, tf.gather(self.user_regions, query.clamped_user_indices))
        scores = tf.gather(user_affinities, self.item_regions, axis=1)
        return tf.pad(scores, [(0, 0), (0, catalog.padded_width - scores.shape[1])])


@pytest.fixture
def external_model():
    """Register the model. Defining a settings class registers that too, so both are defined here."""

    class RegionAffinitySettings(ModelSettings):
        name: str = MODEL_NAME
        step_size: float = 2.0

    class RegionAffinity(SolverModel):
        """Softmax regression of the item's region on the user's region."""

        settings_class = RegionAffinitySettings

        def __init__(self, settings, data, seed, **kwargs):
            super().__init__(settings, data, seed, **kwargs)
            self.user_regions = parse_regions(data.read_ids("user"))
            self.item_regions = parse_regions(data.read_ids("item")[: data.num_items])
            self.affinities = self.add_weight("affinities", (REGION_COUNT, REGION_COUNT), initializer="zeros")

        def run_iteration(self):
            users, items = self.data.positives.nonzero()
            with tf.GradientTape() as tape:
                logits = tf.gather(self.affinities, self.user_regions[users])
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(self.item_regions[items], logits))
            gradient = tf.convert_to_tensor(tape.gradient(loss, self.affinities))
            self.affinities.assign_sub(self.settings.step_size * gradient)
            return float(loss)

        def build_scorer(self):
            return RegionScorer(*map(tf.constant, (self.user_regions, self.item_regions, self.affinities.numpy())))

    register_model(RegionAffinity, ensemble_candidate=True)
    yield
    unregister_model(MODEL_NAME)
    MODEL_SETTINGS.pop(MODEL_NAME, None)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Sparse purchases, 70% of them in the user's own region, with the same skewed popularity in each region."""
    rng = np.random.default_rng(0)
    popularity = 1 / np.arange(3, 63)
    lines = ["user,item"]
    for user in range(600):
        user_region = user % REGION_COUNT
        for item in rng.choice(len(popularity), 5, p=popularity / popularity.sum()):
            item_region = user_region if rng.random() < 0.7 else rng.integers(REGION_COUNT)
            lines.append(f"{user_region}-{user},{item_region}-{item}")
    directory = tmp_path_factory.mktemp("regions")
    split = {"validation_share": 0.2, "test_share": 0.2}
    files = {"a.csv": "\n".join(lines)}
    return write_config(directory, files, interactions="a.csv", split=split, dataset=str(directory / "dataset"))


def compute_own_region_fraction(version, config):
    """Return the fraction of known users' top 5 items, as served by `recommend`, that are in the user's region."""
    export = Export(version, Dataset(str(config.with_name("dataset"))))
    users = sorted({user for user, _ in read_pairs(export.dataset, DataSplit.TRAIN)})[::20]
    return np.mean([parse_regions(export.recommend(user, 5)) == parse_regions([user]) for user in users])


@pytest.mark.usefixtures("external_model")
def test_external_model_trains_and_exports(config, tmp_path):
    version, metrics = run_training(config, tmp_path, f"model.name={MODEL_NAME}", "train.epochs=3")
    losses = [epoch["solver"] for epoch in metrics["history"]["losses"]]
    assert losses[0] == pytest.approx(np.log(REGION_COUNT))
    assert losses[-1] < losses[0]
    assert metrics["test"]["recall@20"] > metrics["popularity"]["test"]["recall@20"]
    assert compute_own_region_fraction(version, config) == 1


@pytest.mark.usefixtures("external_model")
@pytest.mark.slow
def test_external_model_joins_an_ensemble(config, tmp_path):
    version, metrics = run_training(config, tmp_path, "model.name=auto", "train.epochs=1", "model.num_candidates=24")
    assert MODEL_NAME in metrics["protocol"]["models"]
    assert "An ensemble of" in (tmp_path / "report.html").read_text()
    built_in_scores = [
        row["validation ndcg@20"] for row in metrics["findings"]["members"] if row["model"] != MODEL_NAME
    ]
    assert metrics["test"]["ndcg@20"] > max(built_in_scores)
    assert compute_own_region_fraction(version, config) > 0.9
