"""Makes Keras's metrics, and the callbacks that monitor ours, mean what a Keras user expects."""

import math
import re
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tf_policy_dists.model.sublayers import is_of_keras

# These metrics of Keras's would take an action's index for a probability. Our own accuracy
# replaces Keras's accuracies, and the other metrics that need probabilities are refused.
_ACCURACY = re.compile(r"acc|(sparse_?)?(categorical_?)?accuracy", re.IGNORECASE)
_NEEDS_PROBABILITIES = re.compile(r".*(crossentropy|categorical).*", re.IGNORECASE)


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
