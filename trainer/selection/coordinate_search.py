"""Coordinate search over the hyperparameter values in `model.search`."""

import math
import time
from collections.abc import Callable

from configs.models import ModelSettings
from trainer.training.trainer import FitResult


def search_coordinates(
    settings: ModelSettings, fit_stage: Callable[[str, ModelSettings], FitResult], deadline: float = math.inf
) -> tuple[FitResult, bool]:
    """Move one hyperparameter at a time through its listed values while the validation score improves.

    Args:
        settings: The initial values, and in `settings.search` the values to try.
        fit_stage: Trains with the given settings under the given stage name.
        deadline: The `time.monotonic` time by which the last fit should end.

    Returns:
        The best fit, and whether `deadline` interrupted a fit or the search.
    """

    def fit_values(values: dict[str, float]) -> FitResult:
        stage = "-".join(["fit", *(f"{key}={value:g}" for key, value in values.items())])
        return fit_stage(stage, settings.replace(**values))

    best_values = {key: getattr(settings, key) or 0 for key in settings.search}
    start_time = time.monotonic()
    best = fit_values(best_values)
    is_timed_out = best.history.is_timed_out
    latest_start_time = deadline - (time.monotonic() - start_time)

    for key, values in settings.search.items():
        initial_value = best_values[key]
        larger_values = sorted(value for value in values if value > initial_value)
        smaller_values = sorted((value for value in values if value < initial_value), reverse=True)
        for direction in (larger_values, smaller_values):
            for value in direction:
                if time.monotonic() > latest_start_time:
                    return best, True
                candidate = fit_values(best_values | {key: value})
                is_timed_out |= candidate.history.is_timed_out
                if candidate.history.best_score <= best.history.best_score:
                    break
                best = candidate
                best_values[key] = value
            candidate = best  # Releases a worse model before the next one is built.
            if best_values[key] != initial_value:
                break
    return best, is_timed_out
