"""Settings under `model`: one class per model, registered when its module is imported."""

from configs.models import auto, collaborative, knowledge, network, reviews, social, trust  # noqa: F401
from configs.models.base import DEFAULT_MODEL, MODEL_SETTINGS, ModelSettings, get_settings_class

__all__ = ["DEFAULT_MODEL", "MODEL_SETTINGS", "ModelSettings", "get_settings_class"]
