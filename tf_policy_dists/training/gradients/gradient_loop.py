"""The compiled minibatch loop of PPO, reward signals and cloning, and scoring without it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.gradients.adam import Adam, global_norm
from tf_policy_dists.training.gradients.compilation import as_tf_function, shared_program
from tf_policy_dists.training.networks.variable_names import Variables, name_optimizer_variables

Metrics = dict[str, tf.Tensor]
# From a minibatch, a seed for TensorFlow's stateless random ops, and any coefficients, to the loss
# and the metrics.
Loss = Callable[..., tuple[tf.Tensor, Metrics]]

GRADIENT_NORM = "Losses/Gradient Norm"
# Rows are scored in batches, which bounds the memory that images need. Each call has a cost, so
# small rows go in larger batches, of about this many input numbers.
SCORING_ROWS, SCORING_NUMBERS = (1024, 16384), 2**17


class GradientLoop:
    """Takes an Adam step for each of many minibatches, in one compiled call.

    Args:
        loss: What to minimise.
        tags: The names of the metrics that `loss` gives. The loop adds `GRADIENT_NORM` if named.
        trained: The variables to change.
        cluster: The workers over which gradients and metrics are averaged.
        jit_compile: Whether XLA may compile the loop.
        after_step: Called inside the loop, with each step's averaged metrics.
        max_gradient_norm: Longer gradients are scaled down to this.
        goes_on: Says from a minibatch's averaged metrics whether to take its step and later ones.
    """

    def __init__(
        self,
        loss: Loss,
        tags: Sequence[str],
        trained: Variables,
        cluster: Cluster,
        jit_compile: bool,
        after_step: Callable[[Metrics], object] = lambda _: None,
        max_gradient_norm: float | None = None,
        goes_on: Callable[[Metrics], tf.Tensor] | None = None,
    ) -> None:
        self._loss, self._tags, self._trained = loss, tags, trained
        self._cluster, self._after_step, self._goes_on = cluster, after_step, goes_on
        self.optimizer = Adam(global_clipnorm=max_gradient_norm)
        self.optimizer.build(list(trained.values()))
        # TensorFlow pairs the workers' exchanges by a number that it counts at each call of a plain
        # `tf.function`. A program counts at its trace, so workers would hang if only one retraced.
        is_alone = cluster.size == 1
        self._function = (
            shared_program(self._run, jit_compile) if is_alone else as_tf_function(self._run)
        )

    def __call__(
        self,
        steps: Any,
        schedule: np.ndarray,
        learning_rate: float,
        random: np.random.Generator,
        coefficients: Sequence[float] = (),
        used: int | None = None,
    ) -> dict[str, float]:
        """Trains, and returns the mean of each metric. Every new shape is compiled anew.

        Args:
            steps: A nest of arrays or tensors [T, ...].
            schedule: Integers [M, B]: the rows of `steps` in each of M minibatches.
            learning_rate: Adam's.
            random: The source of seeds.
            coefficients: Further arguments of the loss, which may change from call to call.
            used: How many of the minibatches to visit. By default, all.
        """
        rates = np.array([learning_rate, *coefficients], np.float32)
        counts = np.array(
            [len(schedule) if used is None else used, random.integers(2**31)], np.int32
        )
        arguments = tf.nest.map_structure(tf.convert_to_tensor, (steps, schedule, rates, counts))
        return dict(zip(self._tags, self._function(*arguments).numpy().tolist(), strict=True))

    def optimizer_variables(self, owner: str) -> Variables:
        """Adam's state, under names that start with "optimizer/OWNER/"."""
        named = name_optimizer_variables(self.optimizer, self._trained)
        return {name.replace("/", f"/{owner}/", 1): variable for name, variable in named.items()}

    def _run(self, steps: Any, schedule: tf.Tensor, rates: tf.Tensor, counts: tf.Tensor) -> Any:
        (learning_rate, *coefficients), (used, seed) = tf.unstack(rates), tf.unstack(counts)
        self.optimizer.learning_rate.assign(learning_rate)
        variables = list(self._trained.values())
        own_tags = [tag for tag in self._tags if tag != GRADIENT_NORM]

        def gradient_step(index: tf.Tensor, totals: tf.Tensor, goes_on: tf.Tensor) -> tuple:
            rows = schedule[index]
            minibatch = tf.nest.map_structure(lambda x: tf.gather(x, rows), steps)
            with tf.GradientTape() as tape:
                loss, metrics = self._loss(minibatch, tf.stack([seed, index]), *coefficients)
            *gradients, means = self._cluster.mean(
                [*gradients_of(loss, variables, tape), tf.stack([metrics[x] for x in own_tags])]
            )
            metrics = dict(zip(own_tags, tf.unstack(means), strict=True))
            if GRADIENT_NORM in self._tags:
                metrics[GRADIENT_NORM] = tf.cast(global_norm(gradients), tf.float32)
            if self._goes_on is None:
                self.optimizer.apply(gradients, variables)
            else:
                goes_on = self._goes_on(metrics)
                tf.cond(goes_on, lambda: self.optimizer.apply(gradients, variables), lambda: None)
            self._after_step(metrics)
            return index + 1, totals + tf.stack([metrics[x] for x in self._tags]), goes_on

        visited, totals, _ = tf.while_loop(
            lambda index, _totals, goes_on: (index < used) & goes_on,
            gradient_step,
            (tf.constant(0), tf.zeros(len(self._tags)), tf.constant(True)),
            parallel_iterations=1,
        )
        return totals / tf.cast(visited, tf.float32)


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
        size = np.clip(SCORING_NUMBERS // sum(map(math.prod, shapes)), *SCORING_ROWS)
        batches = (
            [tf.constant(array[start : start + size]) for array in arrays]
            for start in range(0, len(arrays[0]), size)
        )
        return np.concatenate([self._traced[shapes](*batch).numpy() for batch in batches])


def gradients_of(
    loss: tf.Tensor, variables: Iterable[keras.Variable], tape: tf.GradientTape
) -> list[tf.Tensor]:
    """Dense gradients, with zeros for a variable that the loss doesn't depend on."""
    # The tape can make such zeros only for TensorFlow's own variables.
    sources = [variable.value for variable in variables]
    gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient) for gradient in gradients]


def shuffled_minibatches(
    count: int, minibatches: int, batch_size: int, epochs: int, random: np.random.Generator
) -> np.ndarray:
    """Int32 [epochs * minibatches, batch_size]. An epoch repeats none of the `count` rows."""
    orders = [random.permutation(count)[: minibatches * batch_size] for _ in range(epochs)]
    return np.reshape(orders, (-1, batch_size)).astype(np.int32)
