"""Settings of `auto`, which selects other models and combines them in an ensemble."""

from typing import ClassVar

from pydantic import PositiveInt

from configs.models.base import ModelSettings
from configs.tasks import Task


class AutoSettings(ModelSettings):
    """Automatic model selection and ensembling."""

    tasks: ClassVar = (Task.RANKING, Task.RATING)
    selector: ClassVar = "trainer.selection.auto.ensemble_selector:EnsembleSelector"
    extra_train_keys: ClassVar = frozenset({"time_budget"})

    name: str = "auto"
    num_candidates: PositiveInt = 64
    """Candidates that each ensemble member passes to the re-ranker."""
    audit: bool = True
    """Run an ablation that measures the contribution of each side table, by removing it and by shuffling it."""
