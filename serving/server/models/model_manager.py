"""The served models: config reloads, and resolution of the version that a request selects."""

import asyncio
import logging
from contextlib import AbstractContextManager
from typing import NamedTuple

import tensorflow as tf
from grpc import StatusCode
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig, ModelServerConfig

from serving.saved_model.servable import RequestError
from serving.server.models.config_files import validate_model_config
from serving.server.models.version_manager import LoadedVersion, ServedModel

logger = logging.getLogger(__name__)


class VersionSelector(NamedTuple):
    """The model that a `ModelSpec` or a REST path selects, with at most one of `version` and `label`."""

    name: str
    version: int | None = None
    label: str | None = None


class ModelManager:
    """Loads and unloads models to match a config. Not thread-safe: use it only from the event loop.

    Args:
        warm_up: Whether to replay each version's warm-up requests.
        allow_unavailable_labels: Whether a new label may point at a version that is not loaded.
    """

    def __init__(self, warm_up: bool = True, allow_unavailable_labels: bool = False) -> None:
        self.served: dict[str, ServedModel] = {}
        self._removed: dict[str, ServedModel] = {}  # Their versions stay listed in status responses.
        self._warm_up = warm_up
        self._allow_unavailable_labels = allow_unavailable_labels
        self._update_lock = asyncio.Lock()

    async def apply_config(self, config: ModelServerConfig) -> None:
        """Replace the served models. An invalid config raises `RequestError` and changes nothing."""
        configs = validate_model_config(config)
        async with self._update_lock:
            if configs == {name: model.config for name, model in self.served.items()}:
                return
            for model_config in configs.values():
                self._check_labels(model_config)
            models = await self._load_new_models(configs)
            for name, model in self.served.items():
                if models.get(name) is not model:
                    model.unload_versions()
                    self._removed[name] = model
            for name, model in models.items():
                model.config = configs[name]
            self.served = models
        await self.refresh_versions()

    async def refresh_versions(self) -> None:
        """Load and unload versions to match each model's base path and version policy."""
        async with self._update_lock:
            for model in self.served.values():
                try:
                    await model.refresh_versions()
                except (
                    tf.errors.OpError
                ) as error:  # Files may be deleted during listing, or a store may be unavailable.
                    logger.warning("Cannot read %s: %s", model.config.base_path, error.message)

    def close(self) -> None:
        for model in self.served.values():
            model.unload_versions()

    def use_version(self, selector: VersionSelector) -> AbstractContextManager[LoadedVersion]:
        """Resolve `selector` to a version, and keep it loaded during the `with` block."""
        name, number, label = _validate_selector(selector)
        model = self.served.get(name)
        if label is not None:
            if not model or label not in model.config.version_labels:
                raise RequestError(f"Unrecognized servable version label: {label}")
            number = model.config.version_labels[label]
        if model and (number is None or number in model.available):
            return model.use_version(max(model.available) if number is None else number)
        requested = f"Latest({name})" if number is None else f"Specific({name}, {number})"
        raise RequestError(f"Servable not found for request: {requested}", StatusCode.NOT_FOUND)

    def get_status(self, selector: VersionSelector) -> GetModelStatusResponse:
        """Return the state of the selected version, or of every version since startup. A label is ignored."""
        name, number, _ = _validate_selector(selector)
        model = self.served.get(name) or self._removed.get(name)
        if not model:
            raise RequestError(f"Could not find any versions of model {name}", StatusCode.NOT_FOUND)
        if number is not None and number not in model.statuses:
            raise RequestError(f"Could not find version {number} of model {name}", StatusCode.NOT_FOUND)
        numbers = sorted(model.statuses, reverse=True) if number is None else [number]
        return GetModelStatusResponse(model_version_status=[model.statuses[number] for number in numbers])

    def _find_served_model(self, config: ModelConfig) -> ServedModel | None:
        """Return the served model with the name and base path of `config`, if there is one."""
        model = self.served.get(config.name)
        return model if model and model.config.base_path == config.base_path else None

    def _check_labels(self, config: ModelConfig) -> None:
        model = self._find_served_model(config)
        for label, number in config.version_labels.items():
            is_reassigned = model is not None and model.config.version_labels.get(label, number) != number
            if (model and number in model.available) or (self._allow_unavailable_labels and not is_reassigned):
                continue
            hint = (
                "move the label."
                if is_reassigned
                else "add the label; or set --allow_version_labels_for_unavailable_models."
            )
            raise RequestError(
                f"Label '{label}' of model '{config.name}' points at version {number}, which is not available. "
                f"Load the version first, and then {hint}",
                StatusCode.FAILED_PRECONDITION,
            )

    async def _load_new_models(self, configs: dict[str, ModelConfig]) -> dict[str, ServedModel]:
        """Return a model with an available version for each config, loading those that are not yet served."""
        models: dict[str, ServedModel] = {}
        try:
            for name, config in configs.items():
                models[name] = self._find_served_model(config) or await self._load_model(config)
        except RequestError:
            for name, model in models.items():
                if model is not self.served.get(name):
                    model.unload_versions()
            raise
        return models

    async def _load_model(self, config: ModelConfig) -> ServedModel:
        model = ServedModel(config, self._warm_up)
        try:
            await model.refresh_versions()
            if model.available:
                return model
            cause = await asyncio.to_thread(model.describe_load_failure)
        except tf.errors.OpError as error:
            model.unload_versions()
            cause = f"cannot be read: {error.message}"
        raise RequestError(f"The base path of model '{config.name}', {config.base_path}, {cause}", StatusCode.NOT_FOUND)


def _validate_selector(selector: VersionSelector) -> VersionSelector:
    if not selector.name:
        raise RequestError("Missing ModelSpec, or ModelSpec has no name")
    return selector
