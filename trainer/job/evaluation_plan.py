"""The task of a job, and the splits that each of its models is trained and evaluated on."""

import dataclasses
from typing import Self

from configs.errors import UserError
from configs.job import JobConfig
from configs.tasks import Task
from preprocessing.columns import DataSplit, count_rows, select_rated_rows
from preprocessing.dataset.reader import Dataset
from preprocessing.dataset.training_data import TrainingData
from trainer.evaluation.evaluator import Evaluator


@dataclasses.dataclass(frozen=True)
class EvaluationPlan:
    """The evaluators of a job. The `training_data` of each is the data on which the evaluated model is trained.

    Attributes:
        validation: Evaluates a model trained on the training split.
        test: Evaluates the selected model. Validation items are never recommended.
        retrains_with_validation: Whether the selected model is trained again, on the training and validation splits,
            before it is tested. This is so if the user gave a test file and validation rows were sampled from the rest.
        includes_new_items: Whether the training data includes catalog items without any interaction.
    """

    validation: Evaluator
    test: Evaluator
    retrains_with_validation: bool
    includes_new_items: bool

    @classmethod
    def from_dataset(cls, dataset: Dataset, task: Task, *, includes_new_items: bool) -> Self:
        training_data = dataset.load_training_data(DataSplit.TRAIN, task, includes_new_items)
        seen_data = dataset.load_training_data(DataSplit.VALIDATION, task, includes_new_items)
        validation = Evaluator(dataset, DataSplit.VALIDATION, training_data, training_data)
        retrains = dataset.manifest.split.validation_from_train and len(validation.scored_users) > 0
        test = Evaluator(dataset, DataSplit.TEST, seen_data if retrains else training_data, seen_data)
        return cls(validation, test, retrains, includes_new_items)

    @property
    def has_validation_users(self) -> bool:
        return len(self.validation.scored_users) > 0

    def build_selection_test(self) -> Evaluator:
        """Return a test split evaluator for a model that was trained on the training split only."""
        if not self.retrains_with_validation:
            return self.test
        return Evaluator(self.test.dataset, DataSplit.TEST, self.validation.training_data, self.test.seen_data)

    def load_all_splits(self) -> TrainingData:
        """Load the training data of the final refit."""
        task = self.test.training_data.task
        return self.test.dataset.load_training_data(DataSplit.UNMEASURED, task, self.includes_new_items)


def resolve_task(config: JobConfig, dataset: Dataset) -> Task:
    """Return `config.task`, or else the model's preferred task among those that the training split allows.

    Raises:
        UserError: If the rating task is required and no training row has a rating.
    """
    rows = dataset.read_interactions(DataSplit.TRAIN)
    has_ratings = count_rows(select_rated_rows(rows)) > 0
    allowed_tasks = (config.task,) if config.task else config.model.tasks
    if not has_ratings and all(task.predicts_ratings for task in allowed_tasks):
        raise UserError(
            f"The task of '{config.model.name}' is 'rating', but no training row has one. "
            "Set `data.interactions.rating: <column>`."
        )
    if config.task:
        return config.task
    if Task.CLICK in allowed_tasks and "label" in rows and not rows["label"].all():
        return Task.CLICK
    return Task.RATING if allowed_tasks[0].predicts_ratings and has_ratings else Task.RANKING
