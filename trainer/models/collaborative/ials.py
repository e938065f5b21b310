"""Implicit ALS: Hu, Koren and Volinsky, ICDM 2008, with the regularization of Rendle et al., RecSys 2022."""

from typing import Any

import scipy.sparse
import tensorflow as tf

from configs.models.collaborative import IalsSettings
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.scorers.linear import LinearScorer
from trainer.layers.graph.propagation import compute_edge_dots
from trainer.layers.linear.least_squares import LeastSquares, compute_gram_matrix
from trainer.models.base.memory import Workload, estimate_embedding_bytes
from trainer.models.base.model import SolverModel


class Ials(SolverModel):
    """Minimizes, alternating between P (`users`) and Q (`items`),

        sum_ui c_ui (r_ui - p_u . q_i)^2 + sum_u l_u |p_u|^2 + sum_i l_i |q_i|^2

    r_ui is 1 for a positive and 0 otherwise. The confidence c_ui is 1 + `alpha` times the sample weight. l is
    `regularization` times the total confidence of the user or item, raised to the power `frequency_scaling`.
    """

    settings_class = IalsSettings
    settings: IalsSettings
    patience = 3

    def __init__(self, settings: IalsSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self.users = self.add_embedding("users", "user", (settings.embedding_dim,), 0.01)
        self.items = self.add_embedding("items", "item", (settings.embedding_dim,), 0.1)
        self._user_problem = self._build_problem(data.positives)
        self._item_problem = self._build_problem(data.positives.T.tocsr())

    @classmethod
    def estimate_memory(cls, settings: IalsSettings, data: TrainingData, workload: Workload) -> float:
        return estimate_embedding_bytes(settings.embedding_dim, data, copies=2)

    def _build_problem(self, positives: scipy.sparse.csr_array) -> LeastSquares:
        settings = self.settings
        total_confidence = positives.shape[1] + settings.alpha * positives.sum(1)
        penalty = settings.regularization * total_confidence**settings.frequency_scaling
        return LeastSquares(positives, settings.alpha, penalty, settings.solver_steps)

    @tf.function(autograph=False)
    def run_iteration(self) -> tf.Tensor:
        users = self._user_problem.solve(self.users, self.items)
        items = self._item_problem.solve(self.items, users)
        self.users.assign(users, read_value=False)
        self.items.assign(items, read_value=False)
        return self._compute_objective(users, items) / self.data.positives.nnz

    def _compute_objective(self, users: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
        # Treat every pair as a negative, through the Gram matrices, and then correct the positives.
        all_pairs_loss = tf.reduce_sum(compute_gram_matrix(users) * compute_gram_matrix(items))
        predictions = compute_edge_dots(users, items, self._user_problem.indices)
        confidences = 1 + self._user_problem.extra_confidence
        correction = tf.reduce_sum(confidences * tf.square(1 - predictions) - tf.square(predictions))
        penalty = tf.reduce_sum(self._user_problem.penalty * tf.square(users))
        penalty += tf.reduce_sum(self._item_problem.penalty * tf.square(items))
        return all_pairs_loss + correction + penalty

    def build_scorer(self) -> LinearScorer:
        return LinearScorer.from_products((self.users.numpy(), self.items.numpy().T))
