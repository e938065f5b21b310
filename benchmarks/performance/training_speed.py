"""Training and ranking time compared with RecBole. Both use 64 dimensions, 3 layers, BPR, batch size 2,048."""

import dataclasses
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.jobs import read_metrics
from benchmarks.harness.results import summarize_speedup
from benchmarks.harness.timing import measure_training
from configs.job import TrainConfig
from configs.loading import load_config
from preprocessing.columns import DataSplit
from preprocessing.dataset.reader import Dataset
from preprocessing.features.cache import FeatureCache
from preprocessing.pipeline.build import ensure_dataset
from serving.retrieval.ranker import Ranker
from trainer.checkpointing.history import EpochState
from trainer.evaluation.ranking import evaluate_ranker, find_target_users
from trainer.models import get_model_class
from trainer.models.base.model import Model
from trainer.runtime.strategy import choose_strategy
from trainer.training.epoch_runner import EpochRunner

RECBOLE_SETTINGS = {"embedding_size": 64, "n_layers": 3, "train_batch_size": 2048}


@dataclasses.dataclass(frozen=True)
class TimedFit:
    """A trained model and the time of each of its epochs."""

    dataset: Dataset
    model: Model
    epoch_seconds: list[float]
    """Includes sampling and, in the first epoch, tracing."""


def compare_kgcl_epoch(context: BenchmarkContext) -> Iterator[Result]:
    """Compare KGCL and SGL with RecBole's SGL, which is KGCL without the knowledge graph."""
    public, config_path = context.prepare_dataset("ml-100k")
    peer = context.run_peer("recbole", public, model="SGL", epochs=5, settings=RECBOLE_SETTINGS)
    recbole_seconds = statistics.median(peer["epoch_seconds"])
    for model_name in ("kgcl", "sgl"):
        fit = train_with_paper_settings(context, config_path, model_name, DataSplit.TRAIN, epochs=5)
        seconds = statistics.median(fit.epoch_seconds)
        yield summarize_speedup(f"{model_name} epoch against RecBole's SGL", seconds, recbole_seconds)


def compare_amazon_book(context: BenchmarkContext) -> Iterator[Result]:
    """Compare a LightGCN epoch, full-catalog ranking and a complete job with RecBole on Amazon-Book."""
    public, config_path = context.prepare_dataset("amazon-book-kgcl")
    peer = context.run_peer("recbole", public, model="LightGCN", epochs=1, settings=RECBOLE_SETTINGS, rank=True)
    recbole_epoch_seconds = peer["epoch_seconds"][0]
    # RecBole trains on the entire training file, which includes Hearsay's validation split.
    fit = train_with_paper_settings(context, config_path, "lightgcn", DataSplit.VALIDATION, epochs=1)
    yield summarize_speedup("lightgcn epoch", fit.epoch_seconds[0], recbole_epoch_seconds)

    start_time = time.perf_counter()
    targets = fit.dataset.read_targets(DataSplit.TEST)
    data = fit.model.data
    ranker = Ranker.from_scorer(fit.model.build_scorer(), data.positives, data.excluded)
    users, _ = find_target_users(data.positives, targets)
    evaluate_ranker(ranker, targets, users, [20], exact_ranks=False)
    ranking_seconds = time.perf_counter() - start_time
    speedup = summarize_speedup("ranking, RecBole at its fastest batch size", ranking_seconds, peer["ranking_seconds"])
    yield speedup | {"users": len(users)}
    yield summarize_speedup(
        "ranking, RecBole at its default batch size (from a sample of users)",
        ranking_seconds,
        peer["estimated_ranking_seconds"][str(peer["default_eval_batch_size"])],
    )

    for model_name in ("lightgcn", "item_filter"):
        job_directory = context.work_directory / model_name
        cost = measure_training(config_path, job_directory, f"model.name={model_name}")
        metrics = read_metrics(job_directory)
        workload = f"complete {model_name} command against two epochs"
        yield {
            **summarize_speedup(workload, cost["seconds"], 2 * recbole_epoch_seconds),
            **{key: round(metrics["test"][key], 4) for key in ("recall@20", "ndcg@20")},
            "peak_gb": cost["peak_gb"],
            "timing": metrics["timing"],
        }


def train_with_paper_settings(
    context: BenchmarkContext, config_path: Path, model_name: str, last_split: DataSplit, epochs: int, *overrides: str
) -> TimedFit:
    """Train a model's `paper` preset on the splits up to `last_split`, without validation or checkpoints."""
    config = load_config(str(config_path), [f"model.name={model_name}", "model.preset=paper", *overrides])
    dataset = ensure_dataset(config.data, str(context.work_directory / "paper-settings"))
    data = dataset.load_training_data(last_split, new_items=get_model_class(model_name).embeds_new_items)
    strategy = choose_strategy("one_device")
    runner = EpochRunner(config.model, data, TrainConfig(graph="full"), strategy, FeatureCache.from_dataset(dataset))
    states = [EpochState(epoch) for epoch in range(epochs)]
    for state in states:
        runner.run_epoch(state)
    return TimedFit(dataset, runner.model, [state.seconds for state in states])
