"""Server startup, polling for model changes, and graceful shutdown."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple
from urllib.parse import quote

import uvloop

from configs.errors import UserError
from serving.saved_model.servable import RequestError
from serving.server.executor import RequestExecutor, create_thread_pools
from serving.server.flags import Flags
from serving.server.limits import RequestLimits
from serving.server.metrics import Metrics
from serving.server.models.config_files import read_metrics_path, read_model_config
from serving.server.models.model_manager import ModelManager
from serving.server.rest.rest_api import RestApi
from serving.server.rpc.grpc_api import GrpcApi
from serving.server.shutdown import GRACE_SECONDS, ShutdownHandler

logger = logging.getLogger(__name__)


class _Listener(NamedTuple):
    description: str
    stop: Callable[[], Awaitable[None]]


def run_server(flags: Flags, shutdown: ShutdownHandler, on_ready: Callable[[str], object]) -> None:
    """Load the models, then serve requests until SIGTERM or SIGINT.

    Args:
        flags: The server's flags.
        shutdown: A started signal handler.
        on_ready: Called once the ports are open, with a line that describes the models and addresses.
    """
    if flags.enable_batching or flags.batching_parameters_file:
        logger.warning("The batching flags have no effect: this server does not batch requests.")
    gc.freeze()  # A full collection would otherwise stall requests while it walks all of TensorFlow's modules.
    uvloop.run(_serve_until_signal(flags, shutdown, on_ready))


async def _serve_until_signal(flags: Flags, shutdown: ShutdownHandler, on_ready: Callable[[str], object]) -> None:
    loop = asyncio.get_running_loop()
    stop_event = asyncio.Event()
    models = ModelManager(flags.enable_model_warmup, flags.allow_version_labels_for_unavailable_models)
    metrics = Metrics(read_metrics_path(flags), models)
    limits = RequestLimits(flags.max_batch_rows, flags.max_list_width, flags.max_request_bytes)
    api_dependencies = models, limits, RequestExecutor(create_thread_pools(), metrics), metrics
    listeners: list[_Listener] = []
    try:
        await _apply_model_config(models, flags)
        shutdown.set_stop_callback(lambda: loop.call_soon_threadsafe(stop_event.set))
        if flags.port:
            grpc_api = GrpcApi(*api_dependencies, flags.allow_reload_config_requests, flags.grpc_default_timeout_in_ms)
            listeners.append(await _listen_grpc(grpc_api, flags))
        if flags.rest_api_port:
            listeners.append(await _listen_rest(RestApi(*api_dependencies, flags.rest_api_timeout_in_ms), flags))
        addresses = ", ".join(listener.description for listener in listeners)
        on_ready(f"Serving {_describe_models(models)}: {addresses}")
        poll_tasks = [
            asyncio.create_task(_run_poll_loop(flags.file_system_poll_wait_seconds, models.refresh_versions)),
            asyncio.create_task(
                _run_poll_loop(flags.model_config_file_poll_wait_seconds, lambda: _apply_model_config(models, flags))
            ),
        ]
        await stop_event.wait()
        for task in poll_tasks:
            task.cancel()
    finally:
        await asyncio.gather(*(listener.stop() for listener in listeners))
        models.close()


async def _apply_model_config(models: ModelManager, flags: Flags) -> None:
    try:
        await models.apply_config(await asyncio.to_thread(read_model_config, flags))
    except RequestError as error:
        raise UserError(f"{flags.model_config_file or '--model_base_path'}: {error}") from error


def _describe_models(models: ModelManager) -> str:
    descriptions = []
    for name, model in models.served.items():
        noun = "versions" if len(model.available) > 1 else "version"
        descriptions.append(f"{name} {noun} {', '.join(map(str, sorted(model.available)))}")
    return "; ".join(descriptions) or "no model"


async def _listen_grpc(api: GrpcApi, flags: Flags) -> _Listener:
    address = flags.format_address(flags.port)
    server = api.create_server()
    try:
        server.add_insecure_port(address)
    except RuntimeError as error:
        raise _create_listen_error(address, "--port") from error
    await server.start()
    return _Listener(f"gRPC at {address}", lambda: server.stop(GRACE_SECONDS))


async def _listen_rest(api: RestApi, flags: Flags) -> _Listener:
    address = flags.format_address(flags.rest_api_port)
    server = api.create_server()
    try:
        await server.start(flags.host, flags.rest_api_port)
    except OSError as error:
        raise _create_listen_error(address, "--rest_api_port") from error
    first_name = quote(next(iter(api.models.served), "NAME"))
    return _Listener(f"REST at http://{address}/v1/models/{first_name}", lambda: server.stop(GRACE_SECONDS))


def _create_listen_error(address: str, port_flag: str) -> UserError:
    return UserError(
        f"Cannot listen on {address}: the port is in use or reserved, or the address is not local. "
        f"Choose another {port_flag} or --host."
    )


async def _run_poll_loop(interval_seconds: float, callback: Callable[[], Awaitable[None]]) -> None:
    """Call `callback` every `interval_seconds`, or never if that is 0. A repeated error is logged once."""
    last_error = ""
    while interval_seconds:
        await asyncio.sleep(interval_seconds)
        try:
            await callback()
            last_error = ""
        except Exception as error:  # The loaded versions are still served, and the next poll may succeed.
            if str(error) != last_error:
                logger.warning(
                    "Polling failed; the served models are unchanged. %s",
                    error,
                    exc_info=not isinstance(error, UserError),
                )
            last_error = str(error)
