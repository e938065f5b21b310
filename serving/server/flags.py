"""The server's flags. Those that `tensorflow_model_server` also has use its names and defaults."""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from configs.errors import UserError


@dataclass(frozen=True)
class Flags:
    """The parsed and validated flags. See `parse_flags` for their descriptions."""

    model_name: str
    model_base_path: str
    model_config_file: str
    model_config_file_poll_wait_seconds: float
    allow_version_labels_for_unavailable_models: bool
    allow_reload_config_requests: bool
    monitoring_config_file: str
    enable_model_warmup: bool
    enable_batching: bool
    batching_parameters_file: str
    port: int
    rest_api_port: int
    rest_api_timeout_in_ms: int
    grpc_default_timeout_in_ms: int
    host: str
    file_system_poll_wait_seconds: float
    max_batch_rows: int
    max_list_width: int
    max_request_bytes: int

    def __post_init__(self) -> None:
        if not self.model_base_path and not self.model_config_file:
            raise UserError("No model to serve. Set --model_base_path or --model_config_file.")
        if self.model_config_file_poll_wait_seconds and not self.model_config_file:
            raise UserError("--model_config_file_poll_wait_seconds requires --model_config_file.")
        if not is_valid_route_name(self.model_name):
            raise UserError(f"--model_name must be a name without '/' or ':'; got '{self.model_name}'.")
        if not self.host:
            raise UserError("--host is empty. Use 127.0.0.1 for loopback only, or 0.0.0.0 for all interfaces.")
        if self.port == self.rest_api_port == 0:
            raise UserError("--port and --rest_api_port are both 0, which disables both APIs. Set at least one port.")
        if self.port == self.rest_api_port:
            raise UserError(f"--port and --rest_api_port are both {self.port}. Use different ports.")

    def format_address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


def is_valid_route_name(name: str) -> bool:
    """Return whether a model name or version label is valid in a REST path."""
    return bool(name) and "/" not in name and ":" not in name


def parse_flags(argv: Sequence[str] | None = None) -> Flags:
    """Parse the command line. Raises `UserError` for an unsupported flag or an invalid combination."""
    parser = argparse.ArgumentParser(
        prog="python -m serving.server",
        description="Serves SavedModels through TensorFlow Serving's REST and gRPC APIs.",
        allow_abbrev=False,
    )
    port = _create_range_parser(int, 0, 65535)
    size = _create_range_parser(int, 1, 2**31 - 1)
    seconds = _create_range_parser(float, 0, math.inf)

    def add_option(name: str, parse_value: Callable[[str], object], default: object, description: str) -> None:
        parser.add_argument(name, type=parse_value, default=default, help=f"{description} (default: %(default)s)")

    def add_path(name: str, description: str) -> None:
        parser.add_argument(name, default="", metavar="PATH", help=description)

    def add_switch(name: str, default: bool, description: str) -> None:
        help_text = f"{description} (default: {str(default).lower()})"
        parser.add_argument(
            name, type=_parse_boolean, nargs="?", const=True, default=default, metavar="true|false", help=help_text
        )

    add_path("--model_base_path", "directory with one numbered subdirectory per version")
    add_option("--model_name", str, "default", "name that requests use for the model")
    add_path("--model_config_file", "a models.config file; overrides --model_base_path and --model_name")
    add_option("--model_config_file_poll_wait_seconds", seconds, 0, "poll interval of that file; 0 disables polling")
    add_switch("--allow_version_labels_for_unavailable_models", False, "allow new labels for unloaded versions")
    add_switch("--allow_reload_config_requests", False, "allow any gRPC client to replace the model config")
    add_option("--file_system_poll_wait_seconds", seconds, 1, "poll interval for new versions; 0 disables polling")
    add_switch("--enable_model_warmup", True, "replay a version's warm-up requests before serving it")
    add_option("--port", port, 8500, "gRPC port; 0 disables gRPC")
    add_option("--rest_api_port", port, 0, "REST port; 0 disables REST")
    add_option("--host", str, "127.0.0.1", "address that both ports listen on; 0.0.0.0 means all interfaces")
    add_option("--rest_api_timeout_in_ms", size, 30_000, "timeout of a REST prediction")
    add_option(
        "--grpc_default_timeout_in_ms", size, 30_000, "timeout of a gRPC prediction whose caller sets no deadline"
    )
    add_path("--monitoring_config_file", "a config file that enables Prometheus metrics")
    add_option("--max_batch_rows", size, 1024, "maximum number of rows in a request")
    add_option("--max_list_width", size, 10_000, "maximum number of values in one row of a list input")
    add_option("--max_request_bytes", size, 16 * 2**20, "maximum request size, after decompression")
    add_switch("--enable_batching", False, "accepted for compatibility, and ignored")
    add_path("--batching_parameters_file", "accepted for compatibility, and ignored")
    arguments, unknown_flags = parser.parse_known_args(argv)
    if unknown_flags:
        raise UserError(
            f"Unsupported flags: {' '.join(unknown_flags)}. This server implements a subset of "
            "TensorFlow Serving's flags; see --help."
        )
    return Flags(**vars(arguments))


def _parse_boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "false", "0"):
        raise argparse.ArgumentTypeError(f"must be true or false; got {text}")
    return text.lower() in ("true", "1")


def _create_range_parser(parse_value: Callable[[str], float], minimum: float, maximum: float) -> Callable[[str], float]:
    def parse_number(text: str) -> float:
        value = parse_value(text)
        if not minimum <= value <= maximum:
            raise argparse.ArgumentTypeError(f"must be from {minimum} to {maximum}; got {text}")
        return value

    return parse_number
