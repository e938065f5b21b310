"""The training step that all gradient models share, on any synchronous `tf.distribute` strategy."""

import functools
from collections.abc import Callable

import tensorflow as tf
import tf_keras as keras

from trainer.checkpointing.variables import NamedVariables, get_weight_name
from trainer.models.base.model import GradientModel
from trainer.models.base.phase import Batch, TrainingPhase

type StepFunction = Callable[[Batch, Batch], tf.Tensor]
"""Takes examples, [replicas, rows, ...], and the inputs that they share. Updates the model and returns the loss."""


class TrainSteps:
    """The Adam optimizer and the traced step functions of a model that was built in the scope of `strategy`.

    Attributes:
        phases: The phases of an epoch, in order.
        functions: The step function of each phase.
        optimizer_variables: Adam's iteration count, first moments and second moments, by name.
    """

    def __init__(self, model: GradientModel, strategy: tf.distribute.Strategy) -> None:
        self._model = model
        self._strategy = strategy
        self.phases = model.get_phases()
        with strategy.scope():
            self._is_distributed = tf.distribute.has_strategy()
            # The legacy optimizer updates a variable in one fused op.
            self._optimizer = keras.optimizers.legacy.Adam(model.settings.learning_rate, epsilon=1e-8)
            self.optimizer_variables = self._create_optimizer_variables()
        self.functions = [self._build_step_function(phase) for phase in self.phases]

    def scale_learning_rate(self, scale: float) -> None:
        """Set the learning rate to `scale` times that of the model's settings."""
        self._optimizer.learning_rate = scale * self._model.settings.learning_rate

    def _create_optimizer_variables(self) -> NamedVariables:
        """Create the variables that Keras would create in the first step, so that a checkpoint can restore them."""
        _ = self._optimizer.learning_rate  # Reading one hyperparameter creates all their variables.
        variables = {"iterations": self._optimizer.iterations}
        for slot_name in ("m", "v"):
            for weight in self._model.trainable_variables:
                variables[f"{slot_name}/{get_weight_name(weight)}"] = self._optimizer.add_slot(weight, slot_name)
        return variables

    def _build_step_function(self, phase: TrainingPhase) -> StepFunction:
        """With XLA, compile the entire step on one device, and the part before the all-reduce on several."""
        compute_gradients = functools.partial(self._compute_gradients, phase)
        jit_compile = self._model.policy.is_compiled or None
        if jit_compile and self._is_distributed:
            compute_gradients = tf.function(compute_gradients, autograph=False, jit_compile=True)
            jit_compile = None
        run_step = functools.partial(self._run_step, compute_gradients)
        return tf.function(run_step, autograph=False, jit_compile=jit_compile)

    def _run_step(self, compute_gradients: Callable, examples: Batch, shared_inputs: Batch) -> tf.Tensor:
        def run_replica() -> tf.Tensor:
            replica_index = tf.distribute.get_replica_context().replica_id_in_sync_group
            loss, gradients = compute_gradients(examples, shared_inputs, replica_index)
            pairs = zip(gradients, self._model.trainable_variables, strict=True)
            # A variable that this phase does not use has no gradient.
            self._optimizer.apply_gradients((gradient, weight) for gradient, weight in pairs if gradient is not None)
            return loss

        return self._strategy.reduce("SUM", self._strategy.run(run_replica), axis=None)

    def _compute_gradients(
        self, phase: TrainingPhase, examples: Batch, shared_inputs: Batch, replica_index: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor | None]]:
        """Return one replica's contribution to the mean loss of the global batch, and its gradients.

        The loss function also receives all replicas' examples, this replica's first, as `global_batch`. Every replica
        has all the parameters, so it can build in-batch negatives from them without exchanging embeddings.
        """
        replica_count = self._strategy.num_replicas_in_sync
        local_batch = {name: tf.gather(column, replica_index) for name, column in examples.items()}
        replica_order = (tf.range(replica_count) + tf.cast(replica_index, tf.int32)) % replica_count
        global_batch = {
            name: tf.reshape(tf.gather(column, replica_order), [replica_count * column.shape[1], *column.shape[2:]])
            for name, column in examples.items()
        }
        with tf.GradientTape() as tape:
            losses = phase.compute_loss(local_batch | shared_inputs | {"global_batch": global_batch})
            loss = tf.reduce_mean(losses) / replica_count
        gradients = tape.gradient(loss, self._model.trainable_variables)
        # Only dense gradients use the fused update.
        return loss, [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]
