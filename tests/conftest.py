"""Process-wide settings, and the small datasets that most tests share."""

import gc
import os
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

import trainer  # noqa: F401  (sets the environment before TensorFlow loads)

# isort: split
import tensorflow as tf

from preprocessing.dataset.reader import Dataset
from preprocessing.synthetic_data import generate_shop
from serving.saved_model import servable
from tests.support.content_fixtures import write_catalog
from tests.support.helpers import build_dataset

# On data this small, XLA's cost is its compilation time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Two logical devices let the mirrored strategy be tested on any machine.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


def pytest_collection_finish() -> None:
    gc.freeze()  # As the commands do after their imports.


@pytest.fixture(scope="session", autouse=True)
def load_exports_without_grappler() -> Iterator[None]:
    """Grappler takes most of the time of loading a small export. The model contract and the commands still run it."""
    config = servable.build_session_config()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with mock.patch.object(servable, "build_session_config", return_value=config):
        yield


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return generate_shop(1, 90, 70, purchases_per_user=10).write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_config: Path) -> Dataset:
    """A shop small enough for dense NumPy references. Ratings double as weights, so that sample weights differ."""
    return build_dataset(tiny_config, "data.split.kind=random", "data.interactions.weight=rating")


@pytest.fixture(scope="session")
def rich_config(tmp_path_factory: pytest.TempPathFactory) -> tuple[Path, list[str]]:
    """A small shop with every kind of content, and some items that nobody has bought."""
    shop = generate_shop(1, 40, 90, purchases_per_user=8)
    directory = tmp_path_factory.mktemp("rich")
    return shop.write(directory), write_catalog(shop.truth, directory, image_count=6)


@pytest.fixture(scope="session")
def rich(rich_config: tuple[Path, list[str]]) -> Dataset:
    return build_dataset(rich_config[0], *rich_config[1], "data.interactions.weight=rating")
