"""The compiled loop over minibatches that every algorithm, reward signal and cloning runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.gradients.compilation import compiled
from tf_policy_dists.training.gradients.gradient_step import (
    GRADIENT_NORM,
    Metrics,
    descend,
    scalar_metrics,
)

# The loop adds up metrics in a vector, which it must make before a trace tells how many there are.
MAX_METRICS = 256


class MinibatchLoop:
    """Calls `step` on each of many minibatches, in one compiled call.

    Args:
        step: From a minibatch, its number and the call's `constants`, to scalar metrics and whether
            the loop should go on.
        cluster: The workers with which `step` exchanges gradients.
        in_xla: Whether XLA compiles the loop.
    """

    def __init__(
        self, step: Callable[..., tuple[Metrics, Any]], cluster: Cluster, in_xla: bool
    ) -> None:
        self._step, self._tags = step, list[str]()
        self._compiled = compiled(self._run, in_xla=in_xla, cluster=cluster)

    def __call__(
        self, steps: Any, schedule: np.ndarray, used: int, *constants: Any
    ) -> dict[str, float]:
        """Returns the mean of each metric. Every new shape is compiled anew.

        Args:
            steps: A nest of arrays or tensors [T, ...].
            schedule: Integers [M, B]: the rows of `steps` in each of M minibatches.
            used: How many of the minibatches to visit.
            constants: Arrays that are the same for each minibatch.
        """
        means = self._compiled(steps, schedule, np.int32(used), constants).numpy()
        return dict(zip(self._tags, means[: len(self._tags)].tolist(), strict=True))

    def _run(self, steps: Any, schedule: tf.Tensor, used: tf.Tensor, constants: Any) -> tf.Tensor:
        def visit(index: tf.Tensor, totals: tf.Tensor, _: tf.Tensor) -> tuple:
            rows = tf.gather(schedule, index)
            minibatch = tf.nest.map_structure(lambda x: tf.gather(x, rows), steps)
            metrics, goes_on = self._step(minibatch, index, *constants)
            if len(metrics) > MAX_METRICS:
                raise ValueError(f"A step may give {MAX_METRICS} metrics, not {len(metrics)}.")
            self._tags = list(metrics)
            values = tf.concat([list(metrics.values()), tf.zeros(MAX_METRICS - len(metrics))], 0)
            return index + 1, totals + values, goes_on

        start = (tf.constant(0), tf.zeros(MAX_METRICS), tf.constant(True))
        if schedule.shape[0] == 1:  # A loop takes longer to trace, even for a single turn.
            return visit(*start)[1]
        visited, totals, _ = tf.while_loop(
            lambda index, _, goes_on: (index < used) & goes_on, visit, start, parallel_iterations=1
        )
        return totals / tf.cast(visited, tf.float32)


class GradientLoop:
    """A `MinibatchLoop` that takes one step down a loss for each minibatch.

    Args:
        loss: From a minibatch, a seed for TensorFlow's stateless random ops and any coefficients,
            to the loss and the metrics.
        optimizer: An optimizer that is built for `trained`.
        trained: The variables to change.
        setup: Has the `cluster` over which gradients and metrics are averaged, and `in_xla`.
        reports_norm: Whether the metrics include `GRADIENT_NORM`.
        after_step: Called inside the loop, with each step's averaged metrics.
        goes_on: Says from a minibatch's averaged metrics whether to take its step and later ones.
    """

    def __init__(
        self,
        loss: Callable[..., tuple[tf.Tensor, Metrics]],
        optimizer: keras.Optimizer,
        trained: Sequence[keras.Variable],
        setup: Any,
        reports_norm: bool = False,
        after_step: Callable[[Metrics], object] = lambda _: None,
        goes_on: Callable[[Metrics], tf.Tensor] | None = None,
    ) -> None:
        def step(minibatch: Any, index: tf.Tensor, rates: tf.Tensor, seed: tf.Tensor) -> tuple:
            learning_rate, *coefficients = tf.unstack(rates)
            optimizer.learning_rate.assign(learning_rate)
            with tf.GradientTape() as tape:
                value, metrics = loss(minibatch, tf.stack([seed, index]), *coefficients)
            metrics = scalar_metrics(metrics, "`loss`")
            metrics = descend(optimizer, trained, value, tape, setup.cluster, metrics, goes_on)
            if not reports_norm:
                del metrics[GRADIENT_NORM]
            after_step(metrics)
            return metrics, True if goes_on is None else goes_on(metrics)

        self._loop = MinibatchLoop(step, setup.cluster, setup.in_xla)

    def __call__(
        self,
        steps: Any,
        schedule: np.ndarray,
        learning_rate: float,
        random: np.random.Generator,
        coefficients: Sequence[float] = (),
        used: int | None = None,
    ) -> dict[str, float]:
        """Trains on the first `used` minibatches, by default all. See `MinibatchLoop`.

        `coefficients` are further arguments of the loss, which may change from call to call.
        """
        rates = np.array([learning_rate, *coefficients], np.float32)
        seed = np.int32(random.integers(2**31))
        return self._loop(steps, schedule, len(schedule) if used is None else used, rates, seed)


def shuffled_minibatches(
    count: int, minibatches: int, batch_size: int, epochs: int, random: np.random.Generator
) -> np.ndarray:
    """Int32 [epochs * minibatches, batch_size]. An epoch repeats none of the `count` rows."""
    orders = [random.permutation(count)[: minibatches * batch_size] for _ in range(epochs)]
    return np.reshape(orders, (-1, batch_size)).astype(np.int32)
