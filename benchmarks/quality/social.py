"""Social models: GoRec's ablations, rating errors and SPF's speed compared with Cornac, and the full Epinions data."""

import statistics
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from benchmarks.datasets.files import write_tsv
from benchmarks.datasets.interactions import convert_dataset
from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.jobs import open_dataset, read_metrics, train_model
from benchmarks.harness.results import average_metrics, get_fit_seconds, round_values, summarize_accuracy
from benchmarks.harness.timing import measure_training
from preprocessing.columns import DataSplit
from preprocessing.dataset.reader import Dataset

# Tuned on the validation split of FilmTrust.
CORNAC_RATING_SETTINGS = {
    "MF": {"k": 20, "lambda_reg": 0.02, "learning_rate": 0.005, "max_iter": 50},
    "PMF": {"k": 10, "lambda_reg": 0.001, "max_iter": 100},
    "SoRec": {"k": 10, "lambda_c": 1, "lambda_reg": 0.001, "max_iter": 100},
}
RATING_MODELS = ("pmf", "sorec", "rste", "socialmf", "trustmf", "trustsvd")
FACTOR_COUNTS = (20, 100)


def run_gorec_ablations(context: BenchmarkContext) -> Iterator[Result]:
    """Evaluate GoRec with its defaults, without opinion leaders, and with shuffled follows."""
    for dataset_name in context.dataset_names:
        _, config_path = context.prepare_dataset(dataset_name)
        job_directory = context.work_directory / dataset_name
        shuffled_path = context.work_directory / f"{dataset_name}-shuffled.tsv"
        variants = {
            "gorec": [],
            "without leaders": ["model.use_leaders=false"],
            "shuffled follows": [f"data.follows={{path: {shuffled_path}}}"],
        }
        for variant, overrides in variants.items():
            runs = [train_model(config_path, job_directory, "gorec", seed, *overrides) for seed in context.seeds]
            test_metrics = [run["test"] for run in runs]
            yield summarize_accuracy(dataset_name, variant, test_metrics, list(map(get_fit_seconds, runs)))
            if not shuffled_path.exists():  # It is derived from the dataset that the first variant builds.
                write_tsv(_shuffle_follows(open_dataset(job_directory)), shuffled_path)


def compare_rating_errors(context: BenchmarkContext) -> Iterator[Result]:
    """Compare the rating errors of the trust models on FilmTrust with Cornac's."""
    public, config_path = context.prepare_dataset("filmtrust-rating")
    job_directory = context.work_directory / "filmtrust-rating"
    for model_name in RATING_MODELS:
        runs = [train_model(config_path, job_directory, model_name, seed) for seed in context.seeds]
        yield {"model": model_name} | _summarize_rating_errors(runs) | runs[0]["protocol"]["chosen"]
    for model_name, settings in CORNAC_RATING_SETTINGS.items():
        request = {"model": model_name, "follows": public.data["follows"]["path"]}
        runs = [
            context.run_peer("cornac", public, **request, settings=settings | {"seed": seed}) for seed in context.seeds
        ]
        yield {"model": f"Cornac {model_name}"} | average_metrics(runs, "mse", "fit_seconds")


def compare_spf_iteration(context: BenchmarkContext) -> Iterator[Result]:
    """Compare one SPF iteration with one of Cornac's HPF. SPF also updates link influences and computes the ELBO."""
    for dataset_name in context.dataset_names:
        public, config_path = context.prepare_dataset(dataset_name)
        for factor_count in FACTOR_COUNTS:
            overrides = ["model.search={}", f"model.embedding_dim={factor_count}"]
            metrics = train_model(config_path, context.work_directory / dataset_name, "spf", 0, *overrides)
            seconds = statistics.median(metrics["history"]["seconds"])
            peer = context.run_peer("cornac", public, model="HPF", settings={"k": factor_count})
            yield {
                "set": dataset_name,
                "factors": factor_count,
                "ours": round(seconds, 4),
                "cornac": round(peer["iteration_seconds"], 3),
                "ratio": round(peer["iteration_seconds"] / seconds, 1),
            }


def measure_full_epinions(context: BenchmarkContext) -> Iterator[Result]:
    """Measure `trainer.task` on the `epinions` preset, including the refit."""
    ratings_path, _ = convert_dataset("epinions", context.data_directory, context.work_directory)
    # The published protocol counts every rating as a positive.
    data_overrides = [f"data.root={ratings_path.parent}", "data.min_rating=null"]
    for model_name in context.model_names:
        job_directory = context.work_directory / model_name
        cost = measure_training("epinions", job_directory, *data_overrides, f"model.name={model_name}")
        metrics = read_metrics(job_directory)
        accuracy = {"ndcg@20": metrics["test"]["ndcg@20"], "popularity": metrics["popularity"]["test"]["ndcg@20"]}
        yield {"model": model_name} | cost | round_values(accuracy, 4) | metrics["timing"]


def _shuffle_follows(dataset: Dataset) -> pa.Table:
    """Permute the followers. In-degrees and out-degrees are preserved, except where links become duplicates."""
    links = dataset.load_training_data(DataSplit.TRAIN).read_edges("follows")
    user_ids = pa.array(dataset.read_ids("user"))
    followers = np.random.default_rng(0).permutation(links["follower"])
    return pa.table({"follower": user_ids.take(followers), "followee": user_ids.take(links["followee"])})


def _summarize_rating_errors(runs: Sequence[Result]) -> Result:
    """Pool known and cold-start users, because Cornac's errors are over all test rows."""
    groups = [group for run in runs for group in (run["test"], run["new_users"]["test"]) if group["ratings"]]
    rating_counts = [group["ratings"] for group in groups]
    mse = np.average([group["mse"] for group in groups], weights=rating_counts)
    summary = {
        "mse": mse,
        "rmse": mse**0.5,
        "mae": np.average([group["mae"] for group in groups], weights=rating_counts),
        "mse_of_known_users": np.mean([run["test"]["mse"] for run in runs]),
        "fit_seconds": np.mean([get_fit_seconds(run) for run in runs]),
    }
    return round_values(summary, 4)
