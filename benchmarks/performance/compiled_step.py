"""One training step of `lightgcn` and `kgcl`: in TensorFlow, under XLA, as StableHLO in JAX, and in PyTorch.

Every implementation starts from the same weights and repeats one batch, so later losses also check the gradients and
Adam. The inputs of JAX and PyTorch stay in `PEERS/steps/`, so that they can be copied to a machine without TensorFlow.
"""

import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import tensorflow as tf

from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.peers.environments import run_peer
from configs.job import TrainConfig
from configs.loading import load_config
from configs.models import ModelSettings
from preprocessing.columns import DataSplit
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import FeatureCache
from preprocessing.pipeline.build import ensure_dataset
from trainer.models import get_model_class
from trainer.training.model_builder import build_model
from trainer.training.train_step import TrainSteps

STEP_COUNT = 12
WARM_UP_STEPS = 2
XLA_CONFIG = TrainConfig(graph="full", jit=True)
TENSORFLOW_CONFIGS = {
    "tensorflow": TrainConfig(graph="full", jit=False),
    "tensorflow, xla": XLA_CONFIG,
    "tensorflow, xla, 16 bits": TrainConfig(graph="full", jit=True, mixed_precision=True),
}


def compare_step_implementations(context: BenchmarkContext) -> Iterator[Result]:
    """Time each implementation, and compare its losses with those of TensorFlow without XLA."""
    for dataset_name in context.dataset_names:
        public, config_path = context.prepare_dataset(dataset_name)
        for model_name in ("lightgcn", "kgcl") if "triples" in public.data else ("lightgcn",):
            config = load_config(str(config_path), [f"model.name={model_name}"])
            dataset = ensure_dataset(config.data, str(context.work_directory / f"{dataset_name}-job"))
            data = dataset.load_training_data(DataSplit.TRAIN, new_items=get_model_class(model_name).embeds_new_items)
            cache = FeatureCache.from_dataset(dataset)
            runs = {
                name: RankingStep(config.model, data, train, cache).time_steps()
                for name, train in TENSORFLOW_CONFIGS.items()
            }
            expected_losses = runs["tensorflow"]["losses"]
            step_directory = context.peers_directory / "steps" / f"{dataset_name}-{model_name}"
            RankingStep(config.model, data, XLA_CONFIG, cache).write_files(step_directory, expected_losses)
            for peer_name in ("jax", "torch"):
                runs[peer_name] = run_peer(peer_name, {"folder": step_directory}, context.peers_directory)
            for name, run in runs.items():
                yield {"set": dataset_name, "model": model_name, "form": name} | _summarize_run(run, expected_losses)


class RankingStep:
    """The ranking step of a newly initialized model, and the first batch of its first epoch."""

    def __init__(self, settings: ModelSettings, data: TrainingData, train: TrainConfig, cache: FeatureCache) -> None:
        self._model: Any = build_model(settings, data, train, cache)
        self._train_steps = TrainSteps(self._model, tf.distribute.get_strategy())
        self._function: Any = self._train_steps.functions[-1]
        phase = self._train_steps.phases[-1]
        _, constants, batches = phase.sample_batches(np.random.default_rng(train.seed), phase.batch_size, 1)
        examples, step_inputs = next(batches)
        self._batch = tf.nest.map_structure(tf.convert_to_tensor, (examples, constants | step_inputs))

    def time_steps(self) -> Result:
        """Repeat the batch, and return the loss, wall time and CPU time of each step."""
        losses = []
        timestamps = [(time.perf_counter(), time.process_time())]
        for _ in range(STEP_COUNT):
            loss = self._function(*self._batch)
            losses.append(float(loss))
            timestamps.append((time.perf_counter(), time.process_time()))
        seconds, cpu_seconds = np.diff(timestamps, axis=0).T.tolist()
        device = tf.DeviceSpec.from_string(loss.device).device_type.lower()
        return {"device": device, "losses": losses, "seconds": seconds, "cpu_seconds": cpu_seconds}

    def write_files(self, output_directory: Path, expected_losses: list[float]) -> None:
        """Write the inputs of `jax_peer.py` and `torch_peer.py`."""
        output_directory.mkdir(parents=True, exist_ok=True)
        program = self._function.experimental_get_compiler_ir(*self._batch)(stage="stablehlo")
        (output_directory / "step.mlir").write_text(program)
        # The program takes the batch and then the captured tensors. It returns the loss and the updated variables.
        concrete_function = self._function.get_concrete_function(*self._batch)
        updated = [*self._model.trainable_variables, *self._train_steps.optimizer_variables.values()]
        variables = {id(variable.handle): variable for variable in (*concrete_function.variables, *updated)}
        captures = [variables.get(id(tensor), tensor) for tensor in concrete_function.captured_inputs]
        arguments = [*tf.nest.flatten(self._batch), *captures]
        np.savez(output_directory / "arguments.npz", *(argument.numpy() for argument in arguments))
        np.savez(output_directory / "named.npz", **self._collect_named_arrays())
        updated_ids = set(map(id, updated))
        metadata = {
            "losses": expected_losses,
            "changed_arguments": [index for index, argument in enumerate(arguments) if id(argument) in updated_ids],
            "settings": self._model.settings.model_dump() | {"temperature": self._model.temperature},
        }
        (output_directory / "step.json").write_text(json.dumps(metadata))

    def _collect_named_arrays(self) -> dict[str, Any]:
        """Return the step's inputs under the names that `torch_peer.py` reads."""
        model = self._model
        examples, shared_inputs = self._batch
        positives = model.data.positives
        adjacency = scipy.sparse.block_array([[None, positives], [positives.T, None]], format="csr").sorted_indices()
        arrays = {name: column[0] for name, column in examples.items()} | shared_inputs
        arrays |= {
            "offsets": adjacency.indptr,
            "columns": adjacency.indices,
            "weights": model.graph.weights,
            "log_prior": model.log_prior,
        }
        if model.settings.name == "lightgcn":
            return arrays | {"nodes": model.nodes.embeddings}
        return arrays | {
            "users": model.users.embeddings,
            "items": model.items.embeddings,
            "entities": model.entities.embeddings,
            "relations": model.translation.relations,
            "kernel": model.attention.kernel,
            "bias": model.attention.bias,
            "triple_items": model.attended_triples.items,
            "triple_relations": model.attended_triples.relations,
            "triple_entities": model.attended_triples.entities,
        }


def _summarize_run(run: Result, expected_losses: list[float]) -> Result:
    return {
        "device": run["device"],
        "first_step_seconds": round(run["seconds"][0], 2),
        "step_ms": round(1000 * statistics.median(run["seconds"][WARM_UP_STEPS:]), 1),
        "step_cpu_ms": round(1000 * statistics.median(run["cpu_seconds"][WARM_UP_STEPS:]), 1),
        "largest_relative_loss_error": float(np.abs(np.divide(run["losses"], expected_losses) - 1).max()),
    }
