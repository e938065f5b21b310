"""HFT and its baselines: rating errors, iteration time compared with Cornac, and scaling to a million reviews."""

import statistics
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from benchmarks.datasets.files import write_tsv
from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.jobs import open_dataset, read_metrics, train_model
from benchmarks.harness.results import round_values
from benchmarks.harness.timing import measure_training
from preprocessing.columns import DataSplit, select_rated_rows
from preprocessing.synthetic_data import generate_shop
from trainer.evaluation.export_evaluator import ExportEvaluator

MODEL_NAMES = ("offset", "biases", "latent_factor", "lda_factors", "hft", "review_encoder")
RANDOM_SPLIT_COUNT = 5
CORNAC_HFT_SETTINGS = {"k": 5, "vocab_size": 5000, "grad_iter": 20, "l2_reg": 10, "lambda_text": 5}
SYNTHETIC_VOCABULARY_SIZE = 20_000
WORDS_PER_REVIEW = 60


def compare_review_models(context: BenchmarkContext) -> Iterator[Result]:
    """Compute each export's MSE on all test rows, over several seeds of a fixed split or else several random splits."""
    for dataset_name in context.dataset_names:
        public, config_path = context.prepare_dataset(dataset_name)
        job_directory = context.work_directory / dataset_name
        has_fixed_split = "split" in public.data
        if has_fixed_split:
            seed_pairs = [(seed, 0) for seed in context.seeds]
        else:
            seed_pairs = [(0, split_seed) for split_seed in range(RANDOM_SPLIT_COUNT)]
        errors_by_run: dict[str, list[np.ndarray]] = {model_name: [] for model_name in MODEL_NAMES}
        for seed, split_seed in seed_pairs:
            for model_name in MODEL_NAMES:
                metrics = train_model(config_path, job_directory, model_name, seed, f"data.split.seed={split_seed}")
                dataset = open_dataset(job_directory)
                rows = select_rated_rows(dataset.read_interactions(DataSplit.TEST))
                errors_by_run[model_name].append(
                    ExportEvaluator(metrics["export"], dataset).compute_squared_errors(rows)
                )
        squared_errors = {
            model_name: np.mean(errors, 0) if has_fixed_split else np.concatenate(errors)
            for model_name, errors in errors_by_run.items()
        }
        for model_name, errors in squared_errors.items():
            differences = errors - squared_errors["latent_factor"]
            estimates = {
                "mse": errors.mean(),
                "se": errors.std() / len(errors) ** 0.5,
                "less_latent_factor": differences.mean(),
                "its_se": differences.std() / len(errors) ** 0.5,
            }
            yield {"set": dataset_name, "model": model_name} | round_values(estimates, 4)


def compare_hft_iteration(context: BenchmarkContext) -> Iterator[Result]:
    """Compare the time of one HFT iteration with Cornac's, at equal dimensions and gradient steps."""
    public, config_path = context.prepare_dataset("musical-instruments")
    job_directory = context.work_directory / "hft"
    overrides = [
        f"model.embedding_dim={CORNAC_HFT_SETTINGS['k']}",
        f"model.gradient_steps={CORNAC_HFT_SETTINGS['grad_iter']}",
        "model.topic_iterations=0",
        "model.search={}",
        "train.epochs=6",
        "train.patience=6",
    ]
    metrics = train_model(config_path, job_directory, "hft", 0, *overrides)
    seconds = statistics.median(metrics["history"]["seconds"])

    data = open_dataset(job_directory).load_training_data(DataSplit.TRAIN)
    reviews = data.read_reviews("text")
    texts = pc.replace_substring_regex(pa.array(reviews["text"], pa.string()), r'[\s"]', " ")
    reviews_path = context.work_directory / "reviews.tsv"
    ratings_path = context.work_directory / "ratings.tsv"
    write_tsv(pa.table({"item": reviews["item"], "text": texts}), reviews_path)
    write_tsv(pa.table(select_rated_rows(data.interactions)), ratings_path)
    peer = context.run_peer(
        "cornac", public, model="HFT", train=ratings_path, reviews=reviews_path, settings=CORNAC_HFT_SETTINGS
    )
    yield {
        "work": "hft round",
        "ours": round(seconds, 3),
        "cornac": round(peer["iteration_seconds"], 2),
        "ratio": round(peer["iteration_seconds"] / seconds, 1),
    }


def measure_hft_scaling(context: BenchmarkContext) -> Iterator[Result]:
    """Measure the default command, including its search and refit, at two dataset sizes."""
    for review_count in (100_000, 1_000_000):
        directory = context.work_directory / str(review_count)
        write_tsv(_generate_reviews(review_count), directory / "reviews.tsv")
        config_path = directory / "job.yaml"
        config_path.write_text("data: {interactions: reviews.tsv, split: {kind: random}}\nmodel: hft\n")
        cost = measure_training(config_path, directory / "job")
        yield {"reviews": review_count, **cost, "timing": round_values(read_metrics(directory / "job")["timing"], 1)}


def _generate_reviews(count: int) -> pa.Table:
    """Extend the synthetic shop's short reviews with Zipf-distributed random words."""
    purchases = generate_shop(0, count // 20, count // 50, purchases_per_user=20).purchases
    rng = np.random.default_rng(0)
    code_points = rng.integers(ord("a"), ord("z") + 1, (SYNTHETIC_VOCABULARY_SIZE, 6), np.int32)
    vocabulary = pa.array(tf.strings.unicode_encode(code_points, "UTF-8").numpy(), pa.string())
    word_indices = (SYNTHETIC_VOCABULARY_SIZE ** rng.random(count * WORDS_PER_REVIEW, np.float32) - 1).astype(np.int32)
    offsets = np.arange(count + 1) * WORDS_PER_REVIEW
    suffixes = pc.binary_join(pa.ListArray.from_arrays(offsets, vocabulary.take(word_indices)), " ")
    texts = pc.binary_join_element_wise(purchases["review"], suffixes, " ")
    return purchases.select(["user", "item", "rating"]).append_column("text", texts)
