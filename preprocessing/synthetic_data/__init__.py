"""A seeded synthetic shop for the demo and the tests, with a known effect for each signal that Hearsay reads."""

from preprocessing.synthetic_data.shop import Shop, generate_shop
from preprocessing.synthetic_data.word_lists import CATEGORIES

__all__ = ["CATEGORIES", "Shop", "generate_shop"]
