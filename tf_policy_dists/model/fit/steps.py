"""The `compile`, `fit` and `evaluate` of `PolicyModel`, and the steps that Keras runs for them."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from tf_policy_dists.model import signature
from tf_policy_dists.model.fit.arrays import ArrayReader
from tf_policy_dists.model.fit.batches import as_declared, check_ranks
from tf_policy_dists.model.fit.data_sets import DATA
from tf_policy_dists.model.fit.dropped_rows import Cause, RowCheck, with_row_check
from tf_policy_dists.model.fit.metrics import set_direction, split_metrics, without_refused
from tf_policy_dists.model.fit.own_loss import Loss, check_loss, deserialize_loss, serialize_loss
from tf_policy_dists.model.fit.targets import Targets, check_targets
from tf_policy_dists.model.fit.traced_steps import (
    TracedSteps,
    check_replicas_can_share,
    retraced_after_error,
)
from tf_policy_dists.model.normalizers import record_fitting
from tf_policy_dists.model.raw_inputs import check_id_tensors
from tf_policy_dists.model.sublayers import layers_within
from tf_policy_dists.specs.numbers import python_number

if TYPE_CHECKING:
    from tf_policy_dists.model.contract import Contract
    from tf_policy_dists.model.fit.objective import Objective, ScoredBatch


class TrainableModel(keras.Model):
    """The training methods of `PolicyModel`, which supplies `model` and `_contract`."""

    model: keras.Model
    _contract: Callable[[Any], Contract]
    _objective: Objective | None = None
    _has_user_metrics = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._traced_steps = TracedSteps()

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Loss | None = None,
        *,
        entropy_bonus: float = 0.0,
        **kwargs: Any,
    ) -> None:
        """Prepares `fit(inputs, actions, sample_weight=None)` and `evaluate`.

        The loss is the mean over rows of `-sample_weight * log_prob - entropy_bonus * entropy`,
        plus the model's regularisers. An action on a bound that its head only approaches is scored
        0.5% of the range inside. A step that a Keras sequence mask marks as padding doesn't count.

        A row is left out, with a warning, if its action is masked or out of range, its observation
        or weight is not a finite number, or an id doesn't fit its input's dtype. If that is more
        than a tenth of the rows and more than ten, or all of them, `fit` and `evaluate` raise
        ValueError with the cause. `Targets` have their own rule for actions on a bound or out of
        range. A bad observation leaves out its whole sequence, but an infinity that the model
        first clips is fine. A head without a density, such as `EpsilonGreedyHead`, is refused.

        The metrics are unweighted: `log_prob`, `entropy`, `forbidden_share` (of rows left out)
        and, if the action has discrete parts, `accuracy` (of rows in which the greedy action has
        them all right). Callbacks such as `EarlyStopping` need a `mode` only for `entropy`.

        `sample_weight` is for each row, sequence or step. Nested like the action, it weighs each
        part's log-prob. `class_weight` weighs each branch's by its logged index. Your own `loss`
        is weighted by the mean of a row's weights.

        Args:
            optimizer: As for any Keras model.
            loss: A function in place of minus the log-prob. It takes the actions, or the `Targets`,
                and the outputs of `policy(inputs, given_action=actions)`, and returns the loss of
                each row. An argument named `distribution` gets that of the whole action.
            entropy_bonus: The weight of the entropy.
            kwargs: As for any Keras model. Further `metrics` and `weighted_metrics` compare the
                logged action with the greedy one, in the rows that count.
        """
        from tf_policy_dists.model.fit.objective import Objective

        check_loss(loss)
        entropy_bonus = python_number(entropy_bonus)
        if not isinstance(entropy_bonus, numbers.Real) or not math.isfinite(entropy_bonus):
            raise ValueError(f"`entropy_bonus` must be a number. Received: {entropy_bonus!r}.")
        if kwargs.get("loss_weights") is not None:
            raise ValueError("A policy has one loss, so leave out `loss_weights`.")
        asked = {key: kwargs.pop(key, None) for key in ("metrics", "weighted_metrics")}
        for_keras, accuracies = split_metrics(**asked)
        # This stays true, since Keras keeps the metrics of an earlier `compile` if given none.
        self._has_user_metrics |= any(for_keras.values())
        id_dtypes = self._contract(None).id_dtypes if self.built else {}
        self._objective = Objective(float(entropy_bonus), loss, accuracies, id_dtypes)
        self._serialize_metrics = lambda: keras.saving.serialize_keras_object(asked)
        super().compile(optimizer, **for_keras, **kwargs)

    @property
    def metrics(self) -> list[keras.Metric]:
        return [*super().metrics, *(self._objective.means.metrics if self._objective else ())]

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As for any Keras model, with the logged actions or `Targets` as `y`. See `compile`."""
        if self._objective is None:
            return super().fit(*args, **kwargs)  # Keras raises: the model isn't compiled.
        arguments = self._arguments("train", super().fit, args, kwargs)
        self._set_class_weight(arguments.pop("class_weight", None))
        callbacks = arguments.pop("callbacks", None) or []
        if isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = callbacks.callbacks
        callbacks = keras.tree.flatten(callbacks)
        directions = dict.fromkeys(["log_prob", *self._objective.means.accuracies], "max")
        for callback in callbacks:
            set_direction(callback, directions | {"forbidden_share": "min"})
        # The check comes first, so that no callback saves an epoch that is refused.
        check = RowCheck(self._objective.training_rows)
        return super().fit(**arguments, callbacks=[check, *callbacks])

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """As for any Keras model, with the logged actions or `Targets` as `y`. See `compile`."""
        self._set_class_weight(class_weight)
        self.reset_metrics()  # Keras 3.10 would average over earlier calls.
        tally = self._objective.training_rows if self._objective else None
        data = self._batch("train", x, y, sample_weight)
        return with_row_check(tally, super().train_on_batch, *data, None, return_dict)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As for any Keras model, with the logged actions or `Targets` as `y`. See `compile`."""
        tally = self._objective.test_rows if self._objective else None
        arguments = self._arguments("test", super().evaluate, args, kwargs)
        return with_row_check(tally, super().evaluate, **arguments)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """As for any Keras model."""
        arguments = self._arguments("predict", super().predict, args, kwargs)
        return super().predict(**arguments | {"x": self._with_checked_ids(arguments["x"])})

    def predict_on_batch(self, x: Any) -> Any:
        """As for any Keras model."""
        return super().predict_on_batch(self._with_checked_ids(*self._batch("predict", x)))

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        """As for any Keras model, with the logged actions or `Targets` as `y`. See `compile`."""
        self.reset_metrics()
        tally = self._objective.test_rows if self._objective else None
        data = self._batch("test", x, y, sample_weight)
        return with_row_check(tally, super().test_on_batch, *data, return_dict)

    @tf.autograph.experimental.do_not_convert
    @retraced_after_error
    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        assert self._objective is not None
        data = self._unpacked(data)  # Also builds the model.
        record_fitting(self.model)
        # An overflow would spoil batch normalisation's moving statistics in the forward pass,
        # before any gradient shows it. So keep their values, to restore them below.
        statistics = [
            (variable, tf.convert_to_tensor(variable))
            for layer in layers_within(self.model, keras.layers.BatchNormalization)
            for variable in layer.non_trainable_weights
            if layer.trainable
        ]
        with tf.GradientTape() as tape:
            loss, batch = self._loss(data, training=True)
            loss = self.optimizer.scale_loss(loss)
        weights = self.trainable_weights
        # Weights that the loss doesn't reach, such as a critic's, are left out. Given gradients of
        # zero instead, an optimizer with weight decay would shrink them.
        reached = [
            (gradient, weight)
            for gradient, weight in zip(tape.gradient(loss, weights), weights, strict=True)
            if gradient is not None
        ]
        if not reached:
            raise ValueError("The log-probs depend on no trainable weight, so `fit` can't learn.")

        is_lost = ~tf.math.is_finite(sum(_squared_norm(gradient) for gradient, _ in reached))
        if isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            # When its loss scale causes an overflow, this optimizer must see the infinite gradient:
            # it then lowers the scale and skips the step.
            is_lost &= tf.reduce_any(batch.fates.dropped[Cause.NO_GRADIENT])
        self._objective.training_rows.update_state(batch.fates, is_lost)
        for variable, before in statistics:
            variable.assign(tf.where(tf.math.is_finite(variable), variable, before))
        metrics = self._metrics_after(batch)
        if not self.optimizer.built:
            self.optimizer.build(weights)
        self.optimizer.apply_gradients([(_zero_if(is_lost, x), weight) for x, weight in reached])
        return metrics

    @tf.autograph.experimental.do_not_convert
    @retraced_after_error
    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        assert self._objective is not None
        _, batch = self._loss(self._unpacked(data), training=False)
        self._objective.test_rows.update_state(batch.fates)
        return self._metrics_after(batch)

    @tf.autograph.experimental.do_not_convert
    def predict_step(self, data: Any) -> Any:
        return self(self._unpacked(data)[0], training=False)

    def compute_metrics(
        self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None
    ) -> dict[str, tf.Tensor]:
        # Under a distribution strategy, Keras builds the user's metrics through this method.
        greedy = self._greedy(x) if self._has_user_metrics else None
        actions = y.action if isinstance(y, Targets) else y
        return super().compute_metrics(x, actions, greedy, sample_weight)

    def get_compile_config(self) -> dict[str, Any]:
        if self._objective is None:
            return {}
        return {
            **super().get_compile_config(),
            **self._serialize_metrics(),
            "loss": serialize_loss(self._objective.loss),
            "entropy_bonus": self._objective.entropy_bonus,
        }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        loss = deserialize_loss(config.get("loss"))
        config = keras.saving.deserialize_keras_object(config | {"loss": None}) | {"loss": loss}
        for key in ("metrics", "weighted_metrics"):
            # Older files may list metrics that `compile` refuses. They open without those.
            config[key] = without_refused(config.get(key))
        self.compile(**config)
        if self.optimizer is not None and self.built:
            self.optimizer.build(self.trainable_weights)

    def _arguments(
        self, step: str, method: Callable[..., Any], args: Any, kwargs: Any
    ) -> dict[str, Any]:
        """All the arguments of a call by name, with its data in a form that Keras takes."""
        bound = inspect.signature(method).bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        arguments |= arguments.pop("kwargs", {})
        validation = arguments.get("validation_data")
        check_targets(
            arguments.get("y"), *(validation if isinstance(validation, list | tuple) else ())
        )
        arguments = self._reader().for_keras(arguments)
        data = [arguments.get(key) for key in DATA]
        if step != "predict":
            check_replicas_can_share(self, data)
        self._traced_steps.prepare(self, step, data)
        return arguments

    def _batch(self, step: str, *data: Any) -> tuple[Any, ...]:
        """One batch, in a form that Keras takes."""
        data = self._reader().read(*data)
        self._traced_steps.prepare(self, step, data)
        return data

    def _reader(self) -> ArrayReader:
        contract = self._contract(None) if self.built else None
        return ArrayReader(contract, signature.numpy_float_in(self.model))

    def _set_class_weight(self, class_weight: Mapping[int, float] | None) -> None:
        if self._objective is not None and self._objective.class_weights.set(class_weight):
            self.make_train_function(force=True)

    def _unpacked(self, data: Any) -> tuple[Any, Any, Any]:
        """A batch's inputs as the model takes them, its targets and its weights."""
        check_ranks(data)
        inputs, targets, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        return as_declared(self._contract(inputs).signature, inputs), targets, sample_weight

    def _with_checked_ids(self, inputs: Any) -> Any:
        """XLA drops the check of ids that each call makes, so this makes it before the step."""
        if not (self.jit_compile and self.built and (contract := self._contract(None)).id_dtypes):
            return inputs

        @tf.autograph.experimental.do_not_convert
        def checked(*batch: Any) -> tuple[Any, ...]:
            check_id_tensors(batch[0], contract)
            return batch

        return inputs.map(checked) if isinstance(inputs, tf.data.Dataset) else checked(inputs)[0]

    def _loss(self, data: tuple[Any, Any, Any], training: bool) -> tuple[tf.Tensor, ScoredBatch]:
        """This replica's share of the batch's loss. Also updates the built-in metrics."""
        assert self._objective is not None
        batch = self._objective.score(self._contract(None), *data, training)
        total, count = batch.total, tf.reduce_sum(tf.cast(batch.fates.counts, batch.total.dtype))
        penalty = sum(tf.cast(tf.reduce_sum(x), total.dtype) for x in self.model.losses)
        mean = next(metric for metric in self.metrics if metric.name == "loss")
        mean.update_state(tf.math.divide_no_nan(total, count) + penalty, count)
        # The optimizer sums gradients over replicas, each of which may have left out other rows.
        replicas = tf.distribute.get_replica_context()
        count = replicas.all_reduce("SUM", count) if replicas.num_replicas_in_sync > 1 else count
        return tf.math.divide_no_nan(total, count) + penalty / replicas.num_replicas_in_sync, batch

    def _greedy(self, inputs: Any) -> Any:
        return self._contract(inputs).call(inputs, {"deterministic": True}).sample

    def _metrics_after(self, batch: ScoredBatch) -> dict[str, tf.Tensor]:
        """Updates the user's metrics with the rows that count, and returns all the metrics."""
        if not self._has_user_metrics:
            return self.get_metrics_result()
        scored = batch.for_metrics(self._contract(None), self._greedy(batch.inputs))
        return super().compute_metrics(batch.inputs, *scored)


def _squared_norm(gradient: Any) -> tf.Tensor:
    """The sum of squares in float32. If that overflows, so would the moments of Adam."""
    values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
    return tf.reduce_sum(tf.square(tf.cast(values, tf.float32)))


def _zero_if(condition: tf.Tensor, gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = _zero_if(condition, gradient.values)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return tf.where(condition, tf.zeros_like(gradient), gradient)
