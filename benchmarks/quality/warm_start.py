"""A warm start compared with training from scratch, when 5% of the training rows are new."""

from collections.abc import Iterator

import numpy as np

from benchmarks.datasets.files import read_interactions, write_tsv
from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.jobs import train_model

NEW_ROW_FRACTION = 0.05


def compare_warm_start(context: BenchmarkContext) -> Iterator[Result]:
    """Train without the new rows, and then with them from scratch and warm. Times include the search and the refit."""
    for dataset_name in context.dataset_names:
        public, config_path = context.prepare_dataset(dataset_name)
        rows = read_interactions(public.train)
        previous_path = context.work_directory / "previous.tsv"
        write_tsv(rows.filter(np.random.default_rng(0).random(len(rows)) >= NEW_ROW_FRACTION), previous_path)
        for model_name in context.model_names:
            directory = context.work_directory / f"{dataset_name}-{model_name}"
            variants = {
                "yesterday": [f"data.interactions.path={previous_path}"],
                "fresh": [],
                "warm": [f"train.warm_start={directory / 'yesterday'}"],
            }
            runs = [
                train_model(config_path, directory / variant, model_name, 0, "train.refit=true", *overrides)
                for variant, overrides in variants.items()
            ]
            seconds = [run["timing"]["training_seconds"] + run["timing"]["refit_seconds"] for run in runs]
            yield {
                "set": dataset_name,
                "model": model_name,
                "of": list(variants),
                **{split: [round(run[split]["ndcg@20"], 4) for run in runs] for split in ("validation", "test")},
                "epochs": [len(run["history"]["seconds"]) for run in runs],
                "seconds": np.round(seconds, 1).tolist(),
                "share_of_time": round(seconds[2] / seconds[1], 2),
            }
