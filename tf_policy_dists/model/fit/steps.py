"""The `compile`, `fit` and `evaluate` of `PolicyModel`, and the steps that Keras runs for them."""

from __future__ import annotations

import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from tf_policy_dists.model import signature
from tf_policy_dists.model.fit.dropped_rows import Cause, RowTally
from tf_policy_dists.model.fit.float64_arrays import holds_large_floats, with_data_sets
from tf_policy_dists.model.fit.metrics import set_direction, split_metrics, without_refused
from tf_policy_dists.model.normalizers import record_fitting
from tf_policy_dists.model.sublayers import is_of_keras, layers_within
from tf_policy_dists.specs.numbers import python_number

if TYPE_CHECKING:
    from tf_policy_dists.model.contract import Contract
    from tf_policy_dists.model.fit.cloning import Cloning, ScoredBatch


class CloningModel(keras.Model):
    """The training methods of `PolicyModel`, which supplies `model` and `_contract`."""

    model: keras.Model
    _contract: Callable[[Any], Contract]
    _cloning: Cloning | None = None
    _has_user_metrics = False

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Callable[[Any, Any], tf.Tensor] | None = None,
        *,
        entropy_bonus: float = 0.0,
        **kwargs: Any,
    ) -> None:
        """Prepares `fit(inputs, actions, sample_weight=None)` and `evaluate`.

        The loss is the mean over rows of `-sample_weight * log_prob - entropy_bonus * entropy`,
        plus the model's regularisers. An action on a bound that its head only approaches is scored
        0.5% of the range inside. A step that a Keras sequence mask marks as padding doesn't count.

        A row is left out, with a warning, if its action is masked or out of range, or its
        observation or weight is not a finite number. If that is more than a tenth of the rows and
        more than ten, or all of them, `fit` and `evaluate` raise ValueError with the cause.

        The metrics are unweighted: `log_prob`, `entropy`, `forbidden_share` (of rows left out)
        and, if the action has discrete parts, `accuracy` (of rows in which the greedy action has
        them all right).

        Args:
            optimizer: As for any Keras model.
            loss: A function in place of minus the log-prob. It takes the actions and the outputs of
                `policy(inputs, given_action=actions)`, and returns the loss of each row.
            entropy_bonus: The weight of the entropy.
            kwargs: As for any Keras model. Further `metrics` and `weighted_metrics` compare the
                logged action with the greedy one, in the rows that count.
        """
        from tf_policy_dists.model.fit.cloning import Cloning

        if not (loss is None or _is_user_function(loss)):
            raise TypeError(
                "Leave out `loss` to minimise minus the log-prob of the actions, or give a "
                f"function of (actions, outputs). Received: {loss!r}."
            )
        entropy_bonus = python_number(entropy_bonus)
        if not isinstance(entropy_bonus, numbers.Real) or not math.isfinite(entropy_bonus):
            raise ValueError(f"`entropy_bonus` must be a number. Received: {entropy_bonus!r}.")
        if kwargs.get("loss_weights") is not None:
            raise ValueError("A policy has one loss, so leave out `loss_weights`.")
        asked = {key: kwargs.pop(key, None) for key in ("metrics", "weighted_metrics")}
        for_keras, accuracies = split_metrics(**asked)
        # This stays true, since Keras keeps the metrics of an earlier `compile` if given none.
        self._has_user_metrics |= any(for_keras.values())
        self._cloning = Cloning(float(entropy_bonus), loss, accuracies)
        self._serialize_metrics = lambda: keras.saving.serialize_keras_object(asked)
        super().compile(optimizer, **for_keras, **kwargs)

    @property
    def metrics(self) -> list[keras.Metric]:
        return [*super().metrics, *(self._cloning.metrics if self._cloning else ())]

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As for any Keras model, with the logged actions as `y`. See `compile`."""
        if self._cloning is None:
            return super().fit(*args, **kwargs)  # Keras raises: the model isn't compiled.
        arguments = self._arguments(super().fit, args, kwargs)
        self._set_class_weight(arguments.pop("class_weight", None))
        callbacks = arguments.pop("callbacks", None) or []
        if isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = callbacks.callbacks
        callbacks = keras.tree.flatten(callbacks)
        directions = dict.fromkeys(["log_prob", *self._cloning.accuracies], "max")
        for callback in callbacks:
            set_direction(callback, directions | {"forbidden_share": "min"})
        # The check comes first, so that no callback saves an epoch that is refused.
        check = _RowCheck(self._cloning.training_rows)
        return super().fit(**arguments, callbacks=[check, *callbacks])

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """As for any Keras model, with the logged actions as `y`. See `compile`."""
        self._set_class_weight(class_weight)
        self.reset_metrics()  # Keras 3.10 would average over earlier calls.
        tally = self._cloning.training_rows if self._cloning else None
        return _checked(tally, super().train_on_batch, x, y, sample_weight, None, return_dict)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As for any Keras model, with the logged actions as `y`. See `compile`."""
        tally = self._cloning.test_rows if self._cloning else None
        return _checked(tally, super().evaluate, **self._arguments(super().evaluate, args, kwargs))

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """As for any Keras model."""
        return super().predict(**self._arguments(super().predict, args, kwargs))

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As for any Keras model, with the logged actions as `y`. See `compile`."""
        self.reset_metrics()
        tally = self._cloning.test_rows if self._cloning else None
        return _checked(tally, super().test_on_batch, *args, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        assert self._cloning is not None
        self._contract(keras.utils.unpack_x_y_sample_weight(data)[0])  # Builds the model.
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
            is_lost &= tf.reduce_any(batch.dropped[Cause.NO_GRADIENT])
        batch.add_to(self._cloning.training_rows, is_lost)
        for variable, before in statistics:
            variable.assign(tf.where(tf.math.is_finite(variable), variable, before))
        metrics = self._metrics_after(batch)
        if not self.optimizer.built:
            self.optimizer.build(weights)
        self.optimizer.apply_gradients([(_zero_if(is_lost, x), weight) for x, weight in reached])
        return metrics

    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        assert self._cloning is not None
        _, batch = self._loss(data, training=False)
        batch.add_to(self._cloning.test_rows)
        return self._metrics_after(batch)

    def compute_metrics(
        self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None
    ) -> dict[str, tf.Tensor]:
        # Under a distribution strategy, Keras builds the user's metrics through this method.
        greedy = self._greedy(x) if self._has_user_metrics else None
        return super().compute_metrics(x, y, greedy, sample_weight)

    def get_compile_config(self) -> dict[str, Any]:
        if self._cloning is None:
            return {}
        return {
            **super().get_compile_config(),
            **self._serialize_metrics(),
            "loss": keras.saving.serialize_keras_object(self._cloning.loss),
            "entropy_bonus": self._cloning.entropy_bonus,
        }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        config = keras.saving.deserialize_keras_object(config)
        for key in ("metrics", "weighted_metrics"):
            # Older files may list metrics that `compile` refuses. They open without those.
            config[key] = without_refused(config.get(key))
        self.compile(**config)
        if self.optimizer is not None and self.built:
            self.optimizer.build(self.trainable_weights)

    def _arguments(self, method: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
        """All the arguments of a call by name, in a form that keeps a model's float64 exact."""
        bound = inspect.signature(method).bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        arguments |= arguments.pop("kwargs", {})
        if self.built:
            contract = self._contract(None)
            inputs = [spec.dtype for spec in contract.input_specs.values()]
            samples = [spec.dtype for spec in tf.nest.flatten([x.sample for x in contract.heads])]
            # A large integer may arrive in a float64 array, as from a table of mixed columns.
            is_wide = tf.float64 in inputs + samples or (
                any(dtype.is_integer for dtype in inputs) and holds_large_floats(arguments)
            )
        else:
            is_wide = signature.numpy_float_in(self.model) == "float64"
        return with_data_sets(arguments) if is_wide else arguments

    def _set_class_weight(self, class_weight: Mapping[int, float] | None) -> None:
        """Gives `class_weight` to our loss. Keras would take several branches for a one-hot."""
        try:
            weights = {int(key): float(x) for key, x in (class_weight or {}).items()}
        except (AttributeError, TypeError, ValueError):
            weights = {0: math.nan}
        if not all(map(math.isfinite, weights.values())):
            raise ValueError(
                f"`class_weight` must map indices to finite numbers. Received: {class_weight!r}."
            )
        if self._cloning is not None and self._cloning.set_class_weight(weights):
            self.make_train_function(force=True)

    def _loss(self, data: Any, training: bool) -> tuple[tf.Tensor, ScoredBatch]:
        """This replica's share of the batch's loss. Also updates the built-in metrics."""
        assert self._cloning is not None
        inputs, actions, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        contract = self._contract(inputs)
        batch = self._cloning.score(contract, inputs, actions, sample_weight, training)
        total, count = batch.total, tf.reduce_sum(tf.cast(batch.counts, batch.total.dtype))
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

        def counted(logged: Any, greedy: Any, weights: Any, present: Any) -> list[tf.Tensor]:
            counts = batch.counts
            if present is not None:  # Each unit that is present counts as a row.
                units = tf.ones(tf.shape(greedy)[: present.shape.rank], tf.bool) & present
                counts = units & counts[(..., *[None] * (units.shape.rank - counts.shape.rank))]
            rows = tf.where(counts)
            pair = [tf.gather_nd(x, rows) for x in (logged, greedy)]
            # A metric averages over the last axis, which for scalar actions would be the rows.
            pair = [x[:, None] if x.shape.rank == 1 else x for x in pair]
            return [*pair, tf.gather_nd(weights, rows[:, : weights.shape.rank])]

        flat = map(tf.nest.flatten, (batch.actions, self._greedy(batch.inputs)))
        *parts, weights = map(
            list, zip(*map(counted, *flat, batch.weights, batch.present), strict=True)
        )
        actions = [tf.nest.pack_sequence_as(batch.actions, each) for each in parts]
        return super().compute_metrics(batch.inputs, *actions, weights)


