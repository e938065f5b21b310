"""Aggregates runs into output lines."""

from collections.abc import Mapping, Sequence

import numpy as np

from benchmarks.harness.context import Result


def round_values(values: Mapping[str, float], digits: int) -> Result:
    return {key: round(float(value), digits) for key, value in values.items()}


def average_metrics(runs: Sequence[Result], *keys: str) -> Result:
    """Return the mean over `runs` of each of `keys` that they have."""
    return round_values({key: np.mean([run[key] for run in runs]) for key in keys if key in runs[0]}, 4)


def get_fit_seconds(metrics: Result) -> float:
    """Return the total epoch time of the selected fit in a `metrics.json`."""
    return sum(metrics["history"]["seconds"])


def summarize_accuracy(
    dataset_name: str, model_name: str, test_metrics: Sequence[Result], fit_seconds: Sequence[float]
) -> Result:
    """Average the test metrics and the fit time over seeds."""
    return {
        "set": dataset_name,
        "model": model_name,
        **average_metrics(test_metrics, "recall@20", "ndcg@20", "ncrr"),
        "ndcg_by_seed": [round(metrics["ndcg@20"], 4) for metrics in test_metrics],
        "fit_seconds": round(np.mean(fit_seconds), 2),
    }


def summarize_speedup(workload: str, seconds: float, recbole_seconds: float) -> Result:
    """Compare the time of one workload with RecBole's."""
    times = {"ours": seconds, "recbole": recbole_seconds, "ratio": recbole_seconds / seconds}
    return {"work": workload} | round_values(times, 2)
