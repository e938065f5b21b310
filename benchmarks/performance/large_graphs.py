"""Training on sampled subgraphs: its scaling, its recall and the accuracy of its memory estimate."""

import math
from collections.abc import Iterator
from pathlib import Path

from benchmarks.datasets.synthetic import write_tables
from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.jobs import open_dataset, read_metrics
from benchmarks.harness.timing import measure_preprocessing, measure_training
from configs.loading import load_config
from preprocessing.columns import DataSplit
from trainer.models import get_model_class
from trainer.training.memory_estimate import choose_subgraph_size, estimate_peak_bytes

ROW_COUNTS = (3_000_000, 30_000_000)
STEPS_PER_EPOCH = 64


def measure_training_scale(context: BenchmarkContext) -> Iterator[Result]:
    """Measure a one-epoch `lightgcn` job at two dataset sizes, excluding preprocessing."""
    row_costs = []
    for row_count in ROW_COUNTS:
        directory = context.work_directory / str(row_count)
        config_path = write_tables(directory, row_count)
        measure_preprocessing(config_path, directory / "job")
        result = _measure_one_epoch(config_path, directory / "job")
        row_costs.append(result["microseconds_per_row"])
        yield {"rows": row_count} | result
    yield {"growth": round(row_costs[-1] / row_costs[0], 2)}


def compare_sampled_recall(context: BenchmarkContext) -> Iterator[Result]:
    """Train each model on the full graph and on subgraphs, with default settings and early stopping."""
    for dataset_name in context.dataset_names:
        _, config_path = context.prepare_dataset(dataset_name)
        job_directory = context.work_directory / dataset_name
        for model_name in context.model_names:
            overrides = [f"model.name={model_name}", "train.refit=false"]
            results = {
                mode: _measure_job(config_path, job_directory, *overrides, f"train.graph={mode}")
                for mode in ("full", "sampled")
            }
            recall_ratio = results["sampled"]["recall@20"] / results["full"]["recall@20"]
            yield {"set": dataset_name, "model": model_name, "share_of_recall": round(recall_ratio, 3)} | results


def _measure_one_epoch(config_path: Path, job_directory: Path) -> Result:
    row_count = open_dataset(job_directory).manifest.tables["interactions"].stored["train"]
    batch_size = math.ceil(row_count / STEPS_PER_EPOCH)
    overrides = ["train.graph=sampled", "train.epochs=1", f"train.batch_size={batch_size}"]
    result = _measure_job(config_path, job_directory, *overrides)
    return result | {"microseconds_per_row": round(1e6 * result["epoch_seconds"] / row_count, 2)}


def _measure_job(config_path: Path, job_directory: Path, *overrides: str) -> Result:
    cost = measure_training(config_path, job_directory, *overrides)
    metrics = read_metrics(job_directory)
    config = load_config(str(config_path), overrides)
    dataset = open_dataset(job_directory)
    data = dataset.load_training_data(DataSplit.TRAIN, new_items=get_model_class(config.model.name).embeds_new_items)
    is_sampled = config.train.graph == "sampled"
    subgraph_count = 1
    if is_sampled:
        subgraph_count = math.ceil(dataset.read_targets(DataSplit.TRAIN).nnz / choose_subgraph_size(data, config.train))
    return cost | {
        "estimated_gb": round(estimate_peak_bytes(config.model, data, config.train, is_sampled) / 1e9, 2),
        "subgraphs": subgraph_count,
        "best_epoch": metrics["protocol"]["best_epoch"],
        "epoch_seconds": round(metrics["timing"]["epoch_seconds"], 2),
        "recall@20": round(metrics["test"]["recall@20"], 4),
    }
