"""The time of each job stage and each signature, for every model, on synthetic shops of two sizes."""

import statistics
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.jobs import read_metrics
from benchmarks.harness.timing import measure_command, measure_training
from configs.loading import load_config
from configs.models import MODEL_SETTINGS
from preprocessing.dataset.reader import Dataset
from preprocessing.pipeline.build import ensure_dataset
from preprocessing.synthetic_data import generate_shop
from serving.saved_model.servable import Servable

SHOP_SIZES = {"small": (2_000, 1_000), "large": (20_000, 10_000)}
"""The numbers of users and items."""
PURCHASES_PER_USER = 15
EPOCHS = 2
REQUEST_COUNT = 30
BATCH_USER_COUNT = 512


def measure_model_costs(context: BenchmarkContext) -> Iterator[Result]:
    """Measure one short fit with default settings, without search or refit. `--models all` selects every model."""
    model_names = list(MODEL_SETTINGS) if context.model_names == ["all"] else context.model_names
    for size in context.dataset_names:
        directory = context.work_directory / size
        config_path = generate_shop(7, *SHOP_SIZES[size], purchases_per_user=PURCHASES_PER_USER).write(directory)
        dataset = ensure_dataset(load_config(str(config_path)).data, str(directory))
        for model_name in model_names:
            job_directory = context.work_directory / f"{size}-{model_name}"
            overrides = [
                f"data={{dataset: {dataset.directory}}}",
                f"model={{name: {model_name}, search: {{}}}}",
                f"train.epochs={EPOCHS}",
                "train.refit=false",
            ]
            cost = measure_training(config_path, job_directory, *overrides)
            metrics = read_metrics(job_directory)
            stage_seconds = {key.removesuffix("_seconds"): round(value, 2) for key, value in metrics["timing"].items()}
            latencies = _measure_signatures(metrics["export"], dataset)
            yield {"set": size, "model": model_name} | cost | stage_seconds | latencies


def measure_startup(context: BenchmarkContext) -> Iterator[Result]:
    """Measure how long each command takes to print its help, and how long a config error takes to appear."""
    for module in ("preprocessing.task", "trainer.task", "trainer.compare", "serving.server", "serving.batch"):
        yield {"command": f"{module} --help"} | measure_command(module, "--help")
    arguments = ["--config", "lastfm-2k", "--job-dir", context.work_directory, "model.nmae=ials"]
    cost = measure_command("trainer.task", *arguments, expected_exit_code=2)
    yield {"command": "trainer.task, with a misspelled key"} | cost


def _measure_signatures(version_directory: str, dataset: Dataset) -> Result:
    """Measure the load time, each signature's median latency for one row, and the per-user cost of a large batch."""
    start_time = time.perf_counter()
    servable = Servable(version_directory)
    result: Result = {"load": round(time.perf_counter() - start_time, 2)}
    rng = np.random.default_rng(0)
    user_ids = np.array(dataset.read_ids("user"), object)
    item_ids = np.array(dataset.read_ids("item"), object)
    input_samplers = {
        "user_id": lambda: rng.choice(user_ids, 1),
        "item_id": lambda: rng.choice(item_ids, 1),
        "item_ids": lambda: rng.choice(item_ids, (1, 50)),
        "recent_items": lambda: rng.choice(item_ids, (1, 3)),
        "k": lambda: np.array([20]),
    }

    def sample_input(name: str) -> np.ndarray:
        return input_samplers[name]() if name in input_samplers else np.array([[""]], object)

    def time_request(signature: str, request: dict[str, np.ndarray]) -> float:
        request_time = time.perf_counter()
        servable.predict(signature, request)
        return time.perf_counter() - request_time

    for signature in ("serving_default", "recommend", "rank", "similar_items", "explain"):
        requests = [
            {name: sample_input(name) for name in servable.get_input_specs(signature)} for _ in range(REQUEST_COUNT)
        ]
        latencies = [time_request(signature, request) for request in requests]
        result[f"{signature}_ms"] = round(1e3 * statistics.median(latencies), 2)
    batch_seconds = time_request("serving_default", {"user_id": rng.choice(user_ids, BATCH_USER_COUNT)})
    result["bulk_ms_a_user"] = round(1e3 * batch_seconds / BATCH_USER_COUNT, 3)
    servable.close()
    return result
