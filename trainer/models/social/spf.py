"""Social Poisson factorization (SPF): Chaney, Blei and Eliassi-Rad, RecSys 2015.

docs/social.md lists the departures from the paper.
"""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import scipy.sparse
import scipy.special
import tensorflow as tf

from configs.models import ModelSettings
from configs.models.social import PfSettings, SfSettings, SpfSettings
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.scorers.linear import LinearScorer
from serving.scoring.terms import SparseBySparse, Term, build_term
from trainer.layers.graph.propagation import build_sparse_product, compute_edge_dots
from trainer.layers.id_embedding import exclude_from_transfer
from trainer.layers.variational import GammaPosterior, sum_as_float64
from trainer.models.base.memory import Workload, estimate_embedding_bytes
from trainer.models.base.model import SolverModel
from trainer.models.collaborative.popularity import TIE_BREAK_WEIGHT, build_popularity_factors
from trainer.models.social.communities import compute_community_memberships
from trainer.models.social.user_batch import UserBatch, find_shared_items
from trainer.runtime.id_hashing import get_link_vocabulary, get_vocabulary

MIN_STOCHASTIC_POSITIVES = 10_000_000
"""`inference: auto` is stochastic from this number of positives."""


class LocalUpdate(NamedTuple):
    """Statistics of a batch of S users with E positives, from before the update of their variables."""

    count_ratios: tf.Tensor
    """[E] r_ui / Z_ui."""
    geometric_theta: tf.Tensor
    """[S, K] G[theta_u]."""
    elbo: tf.Tensor
    """The batch's terms of the evidence lower bound."""


