"""Test accuracy with default settings and no refit, compared with implicit's ALS and Cornac's EASE."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.datasets.files import read_user_items
from benchmarks.datasets.public import PublicDataset
from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.jobs import train_model
from benchmarks.harness.list_metrics import evaluate_recommendations
from benchmarks.harness.results import get_fit_seconds, summarize_accuracy
from configs.models import get_settings_class
from trainer.models import get_model_class
from trainer.models.base.model import GradientModel, SolverModel

# The peers' settings were tuned on each dataset's validation split.
ALS_SETTINGS = {"factors": 64, "regularization": 40, "alpha": 8, "iterations": 15}
ALS_OVERRIDES = {"ciao-5core": {"regularization": 100, "alpha": 20}}
EASE_REGULARIZATION = {
    "ml-100k": 300,
    "lastfm-2k-kg": 30,
    "filmtrust": 100,
    "lastfm-2k": 100,
    "ciao-5core": 300,
    "epinions-10core": 300,
}


def compare_accuracy(context: BenchmarkContext) -> Iterator[Result]:
    """Evaluate each model on each dataset. `ials` and `ease` are followed by their peers, if those were tuned."""
    for dataset_name in context.dataset_names:
        public, config_path = context.prepare_dataset(dataset_name)
        has_tuned_peers = dataset_name in EASE_REGULARIZATION
        for model_name in context.model_names:
            seeds = context.seeds if _depends_on_seed(model_name) else [0]
            runs = _train_with_seeds(config_path, context.work_directory / dataset_name, model_name, seeds)
            test_metrics = [run["test"] for run in runs]
            analyses = runs[0]["findings"]
            yield summarize_accuracy(dataset_name, model_name, test_metrics, list(map(get_fit_seconds, runs))) | {
                "training_seconds": round(np.mean([run["timing"]["training_seconds"] for run in runs]), 2),
                "chosen": runs[0]["protocol"]["chosen"],
                **{key: analyses[key] for key in ("members", "audit") if key in analyses},
            }
            if model_name == "ials" and has_tuned_peers:
                settings = [ALS_SETTINGS | ALS_OVERRIDES.get(dataset_name, {}) | {"seed": seed} for seed in seeds]
                yield summarize_accuracy(
                    dataset_name, "implicit ALS", *_evaluate_peer(context, public, "als", settings)
                )
            if model_name == "ease" and has_tuned_peers:
                settings = [{"lamb": EASE_REGULARIZATION[dataset_name]}]
                yield summarize_accuracy(
                    dataset_name, "Cornac EASE", *_evaluate_peer(context, public, "ease", settings)
                )


def _depends_on_seed(model_name: str) -> bool:
    if get_settings_class(model_name).selector:
        return True
    return issubclass(get_model_class(model_name), GradientModel | SolverModel)


def _train_with_seeds(config_path: Path, job_directory: Path, model_name: str, seeds: Sequence[int]) -> list[Result]:
    overrides = ["task=ranking"]
    first_run = train_model(config_path, job_directory, model_name, 0, *overrides)
    # The search of a rating model is slow, so its other seeds reuse the settings that the first selected.
    if get_settings_class(model_name).tasks[0].predicts_ratings:
        overrides += [f"model.{key}={value}" for key, value in first_run["protocol"]["chosen"].items()]
    return [first_run, *(train_model(config_path, job_directory, model_name, seed, *overrides) for seed in seeds[1:])]


def _evaluate_peer(
    context: BenchmarkContext, public: PublicDataset, model_name: str, settings_by_run: Sequence[Result]
) -> tuple[list[Result], list[float]]:
    """Return the test metrics and the fit time of each run."""
    output_path = context.work_directory / "recommendations.tsv"
    test_metrics = []
    fit_seconds = []
    for settings in settings_by_run:
        result = context.run_peer("classic", public, model=model_name, settings=settings, output=output_path)
        fit_seconds.append(result["fit_seconds"])
        test_metrics.append(evaluate_recommendations(read_user_items(output_path), read_user_items(public.test)))
    return test_metrics, fit_seconds
