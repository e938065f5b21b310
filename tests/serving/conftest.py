"""An export that the signature and batch prediction tests both use."""

import pytest

from preprocessing.synthetic_data import generate_shop
from tests.serving.helpers import IALS_OVERRIDES, export_model


@pytest.fixture(scope="session")
def topic_shop():
    """A shop in which topics alone determine the purchases."""
    return generate_shop(5, 500, 400, purchases_per_user=14, friends=0, leaders=0, graph=0)


@pytest.fixture(scope="session")
def topic_shop_config(topic_shop, tmp_path_factory):
    return topic_shop.write(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="session")
def ials_export(topic_shop_config, tmp_path_factory):
    return export_model(topic_shop_config, tmp_path_factory.mktemp("ials"), *IALS_OVERRIDES)
