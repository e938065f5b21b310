"""Knowledge-graph and content models: ablations, clicks, new items, noise, epoch time and memory."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from benchmarks.datasets.files import write_tsv
from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.jobs import open_dataset, train_model
from benchmarks.harness.results import average_metrics, summarize_speedup
from benchmarks.harness.timing import measure_training
from benchmarks.performance.training_speed import train_with_paper_settings
from preprocessing.columns import DataSplit
from preprocessing.dataset.reader import Dataset

CKE_COMPONENTS = {"structure": "S", "text": "T", "image": "V"}
# For each model: RecBole's name, RecBole's settings and the equivalent Hearsay settings. They are RecBole's defaults,
# except for RippleNet's 16 dimensions, which are the paper's and are faster in RecBole.
MATCHED_SETTINGS = {
    "cke": ("CKE", {}, "embedding_dim=64 batch_size=2048 triple_batch_size=2048"),
    "ripplenet": ("RippleNet", {"embedding_size": 16}, "ripple_size=16 batch_size=4096"),
    "kgin": ("KGIN", {}, "num_layers=2 dropout=0 batch_size=2048 inverse_relations=false"),
}
EPOCHS = 3


def run_cke_ablations(context: BenchmarkContext) -> Iterator[Result]:
    """Evaluate CKE with none, each and all of its structural, textual and visual components."""
    for dataset_name in context.dataset_names:
        _, config_path = context.prepare_dataset(dataset_name)
        job_directory = context.work_directory / dataset_name
        for components in ("", "S", "T", "V", "STV"):
            overrides = [f"model.{key}={letter in components}" for key, letter in CKE_COMPONENTS.items()]
            runs = [train_model(config_path, job_directory, "cke", seed, *overrides) for seed in context.seeds]
            means = average_metrics([run["test"] for run in runs], "recall@20", "ndcg@20")
            yield {"set": dataset_name, "parts": components or "none", **means}


def evaluate_click_models(context: BenchmarkContext) -> Iterator[Result]:
    """Evaluate each model with its default settings, and without its popularity term."""
    for dataset_name in context.dataset_names:
        _, config_path = context.prepare_dataset(dataset_name)
        job_directory = context.work_directory / dataset_name
        for model_name in context.model_names:
            for overrides in ([], ["model.popularity_power=0"]):
                runs = [
                    train_model(config_path, job_directory, model_name, seed, "task=click", *overrides)
                    for seed in context.seeds
                ]
                yield {
                    "set": dataset_name,
                    "model": model_name,
                    "changed": overrides,
                    **average_metrics([run["test"] for run in runs], "auc", "accuracy", "f1"),
                    "popularity_auc": round(runs[0]["popularity"]["test"]["auc"], 4),
                }


def evaluate_new_items(context: BenchmarkContext) -> Iterator[Result]:
    """Hold out 10% of the items for test and 10% for validation."""
    for dataset_name in context.dataset_names:
        public, config_path = context.prepare_dataset(dataset_name)
        job_directory = context.work_directory / dataset_name
        overrides = ["data.split={kind: items}"]
        if public.validation:
            overrides.append(f"data.interactions.path={[str(public.train), str(public.validation), str(public.test)]}")
        for model_name in context.model_names:
            runs = [train_model(config_path, job_directory, model_name, seed, *overrides) for seed in context.seeds]
            new_items = average_metrics([run["new_items"]["test"] for run in runs], "recall@20", "random_recall@20")
            full_catalog = average_metrics([run["test"] for run in runs], "recall@20")
            full_catalog["random_recall@20"] = round(20 / open_dataset(job_directory).num_items, 4)
            yield {
                "set": dataset_name,
                "model": model_name,
                "among_new_items": new_items,
                "whole_catalogue": full_catalog,
            }


def evaluate_graph_noise(context: BenchmarkContext) -> Iterator[Result]:
    """Average the `evaluation.graph_noise` analysis over seeds."""
    for dataset_name in context.dataset_names:
        _, config_path = context.prepare_dataset(dataset_name)
        job_directory = context.work_directory / dataset_name
        for model_name in context.model_names:
            runs = [
                train_model(config_path, job_directory, model_name, seed, "evaluation.graph_noise=true")
                for seed in context.seeds
            ]
            rows_by_variant = zip(*(run["findings"]["graph_noise"] for run in runs), strict=True)
            means = {rows[0]["graph"]: average_metrics(rows, "recall@20", "ndcg@20") for rows in rows_by_variant}
            yield {"set": dataset_name, "model": model_name} | means


def compare_epoch_times(context: BenchmarkContext) -> Iterator[Result]:
    """Compare the median epoch time with RecBole's. An epoch visits every positive, with one negative."""
    for dataset_name in context.dataset_names:
        public, config_path = context.prepare_dataset(dataset_name)
        for model_name, (recbole_name, recbole_settings, settings) in MATCHED_SETTINGS.items():
            overrides = [f"model.{setting}" for setting in settings.split()]
            fit = train_with_paper_settings(context, config_path, model_name, DataSplit.TRAIN, EPOCHS, *overrides)
            graph_paths = _write_graph(fit.dataset, context.work_directory)
            peer = context.run_peer(
                "recbole", public, model=recbole_name, epochs=EPOCHS, settings=recbole_settings, **graph_paths
            )
            yield {"set": dataset_name} | summarize_speedup(
                f"{model_name} epoch", statistics.median(fit.epoch_seconds), statistics.median(peer["epoch_seconds"])
            )


def measure_peak_memory(context: BenchmarkContext) -> Iterator[Result]:
    """Measure `trainer.task` from the raw files through the refit. Memory peaks early, so a few epochs suffice."""
    for dataset_name in context.dataset_names:
        _, config_path = context.prepare_dataset(dataset_name)
        for model_name in context.model_names:
            job_directory = context.work_directory / f"{dataset_name}-{model_name}"
            cost = measure_training(config_path, job_directory, f"model.name={model_name}", f"train.epochs={EPOCHS}")
            yield {"set": dataset_name, "model": model_name} | cost


def _write_graph(dataset: Dataset, output_directory: Path) -> dict[str, Path]:
    """Write the knowledge graph as TSV files, and return their paths by the keys of a RecBole request."""
    data = dataset.load_training_data(DataSplit.TRAIN)
    vocabularies = {"head": "entity", "tail": "entity", "entity": "entity", "relation": "relation", "item": "item"}
    paths = {}
    for key, table in (("triples", "triples"), ("links", "item_entities")):
        columns = {
            field: pa.array(dataset.read_ids(vocabularies[field])).take(indices)
            for field, indices in data.read_edges(table).items()
        }
        paths[key] = output_directory / f"{key}.tsv"
        write_tsv(pa.table(columns), paths[key])
    return paths
