"""The metrics of `fit`, and making Keras's metrics and callbacks mean what a user expects."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.model.sublayers import is_of_keras
from tf_policy_dists.specs.action_spaces import unit_axes_of

# These metrics of Keras's would take an action's index for a probability. Our own accuracy
# replaces Keras's accuracies, and the other metrics that need probabilities are refused.
_ACCURACY = re.compile(r"acc|(sparse_?)?(categorical_?)?accuracy", re.IGNORECASE)
_NEEDS_PROBABILITIES = re.compile(r".*(crossentropy|categorical).*", re.IGNORECASE)


class RunningMeans:
    """The built-in metrics, each a mean over the rows of an epoch.

    Args:
        accuracies: The names under which to report accuracy, and whether each is weighted.
    """

    def __init__(self, accuracies: Mapping[str, bool]) -> None:
        self.accuracies = accuracies
        names = ("log_prob", "entropy", "forbidden_share", *accuracies)
        self._means = {name: keras.metrics.Mean(name=name) for name in names}
        self._has_accuracy = True

    @property
    def metrics(self) -> list[keras.Metric]:
        """The means, without accuracy if the action turned out to have no discrete part."""
        gone = () if self._has_accuracy else self.accuracies
        return [mean for name, mean in self._means.items() if name not in gone]

    def update(self, name: str, values: tf.Tensor, rows: tf.Tensor, weights: Any = 1.0) -> None:
        """Adds `values` to the mean `name`, where the bool `rows` is true."""
        # `where` removes a NaN or an infinity, which multiplying by a weight of 0 would not.
        values = tf.where(rows, tf.cast(values, tf.float32), 0.0)
        weights = tf.cast(rows, tf.float32) * tf.cast(weights, tf.float32)
        self._means[name].update_state(tf.reshape(values, [-1]), tf.reshape(weights, [-1]))

    def update_accuracy(
        self, space: dict[str, Any], greedy: Any, logged: Any, rows: tf.Tensor, weights: tf.Tensor
    ) -> None:
        """Adds whether the two actions agree, where the bool `rows` is true."""
        is_correct = _discrete_parts_agree(space, greedy, logged, rows.shape.rank)
        self._has_accuracy = is_correct is not None
        if is_correct is not None:
            for name, is_weighted in self.accuracies.items():
                self.update(name, is_correct, rows, weights if is_weighted else 1.0)


def _discrete_parts_agree(space: dict[str, Any], a: Any, b: Any, row_rank: int) -> tf.Tensor | None:
    """Whether two actions agree in every discrete part, for each row. None if no part is."""
    if space["type"] == "OneOf":
        rank = row_rank + unit_axes_of(space)
        same = _discrete_parts_agree({"type": "Discrete"}, a[0], b[0], rank)
        for index, alternative in enumerate(zip(space["spaces"], a[1], b[1], strict=True)):
            if (agrees := _discrete_parts_agree(*alternative, rank)) is not None:
                same &= agrees | (a[0] != index)
        return tf.reduce_all(same, list(range(row_rank, rank)))
    if "spaces" in space:
        keys = space["spaces"] if space["type"] == "Dict" else range(len(space["spaces"]))
        parts = [_discrete_parts_agree(space["spaces"][k], a[k], b[k], row_rank) for k in keys]
        discrete = [part for part in parts if part is not None]
        return functools.reduce(tf.logical_and, discrete) if discrete else None
    if a.dtype.is_floating:
        return None
    return tf.reduce_all(a == tf.cast(b, a.dtype), list(range(row_rank, a.shape.rank)))


def set_direction(callback: Any, directions: Mapping[str, str]) -> None:
    """Gives a callback such as `EarlyStopping` the `mode` of the metric of ours that it monitors.

    Keras has no public way for a metric to say whether higher is better.
    """
    name = str(getattr(callback, "monitor", "")).removeprefix("val_")
    mode = directions.get(name)
    if mode and getattr(callback, "mode", None) == "auto":
        callback.mode = mode
    # In Keras 3.10 this callback keeps no `mode`, and has already guessed one from the name.
    has_guessed = isinstance(callback, keras.callbacks.ModelCheckpoint) and not hasattr(
        callback, "mode"
    )
    if has_guessed and name == "log_prob":
        callback.monitor_op = np.greater
        callback.best = -math.inf if callback.best == math.inf else callback.best


def split_metrics(metrics: Any, weighted_metrics: Any) -> tuple[dict[str, Any], dict[str, bool]]:
    """Splits the metrics given to `compile` into those that Keras computes, and accuracies.

    We compute the accuracies. They come back as a dict from name to whether it is weighted.
    """
    for_keras, accuracies = {}, {}
    for key, given in (("metrics", metrics), ("weighted_metrics", weighted_metrics)):
        for metric in filter(_needs_probabilities, keras.tree.flatten(given)):
            raise ValueError(
                f"`{key}` compare the logged action with the greedy one, but {metric!r} needs "
                'probabilities. Use "accuracy"; the metric `log_prob` is minus the cross-entropy.'
            )
        if isinstance(given, list | tuple):
            for name in map(_metric_name, filter(_is_accuracy, given)):
                name = f"weighted_{name}" if name in accuracies else name
                accuracies[name] = key == "weighted_metrics"
            given = [metric for metric in given if not _is_accuracy(metric)]
        for_keras[key] = keras.tree.map_structure(_for_one_part, given) or None
    return for_keras, {"accuracy": False} | accuracies


def without_refused(metrics: Any) -> Any:
    """`metrics`, nested as they are, less those that `split_metrics` refuses."""
    if isinstance(metrics, Mapping):
        return {part: without_refused(of_part) for part, of_part in metrics.items()}
    if isinstance(metrics, list | tuple):
        return [without_refused(metric) for metric in metrics if not _needs_probabilities(metric)]
    return [] if _needs_probabilities(metrics) else metrics


def _for_one_part(metric: Any) -> Any:
    """An accuracy that was asked for one part of a nested action compares its indices."""
    return keras.metrics.Accuracy(_metric_name(metric)) if _is_accuracy(metric) else metric


def _metric_name(metric: Any) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "name", None) or metric.__name__


def _keras_kind(metric: Any) -> str:
    """The name of one of Keras's own metric classes or functions. Empty for anything else."""
    if isinstance(metric, str):
        return metric
    return getattr(metric, "__name__", type(metric).__name__) if is_of_keras(metric) else ""


def _is_accuracy(metric: Any) -> bool:
    # An instance of `Accuracy` compares indices, as it should.
    is_exact = isinstance(metric, keras.metrics.Accuracy)
    return not is_exact and bool(_ACCURACY.fullmatch(_keras_kind(metric)))


def _needs_probabilities(metric: Any) -> bool:
    return not _is_accuracy(metric) and bool(_NEEDS_PROBABILITIES.fullmatch(_keras_kind(metric)))
