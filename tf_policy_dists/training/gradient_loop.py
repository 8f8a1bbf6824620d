"""Compiled training and scoring for the networks that learn beside an algorithm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.compilation import shared_program
from tf_policy_dists.training.networks.variable_names import Variables, name_optimizer_variables

Metrics = dict[str, tf.Tensor]
# From a minibatch and a seed for TensorFlow's stateless random ops, to the loss and the metrics.
Loss = Callable[[Any, tf.Tensor], tuple[tf.Tensor, Metrics]]

# Rows are scored this many at a time, which bounds the memory that images need.
SCORING_BATCH = 1024


class GradientLoop:
    """Takes an Adam step for each of many minibatches, in one compiled call.

    Args:
        loss: What to minimise.
        tags: The names of the metrics that `loss` gives.
        trained: The variables to change.
        cluster: The workers over which gradients and metrics are averaged.
        jit_compile: Whether XLA may compile the loop.
        after_step: Called inside the loop, with each step's averaged metrics.
    """

    def __init__(
        self,
        loss: Loss,
        tags: Sequence[str],
        trained: Variables,
        cluster: Cluster,
        jit_compile: bool,
        after_step: Callable[[Metrics], object] = lambda _: None,
    ) -> None:
        self._loss, self._tags, self._trained = loss, tags, trained
        self._cluster, self._after_step = cluster, after_step
        self.optimizer = keras.optimizers.Adam()
        self.optimizer.build(list(trained.values()))
        # XLA can't compile an exchange between workers.
        self._function = shared_program(self._run, jit_compile and cluster.size == 1)

    def __call__(
        self, steps: Any, schedule: np.ndarray, learning_rate: float, random: np.random.Generator
    ) -> dict[str, float]:
        """Trains, and returns the mean of each metric. Every new shape is compiled anew.

        Args:
            steps: A nest of arrays or tensors [T, ...].
            schedule: Integers [M, ...]: the rows of `steps` in each of M minibatches.
            learning_rate: Adam's.
            random: The source of seeds.
        """
        arguments = (steps, schedule, np.float32(learning_rate), random.integers(2**31))
        means = self._function(*tf.nest.map_structure(tf.convert_to_tensor, arguments))
        return dict(zip(self._tags, means.numpy().tolist(), strict=True))

    def optimizer_variables(self, owner: str) -> Variables:
        """Adam's state, under names that start with "optimizer/OWNER/"."""
        named = name_optimizer_variables(self.optimizer, self._trained)
        return {name.replace("/", f"/{owner}/", 1): variable for name, variable in named.items()}

    def _run(self, steps: Any, schedule: tf.Tensor, rate: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        self.optimizer.learning_rate.assign(rate)
        variables, count = list(self._trained.values()), schedule.shape[0]

        def gradient_step(index: tf.Tensor, totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            minibatch = tf.nest.map_structure(lambda x: tf.gather(x, schedule[index]), steps)
            with tf.GradientTape() as tape:
                loss, metrics = self._loss(minibatch, tf.stack([tf.cast(seed, tf.int32), index]))
            gradients = tape.gradient(
                loss, [variable.value for variable in variables], unconnected_gradients="zero"
            )
            *gradients, means = self._cluster.mean(
                [*map(tf.convert_to_tensor, gradients), tf.stack([metrics[x] for x in self._tags])]
            )
            self.optimizer.apply(gradients, variables)
            self._after_step(dict(zip(self._tags, tf.unstack(means), strict=True)))
            return index + 1, totals + means

        _, totals = tf.while_loop(
            lambda index, _: index < count,
            gradient_step,
            (tf.constant(0), tf.zeros(len(self._tags))),
            parallel_iterations=1,
        )
        return totals / count


class RowScorer:
    """Applies a function that scores each row to any number of rows.

    Args:
        function: From a nest of tensors [B, ...] to a tensor [B, ...].
    """

    def __init__(self, function: Callable[[Any], tf.Tensor]) -> None:
        self._function = function
        self._traced: dict[tuple, Any] = {}

    def __call__(self, steps: Any) -> np.ndarray:
        arrays = tf.nest.flatten(steps)
        if (shapes := tuple(array.shape[1:] for array in arrays)) not in self._traced:
            layout = tf.nest.map_structure(lambda _: 0, steps)
            self._traced[shapes] = tf.function(
                lambda *flat: self._function(tf.nest.pack_sequence_as(layout, flat)),
                autograph=False,
            ).get_concrete_function(*(tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in arrays))
        batches = (
            [tf.constant(array[start : start + SCORING_BATCH]) for array in arrays]
            for start in range(0, len(arrays[0]), SCORING_BATCH)
        )
        return np.concatenate([self._traced[shapes](*batch).numpy() for batch in batches])


def shuffled_minibatches(
    count: int, minibatches: int, batch_size: int, epochs: int, random: np.random.Generator
) -> np.ndarray:
    """Int32 [epochs * minibatches, batch_size]. An epoch repeats none of the `count` rows."""
    orders = [random.permutation(count)[: minibatches * batch_size] for _ in range(epochs)]
    return np.reshape(orders, (-1, batch_size)).astype(np.int32)
