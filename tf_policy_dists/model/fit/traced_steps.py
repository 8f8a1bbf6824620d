"""Checks that new data suits the steps that Keras runs, and has it trace a step again if not."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists.model.fit.data_sets import DATA
from tf_policy_dists.specs.names import TreePath, leaves, tensor_name


class TracedSteps:
    """Remembers the ranks of the tensors that each step was traced for."""

    def __init__(self) -> None:
        self._ranks: dict[str, dict[TreePath, int]] = {"train": {}, "test": {}, "predict": {}}

    def prepare(self, model: keras.Model, step: str, data: Sequence[Any]) -> None:
        """Readies the step "train", "test" or "predict" for inputs, targets and weights.

        The first of `data` may be a data set of all three.
        """
        tensors = _tensors_in(data)
        if any(tf.string == x.dtype for x in tensors.values()) and model.jit_compile:
            # Keras only knows this of its own layers, and not of a user's, or of an unused column.
            warnings.warn(
                "XLA can't take strings. Proceeding with `jit_compile=False`.", stacklevel=4
            )
            model.jit_compile = False
            model.train_function = model.test_function = model.predict_function = None
        # Given [B] and later [B, 1], TensorFlow would trace a step for tensors of any rank.
        ranks = {path: tf.TensorShape(x.shape).rank for path, x in tensors.items()}
        traced = self._ranks[step]
        if any(traced.get(path, rank) != rank for path, rank in ranks.items()):
            setattr(model, f"{step}_function", None)
            traced.clear()
        traced |= ranks


def retraced_after_error(step: Callable[..., Any]) -> Callable[..., Any]:
    """Has Keras make a new function once `step` raises, as it does when it refuses its data.

    Only a function's first trace may make variables, so corrected data would fail in the old one.
    """

    @functools.wraps(step)
    def guarded(model: keras.Model, data: Any) -> Any:
        try:
            return step(model, data)
        except Exception:
            model.train_function = model.test_function = None
            raise

    return guarded


def check_replicas_can_share(model: keras.Model, data: Sequence[Any]) -> None:
    """Keras starts `fit` and `evaluate` by averaging the replicas' batches, which needs numbers."""
    strategy = model.distribute_strategy
    if strategy.num_replicas_in_sync == 1 or len(strategy.extended.worker_devices) == 1:
        return
    for path, x in _tensors_in(data).items():
        if (dtype := tf.as_dtype(x.dtype)) in (tf.string, tf.bool):
            raise TypeError(
                "Keras can't spread strings or bools over the devices of a strategy, but "
                f"{tensor_name(path)!r} is {dtype.name}. Give a bool as 0 or 1. For strings, fit "
                "on one device, or look them up before the model."
            )


def _tensors_in(data: Sequence[Any]) -> dict[TreePath, Any]:
    """The arrays of inputs, targets and weights by path, or the specs of a data set of them."""
    if isinstance(data[0], tf.data.Dataset):
        data = keras.utils.unpack_x_y_sample_weight(data[0].element_spec)
    named = dict(zip(DATA, data, strict=False))
    return {path: x for path, x in leaves(named) if hasattr(x, "shape") and hasattr(x, "dtype")}