class _RowCheck(keras.callbacks.Callback):
    """Refuses an epoch that dropped too many rows, and warns of the first that dropped any."""

    def __init__(self, tally: RowTally) -> None:
        super().__init__()
        self._tally, self._has_warned = tally, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._tally.reset_state()

    def on_test_begin(self, logs: Any = None) -> None:
        self._check()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._check()

    def _check(self) -> None:
        if (notice := self._tally.report()) and not self._has_warned:
            self._has_warned = True
            warnings.warn(notice, stacklevel=1)


def _checked(tally: RowTally | None, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `method`, then refuses or warns of the rows that it dropped."""
    if tally is None:
        return method(*args, **kwargs)  # Keras raises: the model isn't compiled.
    tally.reset_state()
    result = method(*args, **kwargs)
    if notice := tally.report():
        warnings.warn(notice, stacklevel=3)
    return result


def _squared_norm(gradient: Any) -> tf.Tensor:
    """The sum of squares in float32. If that overflows, so would the moments of Adam."""
    values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
    return tf.reduce_sum(tf.square(tf.cast(values, tf.float32)))


def _zero_if(condition: tf.Tensor, gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = _zero_if(condition, gradient.values)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return tf.where(condition, tf.zeros_like(gradient), gradient)


def _is_user_function(loss: Any) -> bool:
    """False for Keras's own losses, which compare arrays and can't read a head's outputs."""
    return callable(loss) and not isinstance(loss, keras.Loss) and not is_of_keras(loss)
