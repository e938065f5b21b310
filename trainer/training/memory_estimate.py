"""Estimates the peak memory of a fit, and selects the graph mode that fits on the device."""

import logging
import math

from configs.errors import UserError
from configs.job import TrainConfig
from configs.models import ModelSettings
from preprocessing.dataset.training_data import TrainingData
from trainer.layers.precision import ComputePolicy
from trainer.models import get_model_class
from trainer.models.base.memory import Workload
from trainer.runtime.device_memory import get_gpu_memory_bytes, get_host_memory_bytes, has_gpu

logger = logging.getLogger(__name__)

GB = 1e9
PROCESS_BYTES = 1.05 * GB
HOST_BYTES_PER_INTERACTION = 95
MAX_SUBGRAPH_COUNT = 10_000


def resolve_graph_mode(settings: ModelSettings, data: TrainingData, train: TrainConfig) -> TrainConfig:
    """Return `train` with `graph` set to "full" or "sampled".

    Raises:
        UserError: If the model does not fit in memory in the requested mode or, for "auto", in either mode.
    """
    limit_bytes = _get_memory_limit(train)
    if not settings.supports_subgraphs:
        _check_minimum_memory(settings, data, train, limit_bytes)
        return train.model_copy(update={"graph": "full"})

    full_bytes = estimate_peak_bytes(settings, data, train, is_sampled=False)
    sampled_bytes = estimate_peak_bytes(settings, data, train, is_sampled=True)
    is_sampled = full_bytes > limit_bytes if train.graph == "auto" else train.graph == "sampled"
    required_bytes = sampled_bytes if is_sampled else full_bytes
    graph = f"subgraphs of {choose_subgraph_size(data, train):,} interactions" if is_sampled else "the full graph"
    if required_bytes > limit_bytes:
        if sampled_bytes <= limit_bytes:
            hint = f"Set `train.graph: sampled`, which needs {_format_bytes(sampled_bytes)}"
        else:
            hint = "Lower `model.embedding_dim`, `train.batch_size` or `train.subgraph_size`"
        raise UserError(
            f"'{settings.name}' needs about {_format_bytes(required_bytes)} to train on {graph}, and the device has "
            f"{_format_bytes(limit_bytes)}. {hint}, or raise `train.memory_gb` if more memory is available."
        )
    message = f"{settings.name} trains on {graph}, in about {required_bytes / GB:.1f} of {_format_bytes(limit_bytes)}"
    if is_sampled:
        message += f" (the full graph: {_format_bytes(full_bytes)})"
    logger.info(message)
    return train.model_copy(update={"graph": "sampled" if is_sampled else "full"})


def estimate_peak_bytes(settings: ModelSettings, data: TrainingData, train: TrainConfig, is_sampled: bool) -> float:
    """Estimate the peak memory on one device of a model that supports subgraphs. On a CPU, include the process."""
    interaction_count = _count_interactions(data)
    edge_count = min(interaction_count, choose_subgraph_size(data, train)) if is_sampled else interaction_count
    host_bytes = 0 if has_gpu() else PROCESS_BYTES + HOST_BYTES_PER_INTERACTION * interaction_count
    return host_bytes + _estimate_model_bytes(settings, data, train, edge_count)


def choose_subgraph_size(data: TrainingData, train: TrainConfig) -> int:
    """Return the interactions per subgraph. At the default size, edges take little memory relative to embeddings."""
    min_size = math.ceil(_count_interactions(data) / MAX_SUBGRAPH_COUNT)
    if train.subgraph_size and train.subgraph_size < min_size:
        raise UserError(
            f"`train.subgraph_size` is {train.subgraph_size:,}, which gives over {MAX_SUBGRAPH_COUNT:,} subgraphs. "
            f"Raise it to at least {min_size:,}."
        )
    return train.subgraph_size or max(min_size, 2 * (data.num_users + data.num_items))


def choose_compute_policy(train: TrainConfig) -> ComputePolicy:
    """Return the policy for `train.jit`, which by default is on with a GPU, and `train.mixed_precision`."""
    is_compiled = has_gpu() if train.jit is None else train.jit
    return ComputePolicy(is_compiled, train.mixed_precision)


def _check_minimum_memory(settings: ModelSettings, data: TrainingData, train: TrainConfig, limit_bytes: float) -> None:
    min_bytes = _estimate_model_bytes(settings, data, train, _count_interactions(data))
    if min_bytes > limit_bytes:
        raise UserError(
            f"'{settings.name}' needs at least {_format_bytes(min_bytes)} for its embeddings, and the device has "
            f"{_format_bytes(limit_bytes)}. Lower `model.embedding_dim`, or raise `train.memory_gb` if more memory is "
            "available."
        )


def _estimate_model_bytes(settings: ModelSettings, data: TrainingData, train: TrainConfig, edge_count: int) -> float:
    workload = Workload(_count_interactions(data), edge_count, train.batch_size, choose_compute_policy(train))
    return get_model_class(settings.name).estimate_memory(settings, data, workload)


def _get_memory_limit(train: TrainConfig) -> float:
    if train.memory_gb:
        return train.memory_gb * GB
    return get_gpu_memory_bytes() if has_gpu() else get_host_memory_bytes()


def _count_interactions(data: TrainingData) -> int:
    """Count all splits, so that every fit of a job uses one mode, and a job whose refit is too large fails early."""
    return sum(data.manifest.tables["interactions"].stored.values())


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / GB:.1f} GB"
