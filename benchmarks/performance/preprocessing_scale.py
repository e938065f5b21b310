"""Preprocessing of synthetic tables: scaling with the row count, hot keys, and the Dask runner."""

import filecmp
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.datasets.synthetic import write_tables
from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.timing import measure_preprocessing

TINY_ROW_COUNT = 30_000
SMALL_ROW_COUNT = 3_000_000
LARGE_ROW_COUNT = 30_000_000
HOT_KEY_ROW_COUNT = 20_000_000


def measure_scaling(context: BenchmarkContext) -> Iterator[Result]:
    """Compare the cost per row at two sizes, after subtracting the startup cost, which a tiny run measures."""
    runs = []
    for row_count in (TINY_ROW_COUNT, SMALL_ROW_COUNT, LARGE_ROW_COUNT):
        directory = context.work_directory / str(row_count)
        config_path = _generate_tables(directory, row_count)
        runs.append(measure_preprocessing(config_path, directory / "job") | {"rows": row_count})
        yield runs[-1]
    startup, *scaled_runs = runs
    for clock in ("seconds", "cpu_seconds"):
        costs = [1e6 * (run[clock] - startup[clock]) / (run["rows"] - TINY_ROW_COUNT) for run in scaled_runs]
        yield {f"{clock}_per_million_rows": [round(cost, 2) for cost in costs], "growth": round(costs[1] / costs[0], 2)}


def measure_hot_keys(context: BenchmarkContext) -> Iterator[Result]:
    """Preprocess tables in which one user, or one item, has nearly every row."""
    directory = context.work_directory / "hot-user"
    config_path = _generate_tables(directory, HOT_KEY_ROW_COUNT, hot_user_fraction=0.99, hot_item_fraction=0.5)
    yield {"case": "one user has 99% of the rows"} | measure_preprocessing(config_path, directory / "job")

    tags_directory = context.work_directory / "hot-item"
    _generate_tables(tags_directory, HOT_KEY_ROW_COUNT, hot_item_fraction=1.0)
    override = f"data.tags={{path: {tags_directory / 'interactions.csv'}, tag: user, user: false}}"
    directory = context.work_directory / "tiny"
    config_path = _generate_tables(directory, TINY_ROW_COUNT)
    yield {"case": "one item has every tag"} | measure_preprocessing(config_path, directory / "job", override)


def compare_dask_with_local(context: BenchmarkContext) -> Iterator[Result]:
    """Run both runners on the same tables, and count the output files that are identical."""
    config_path = _generate_tables(context.work_directory, SMALL_ROW_COUNT)
    local_directory = context.work_directory / "local"
    dask_directory = context.work_directory / "dask"
    seconds = {
        "local": measure_preprocessing(config_path, local_directory)["seconds"],
        "dask": measure_preprocessing(config_path, dask_directory, "--runner=DaskRunner")["seconds"],
    }
    file_names = {
        str(path.relative_to(directory))
        for directory in (local_directory, dask_directory)
        for path in directory.rglob("*")
        if path.is_file()
    }
    equal_names, _, _ = filecmp.cmpfiles(local_directory, dask_directory, sorted(file_names), shallow=False)
    yield seconds | {"files": len(file_names), "equal_files": len(equal_names)}


def _generate_tables(output_directory: Path, num_rows: int, **hot_fractions: float) -> Path:
    # A child process keeps the generator's memory out of this one.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(write_tables, output_directory, num_rows, 0, **hot_fractions).result()