class Spf(SolverModel):
    """A Poisson model of counts, whose rate adds latent factors and the influence of followed accounts.

        r_ui ~ Poisson(theta_u . beta_i + sum_v tau_uv r_vi),  over the accounts v that u follows

    Inference is coordinate ascent on the evidence lower bound (ELBO). With the geometric mean G[x] = exp(E[ln x]), each
    count is allocated to the variables in proportion to the terms of

        Z_ui = G[theta_u] . G[beta_i] + sum_v G[tau_uv] r_vi

    A posterior's shape is the prior shape plus its allocated counts. Its rate is the prior rate plus the expected sum
    of the variable's coefficients in the Poisson rates.

    Symbols, each with a Gamma prior:
        theta: [N, K] `preferences` of the users.
        beta: [M, K] `attributes` of the items.
        tau: `influence`, one for each stored entry of `links`.
    """

    settings: SpfSettings
    settings_class: ClassVar[type[ModelSettings]] = SpfSettings
    required_tables: ClassVar[tuple[str, ...]] = ("follows",)
    has_factors: ClassVar[bool] = True
    has_influence: ClassVar[bool] = True
    validate_every = 5
    patience = 10

    def __init__(self, settings: SpfSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        positives = data.positives
        rng = np.random.default_rng(seed)
        if self.has_factors:
            self.preferences, self.attributes = self._initialize_factors(rng)
        if self.has_influence:
            self.links = self._select_links()
            self.influence = self._initialize_influence()
        else:
            self.links = scipy.sparse.csr_array((data.num_users, data.num_users), dtype=np.float32)

        if settings.inference == "auto":
            self.is_stochastic = positives.nnz >= MIN_STOCHASTIC_POSITIVES
        else:
            self.is_stochastic = settings.inference == "stochastic"
        user_groups = [np.arange(data.num_users)]
        if self.is_stochastic:
            num_batches = math.ceil(data.num_users / settings.batch_users)
            user_groups = np.array_split(rng.permutation(data.num_users), num_batches)
            self.step_count = tf.Variable(0.0, name="steps_taken")
        batches = [UserBatch.from_users(np.sort(users), positives, self.links) for users in user_groups]
        self._get_batches = lambda: batches  # A closure avoids Keras attribute tracking, which rebuilds named tuples.
        self._log_factorial_sum = scipy.special.gammaln(positives.data + 1.0).sum(dtype=np.float64)

    @classmethod
    def estimate_memory(cls, settings: SpfSettings, data: TrainingData, workload: Workload) -> float:
        return estimate_embedding_bytes(settings.embedding_dim, data, copies=2) if cls.has_factors else 0

    def _initialize_factors(self, rng: np.random.Generator) -> tuple[GammaPosterior, GammaPosterior]:
        """Return the initial posteriors of theta and beta."""
        settings, positives = self.settings, self.data.positives
        user_counts, item_counts = (rng.uniform(0, 0.1, (size, settings.embedding_dim)) for size in positives.shape)
        rates = np.full(settings.embedding_dim, settings.factor_rate)
        if settings.start == "communities":
            memberships = compute_community_memberships(positives, settings.embedding_dim, rng)
            user_counts = positives.sum(1)[:, None] * memberships
            item_counts = positives.T @ memberships
            # At convergence, the product of a factor's two rates is close to its total count.
            rates += np.sqrt(user_counts.sum(0) + settings.factor_shape * np.sqrt(np.prod(positives.shape)))
        prior = settings.factor_shape, settings.factor_rate
        users, items = get_vocabulary(self.data, "user"), get_vocabulary(self.data, "item")
        return (
            GammaPosterior("preferences", users, prior, settings.factor_shape + user_counts, rates),
            GammaPosterior("attributes", items, prior, settings.factor_shape + item_counts, rates),
        )

    def _select_links(self) -> scipy.sparse.csr_array:
        """Return the follow links whose influence is inferred. That of a follower without history is fixed."""
        positives, follows = self.data.positives, self.data.follows.tocoo()
        if self.settings.shared_item_links:
            indices = np.unique(find_shared_items(positives, positives, *follows.coords).link_indices)
        else:
            indices = np.flatnonzero(np.diff(positives.indptr)[follows.row])
        coordinates = follows.row[indices], follows.col[indices]
        return scipy.sparse.csr_array((follows.data[indices], coordinates), follows.shape)

    def _initialize_influence(self) -> GammaPosterior:
        """Return the initial posterior of tau. Its rates depend only on the data, and are never updated."""
        prior = prior_shape, prior_rate = self.settings.influence_shape, self.settings.influence_rate
        vocabulary = get_link_vocabulary(self.data, self.links)
        exposure = self.data.positives.sum(1)[self.links.indices]
        shapes = np.full(len(vocabulary), prior_shape)
        influence = GammaPosterior("influence", vocabulary, prior, shapes, prior_rate + exposure)
        exclude_from_transfer(influence.rates)  # No update would correct an earlier dataset's exposure.
        return influence

    def run_iteration(self) -> tf.Tensor:
        """Update every posterior once, and return the negative ELBO per positive.

        Batch inference reports the ELBO from before the iteration. Stochastic inference ends with a local update of
        all users, and reports the ELBO from before that update.
        """
        elbo_terms = [self._run_step(batch) for batch in self._get_batches()]
        if self.is_stochastic and self.has_factors:
            geometric_beta, divergence = self._compute_item_statistics()
            elbo_terms = [-divergence]
            elbo_terms += [self._update_users(batch, geometric_beta).elbo for batch in self._get_batches()]
        return (self._log_factorial_sum - tf.add_n(elbo_terms)) / self.data.positives.nnz

    @tf.function(autograph=False, reduce_retracing=True)
    def _run_step(self, batch: UserBatch) -> tf.Tensor:
        """Run the local updates and one global update, and return the ELBO terms from before them."""
        geometric_beta, divergence = self._compute_item_statistics() if self.has_factors else (None, 0)
        updates = [self._update_users(batch, geometric_beta) for _ in range(self.settings.local_steps)]
        if self.has_factors:
            self._update_items(batch, geometric_beta, updates[-1])
        return updates[0].elbo - divergence

    def _compute_item_statistics(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Return G[beta] and the KL divergence of beta from its prior."""
        return self.attributes.compute_statistics(self.attributes.shapes, self.attributes.rates)

    @tf.function(autograph=False, reduce_retracing=True)
    def _update_users(self, batch: UserBatch, geometric_beta: tf.Tensor | None) -> LocalUpdate:
        """Update the local variables theta and tau of `batch`."""
        # Z_ui. Without factors, a positive that no followee has would otherwise have probability 0.
        normalizers = tf.zeros_like(batch.counts) + (1e-30 if self.has_factors else 1e-10)
        geometric_theta = tf.zeros([])
        penalties = []  # KL divergences and expected Poisson rates, which the ELBO subtracts.
        if self.has_factors:
            theta = self.preferences
            beta_sums = tf.reduce_sum(self.attributes.compute_mean(), 0)
            shapes, rates = theta(batch.users)
            geometric_theta, divergence = theta.compute_statistics(shapes, rates)
            penalties += [divergence, sum_as_float64(tf.reduce_sum(shapes, 0) / rates * beta_sums)]
            # Stochastic batches differ in size, and XLA would compile once for each size.
            compute_dots = compute_edge_dots.python_function if self.is_stochastic else compute_edge_dots
            normalizers += compute_dots(geometric_theta, geometric_beta, batch.coordinates)
        if self.has_influence:
            tau = self.influence
            shapes, rates = tau(batch.links)
            geometric_tau, divergence = tau.compute_statistics(shapes, rates)
            penalties += [divergence, sum_as_float64(shapes * (1 - tau.prior_rate / rates))]
            social_terms = tf.gather(geometric_tau, batch.shared_links) * batch.shared_counts
            normalizers += tf.math.unsorted_segment_sum(social_terms, batch.shared_positives, tf.size(normalizers))

        count_ratios = batch.counts / normalizers
        if self.has_factors:
            shape = tf.size(batch.users, tf.int64), self.data.num_items
            allocated = geometric_theta * build_sparse_product(batch.coordinates, count_ratios, shape)(geometric_beta)
            theta.shapes.scatter_nd_update(batch.users[:, None], theta.prior_shape + allocated)
            theta.rates.assign(theta.prior_rate + beta_sums)
        if self.has_influence:
            allocated = social_terms * tf.gather(count_ratios, batch.shared_positives)
            allocated = tf.math.unsorted_segment_sum(allocated, batch.shared_links, tf.size(batch.links))
            tau.shapes.scatter_nd_update(batch.links[:, None], tau.prior_shape + allocated)
        elbo = sum_as_float64(batch.counts * tf.math.log(normalizers)) - tf.add_n(penalties)
        return LocalUpdate(count_ratios, geometric_theta, elbo)

    def _update_items(self, batch: UserBatch, geometric_beta: tf.Tensor, update: LocalUpdate) -> None:
        """Update the global variable beta.

        A stochastic step scales the statistics of `batch` up to all users, and moves toward the result with the step
        size (t + delay)^-forgetting.
        """
        theta, beta = self.preferences, self.attributes
        count_ratios = tf.gather(update.count_ratios, batch.item_order)
        shape = self.data.num_items, tf.size(batch.users, tf.int64)
        weighted_theta = build_sparse_product(batch.transposed_coordinates, count_ratios, shape)(update.geometric_theta)
        theta_sums = tf.reduce_sum(tf.gather(theta.shapes, batch.users), 0) / theta.rates
        scale = self.data.num_users / tf.cast(tf.size(batch.users), tf.float32)
        shapes = beta.prior_shape + geometric_beta * (scale * weighted_theta)
        rates = beta.prior_rate + scale * theta_sums
        if self.is_stochastic:
            step_size = (self.step_count.assign_add(1) + self.settings.delay) ** -self.settings.forgetting
            shapes = beta.shapes + step_size * (shapes - beta.shapes)
            rates = beta.rates + step_size * (rates - beta.rates)
        beta.shapes.assign(shapes)
        beta.rates.assign(rates)

    def build_scorer(self) -> LinearScorer:
        """Score by E[theta_u] . E[beta_i] + sum_v E[tau_uv] r_vi, with tau = 1 for a user without history."""
        positives = self.data.positives
        cold_start_users = None
        terms: dict[str, Term] = {}
        if self.has_factors:
            terms["factors"] = build_term(
                self.preferences.compute_mean().numpy(), self.attributes.compute_mean().numpy().T
            )
        if self.has_influence:
            inferred_influence = scipy.sparse.csr_array(
                (self.influence.compute_mean().numpy(), self.links.indices, self.links.indptr), self.links.shape
            )
            has_history = np.diff(positives.indptr) > 0
            fixed_influence = self.data.follows.multiply(~has_history[:, None]).tocsr()
            social_term = build_term(inferred_influence + fixed_influence, positives)
            assert isinstance(social_term, SparseBySparse)
            terms["friends"] = social_term._replace(is_social=True)
            cold_start_users = tf.constant(fixed_influence @ has_history > 0)
        if not self.has_factors:  # Most items would tie at 0, and all of them for a user who follows nobody.
            terms["popularity"] = build_term(*build_popularity_factors(positives, TIE_BREAK_WEIGHT))
        return LinearScorer(tuple(terms.values()), term_names=tuple(terms), cold_start_users=cold_start_users)


class Sf(Spf):
    """Social factorization: SPF without the latent factors."""

    settings_class = SfSettings
    has_factors = False
    patience = 5


class Pf(Spf):
    """Poisson factorization: SPF without the social term."""

    settings_class = PfSettings
    required_tables = ()
    has_influence = False
