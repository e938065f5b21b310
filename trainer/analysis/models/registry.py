"""Maps a model name to the analysis of its trained parameters, so that models need not import their analyses."""

from collections.abc import Callable
from typing import Any

from configs.models import ModelSettings
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.scorer import Scorer
from trainer.analysis.models.friend_influence import analyze_friend_influence
from trainer.analysis.models.hard_negatives import analyze_hard_negatives
from trainer.analysis.models.opinion_leaders import analyze_opinion_leaders
from trainer.analysis.models.topics import analyze_topics

MODEL_ANALYSES: dict[str, Callable[[Any, TrainingData, Scorer], object | None]] = {
    "sgl": analyze_hard_negatives,
    "kgcl": analyze_hard_negatives,
    "spf": analyze_friend_influence,
    "sf": analyze_friend_influence,
    "gorec": analyze_opinion_leaders,
    "lda_factors": analyze_topics,
    "hft": analyze_topics,
}
"""Each takes the settings, training data and scorer. Its result type is registered with `build_sections`."""


def analyze_model(settings: ModelSettings, data: TrainingData, scorer: Scorer) -> object | None:
    """Run the analysis registered for `settings.name`. Return None if there is none, or if it has no result."""
    analysis = MODEL_ANALYSES.get(settings.name)
    return analysis(settings, data, scorer) if analysis else None
