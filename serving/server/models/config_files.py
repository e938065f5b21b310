"""The two text-format files that the server reads: `models.config` and the monitoring config."""

import os
from typing import Any

import tensorflow as tf
from google.protobuf import message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from tensorflow_serving.config.model_server_config_pb2 import TENSORFLOW, ModelConfig, ModelServerConfig

from configs.errors import UserError
from configs.paths import is_remote_path
from serving.saved_model.servable import RequestError
from serving.server.flags import Flags, is_valid_route_name

PLATFORM = "tensorflow"
DEFAULT_METRICS_PATH = "/monitoring/prometheus/metrics"

# The `tensorflow-serving-api` package leaves this message out.
_MONITORING_SCHEMA = """
name: "monitoring_config.proto"
syntax: "proto3"
message_type {
  name: "PrometheusConfig"
  field { name: "enable" number: 1 type: TYPE_BOOL }
  field { name: "path" number: 2 type: TYPE_STRING }
}
message_type {
  name: "MonitoringConfig"
  field { name: "prometheus_config" number: 1 type: TYPE_MESSAGE type_name: "PrometheusConfig" }
}
"""


def read_model_config(flags: Flags) -> ModelServerConfig:
    """Return the config in `--model_config_file` if it is set, and otherwise one for `--model_base_path`."""
    if flags.model_config_file:
        return _read_text_proto("--model_config_file", flags.model_config_file, ModelServerConfig())
    path = flags.model_base_path if _is_absolute(flags.model_base_path) else os.path.abspath(flags.model_base_path)
    model = ModelConfig(name=flags.model_name, base_path=path, model_platform=PLATFORM)
    return ModelServerConfig(model_config_list={"config": [model]})


def validate_model_config(config: ModelServerConfig) -> dict[str, ModelConfig]:
    """Return the config's models by name. Raises `RequestError`, because a config can also arrive over gRPC."""
    if not config.HasField("model_config_list"):  # A file read during a rewrite may be empty: unload nothing.
        raise RequestError("The config has no model_config_list. Add one, with a config entry for each model.")
    models: dict[str, ModelConfig] = {}
    for model in config.model_config_list.config:
        if model.name in models:
            raise RequestError(f"Model '{model.name}' is listed twice. Model names must be unique.")
        _check_model(model)
        models[model.name] = model
    return models


def read_metrics_path(flags: Flags) -> str | None:
    """Return the URL path of the Prometheus metrics, or None if they are disabled."""
    if not flags.monitoring_config_file:
        return None
    schema = text_format.Parse(_MONITORING_SCHEMA, FileDescriptorProto())
    message = message_factory.GetMessages([schema], DescriptorPool())["MonitoringConfig"]()
    prometheus = _read_text_proto("--monitoring_config_file", flags.monitoring_config_file, message).prometheus_config
    if not prometheus.enable:
        return None
    if not flags.rest_api_port:
        raise UserError("--monitoring_config_file enables metrics, which are served over REST. Set --rest_api_port.")
    if prometheus.path and not prometheus.path.startswith("/"):
        raise UserError(f"The path '{prometheus.path}' in {flags.monitoring_config_file} is relative. Start it with /.")
    return prometheus.path or DEFAULT_METRICS_PATH


def _check_model(model: ModelConfig) -> None:
    for name in (model.name, *model.version_labels):
        if not is_valid_route_name(name):
            raise RequestError(f"'{name}' is not a valid model name or label. Use a name without '/' or ':'.")
    if not _is_absolute(model.base_path):
        raise RequestError(f"Model '{model.name}' has base_path '{model.base_path}'. Use an absolute path or a URI.")
    if model.model_platform != PLATFORM and (model.model_platform or model.model_type != TENSORFLOW):
        raise RequestError(f"Model '{model.name}' needs model_platform: \"{PLATFORM}\"; got '{model.model_platform}'.")
    if model.model_version_policy.HasField("specific") and not model.model_version_policy.specific.versions:
        raise RequestError(f"The specific policy of model '{model.name}' is empty. List its versions.")
    if model.HasField("logging_config"):
        raise RequestError(f"This server does not log requests. Remove the logging_config of model '{model.name}'.")


def _is_absolute(path: str) -> bool:
    return is_remote_path(path) or os.path.isabs(path)


def _read_text_proto(flag: str, path: str, message: Any) -> Any:
    try:
        with tf.io.gfile.GFile(path) as file:
            return text_format.Parse(file.read(), message)
    except tf.errors.OpError as error:
        raise UserError(f"Cannot read {flag} '{path}': {error.message}. Check the path.") from error
    except (text_format.ParseError, UnicodeDecodeError) as error:
        message_type = message.DESCRIPTOR.name
        raise UserError(
            f"Cannot parse {flag} '{path}': {error}. Write a {message_type} in protobuf text format."
        ) from error
