"""The base class of re-rankers, which predict the probability of a click from a user's history and one candidate."""

import abc
import math
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from configs.models.knowledge import ClickSettings
from preprocessing.columns import BEFORE_LOG, Columns, concatenate_rows, count_rows, select_rows
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.query import Query
from serving.scoring.scorers.linear import LinearScorer
from serving.scoring.scorers.two_stage import ClickScorer, PairModel, TwoStageScorer
from trainer.layers.linear.least_squares import fold_in_users
from trainer.layers.sampling import choose_group_size, group_rows, sample_columns, sample_negatives
from trainer.models.base.model import GradientModel
from trainer.models.base.phase import Batch, TrainingPhase, choose_batch_size

MAX_TIME_STEP = 1 << 30
"""The time step of a row without a timestamp, which is later than every click."""


class ClickModel(GradientModel):
    """Minimizes the binary cross-entropy of clicks against logged non-clicks or, without those, sampled negatives.

    The logit is the model's output plus `item_biases`, a fixed function of popularity.

    An example is a group of G rows of one user, which share the encoding of that user's history. Each row masks one
    item of the history, `masked_item`. A click masks itself. A negative masks some click too, or the length of the
    history would leak the label. A row's `time_step` is the rank of its timestamp.

    The retriever is a linear model of each user's clicks on the re-ranker's item embeddings, so it retrieves new items.
    """

    settings: ClickSettings
    embeds_new_items = True
    max_group_size: ClassVar[int] = 32

    def __init__(self, settings: ClickSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        interactions = data.interactions
        is_click = data.is_positive
        times = interactions.get("time", np.full(count_rows(interactions), BEFORE_LOG + 1))
        time_steps = np.unique(times, return_inverse=True)[1].astype(np.int32)
        self.has_timestamps = bool(time_steps.any())
        rows = {
            "user": interactions["user"],
            "item": interactions["item"],
            "time_step": np.where(self.has_timestamps, time_steps, MAX_TIME_STEP),
        }
        self.clicks = select_rows(rows, is_click)
        # Clicks from before the log are only history, unless there are no others.
        is_logged = times[is_click] > BEFORE_LOG
        self._is_target = is_logged | (not is_logged.any())
        has_history = np.diff(data.positives.indptr)[rows["user"]] > 0
        self._non_clicks = select_rows(rows, ~is_click & has_history & data.task.predicts_clicks)

        log_popularity = data.compute_log_popularity(True)
        midpoint = (log_popularity[self.clicks["item"]].mean() + log_popularity.mean()) / 2
        self._centered_log_popularity = log_popularity - midpoint
        self.item_biases = settings.popularity_power * self._centered_log_popularity
        target_count = int(self._is_target.sum())
        negative_count = count_rows(self._non_clicks)
        if negative_count:
            self.item_biases += math.log(target_count / negative_count)
            self._sampling_correction = 0.0
        else:
            negative_count = target_count * settings.num_zeros
            # Training subtracts this from the logits, so that scores assume one negative for each click.
            self._sampling_correction = math.log(settings.num_zeros)
        self._row_count = target_count + negative_count
        self.group_size = choose_group_size(self._row_count, len(np.unique(self.clicks["user"])), self.max_group_size)

    @abc.abstractmethod
    def compute_logits_and_penalty(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """Compute the logits [B, G] of a batch of groups, and the penalty ([B] or a scalar) on each row of a group."""

    @abc.abstractmethod
    def build_pair_model(self) -> PairModel:
        """Build the servable re-ranker from a snapshot of the weights."""

    @abc.abstractmethod
    def get_item_embeddings(self, pair_model: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the item embeddings [M, d] of `pair_model`, and the mask [M] of items that it embeds by content."""

    def call(self, inputs: Batch) -> tf.Tensor:
        """Compute the re-ranker's logits [B]."""
        logits = self.build_pair_model().compute_logits(Query.from_users(inputs["user"]), inputs["item"][:, None])
        return logits[:, 0] + self._gather_item_biases(inputs["item"])

    # Training

    def get_phases(self) -> list[TrainingPhase]:
        rows_per_step = self.settings.batch_size or choose_batch_size(self._row_count)
        batch_size = max(rows_per_step // self.group_size, 1)
        return [
            TrainingPhase("click", batch_size, self.sample_examples, self.compute_batch_loss, self.sample_step_inputs)
        ]

    def sample_examples(self, rng: np.random.Generator) -> tuple[Columns, Batch]:
        """Return the groups of the click phase, and no constants."""
        targets = select_rows(self.clicks | {"masked_item": self.clicks["item"]}, self._is_target)
        rows = concatenate_rows([targets, self._sample_negative_rows(rng, targets)])
        rows["label"] = (np.arange(count_rows(rows)) < count_rows(targets)).astype(np.float32)
        sort_values = rows["time_step"] if self.has_timestamps else rng.integers(MAX_TIME_STEP, size=count_rows(rows))
        return group_rows(rows, "user", sort_values, self.group_size), {}

    def _sample_negative_rows(self, rng: np.random.Generator, targets: Columns) -> Columns:
        if count_rows(self._non_clicks):
            masked_items = sample_columns(rng, self.data.positives, self._non_clicks["user"], 1)[:, 0]
            return dict(self._non_clicks, masked_item=masked_items)
        count = self.settings.num_zeros
        pool = np.flatnonzero(self.data.is_warm)
        negatives = sample_negatives(rng, self.clicks["user"], self.clicks["item"], pool, count)[self._is_target]
        return select_rows(targets, np.arange(count_rows(targets)).repeat(count)) | {"item": negatives.ravel()}

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        """Sample the inputs that the groups of one step share."""
        return {}

    def compute_batch_loss(self, batch: Batch) -> tf.Tensor:
        """Compute the loss [B] of each group."""
        logits, penalty = self.compute_logits_and_penalty(batch)
        logits = logits + self._gather_item_biases(batch["item"]) - self._sampling_correction
        cross_entropies = tf.nn.sigmoid_cross_entropy_with_logits(batch["label"], logits)
        return tf.reduce_sum(batch["weight"] * (cross_entropies + tf.reshape(penalty, [-1, 1])), 1)

    def _gather_item_biases(self, items: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.item_biases.astype(np.float32), items)

    # Scoring

    def build_scorer(self) -> TwoStageScorer:
        pair_model = self.build_pair_model()
        return TwoStageScorer(
            retriever=self._build_retriever(*self.get_item_embeddings(pair_model)),
            reranker=ClickScorer(pair_model, tf.constant(self.item_biases, tf.float32)),
            num_candidates=self.settings.num_candidates,
        )

    def _build_retriever(self, items: np.ndarray, has_content: np.ndarray) -> LinearScorer:
        is_warm = self.data.is_warm
        items = items - items[is_warm].mean(0)
        items = np.c_[items / (items[is_warm].std() or 1), np.ones(len(items))]
        users = fold_in_users(self.data.positives, items, is_warm)
        # The popularity term is scaled by the standard deviation of each user's scores.
        score_stddevs = np.sqrt(np.sum(users @ np.cov(items[is_warm].T, ddof=0) * users, 1).clip(0))
        users = np.c_[users, score_stddevs]
        items = np.c_[items, self.settings.popularity_power * self._centered_log_popularity]
        return LinearScorer.from_products((users, items.T), eligible_items=self.find_eligible_items(has_content))
