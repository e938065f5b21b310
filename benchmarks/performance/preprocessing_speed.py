"""Preprocessing time on synthetic purchases, compared with a row-by-row Beam pipeline."""

import json
import os
from collections.abc import Iterator

import pyarrow.csv

from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.timing import measure_command, measure_preprocessing
from preprocessing.synthetic_data import generate_shop

USER_COUNTS = (10_000, 100_000)


def compare_with_beam_baseline(context: BenchmarkContext) -> Iterator[Result]:
    """Compare `preprocessing.task` with the faster of the baseline's single-process and multi-process modes."""
    beam_options = {
        "one_process": [],
        "all_cores": [f"--direct_num_workers={os.cpu_count()}", "--direct_running_mode=multi_processing"],
    }
    for num_users in USER_COUNTS:
        directory = context.work_directory / str(num_users)
        directory.mkdir()
        purchases = generate_shop(num_users=num_users, num_items=num_users // 5, purchases_per_user=20).purchases
        input_path = directory / "purchases.csv"
        pyarrow.csv.write_csv(purchases.select(["user", "item", "rating"]), input_path)
        config_path = directory / "config.yaml"
        config_path.write_text("data: {interactions: purchases.csv}")
        cost = measure_preprocessing(config_path, directory)
        baseline_costs = {
            mode: measure_command("benchmarks.performance.beam_baseline", input_path, directory / mode, *options)
            for mode, options in beam_options.items()
        }
        manifest = json.loads((directory / "dataset/manifest.json").read_text())
        yield {
            "rows": len(purchases),
            "ours": cost | {"stored": sum(manifest["tables"]["interactions"]["stored"].values())},
            "row_by_row": baseline_costs | {"stored": int((directory / "one_process/count").read_text())},
            "ratio": round(min(run["seconds"] for run in baseline_costs.values()) / cost["seconds"], 2),
        }
