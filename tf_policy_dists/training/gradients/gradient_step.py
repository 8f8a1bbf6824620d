"""One gradient step, and the optimizer of the built-in algorithms and reward signals."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists.training.cluster import Cluster

Metrics = dict[str, tf.Tensor]

GRADIENT_NORM = "Losses/Gradient Norm"


def descend(
    optimizer: keras.Optimizer,
    variables: Sequence[keras.Variable],
    loss: tf.Tensor,
    tape: tf.GradientTape,
    cluster: Cluster,
    metrics: Metrics,
    allows_step: Callable[[Metrics], tf.Tensor] | None = None,
) -> Metrics:
    """Changes `variables` by the mean over all workers of the gradient of `loss`.

    Returns the workers' means of `metrics`, and the `GRADIENT_NORM`. If there is an `allows_step`,
    it says from those whether to take the step.
    """
    # The tape can make the zeros of an unused variable only for TensorFlow's own variables.
    found = tape.gradient(loss, [x.value for x in variables], unconnected_gradients="zero")
    gradients = list(map(tf.convert_to_tensor, found))  # An embedding's gradient is sparse.
    if cluster.size > 1:  # One exchange carries everything, so it needs one dtype and known shapes.
        shaped = [tf.reshape(x, y.shape) for x, y in zip(gradients, variables, strict=True)]
        means = cluster.mean([tf.cast(x, tf.float32) for x in (*shaped, *metrics.values())])
        gradients = [tf.cast(x, y.dtype) for x, y in zip(means, variables, strict=False)]
        metrics = dict(zip(metrics, means[len(variables) :], strict=True))
    metrics = metrics | {GRADIENT_NORM: global_norm(gradients)}
    # Without this order, one gradient could read weights that another has already changed.
    with tf.control_dependencies([tf.group(gradients)]):
        if allows_step is None:
            optimizer.apply(gradients, variables)
        else:
            step = lambda: optimizer.apply(gradients, variables)  # noqa: E731
            tf.cond(allows_step(metrics), step, lambda: None)
    return metrics


def scalar_metrics(metrics: Any, source: str) -> Metrics:
    """The `metrics` that the user's method `source` gave, as float32. Raises unless scalars."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f"{source} must give a dict of metrics, not {metrics!r}. It may be empty.")
    scalars = {tag: tf.cast(value, tf.float32) for tag, value in metrics.items()}
    for tag, value in scalars.items():
        if value.shape.rank:
            raise ValueError(
                f"{source} must give scalar metrics, but {tag!r} has shape {value.shape}. Use "
                "tf.reduce_mean."
            )
    return scalars


class Adam(keras.optimizers.Adam):
    """Keras's Adam with its default settings, in one op for each variable.

    Keras's own step takes about 45 ops for each variable. For a small network that is half of an
    update's graph, and so half of the time to trace it, and to run it without XLA.

    Args:
        global_clipnorm: The largest norm of all gradients together, or None for no limit.
    """

    def __init__(self, global_clipnorm: float | None = None) -> None:
        super().__init__(global_clipnorm=global_clipnorm)

    def apply(
        self, grads: Sequence[tf.Tensor], trainable_variables: Sequence[keras.Variable]
    ) -> None:
        """Takes a step, given dense gradients for the variables that `build` got, in that order."""
        if self.global_clipnorm is not None:
            scale = tf.minimum(self.global_clipnorm / global_norm(grads), 1.0)
            grads = [x * tf.cast(scale, x.dtype) for x in grads]
        momentums, velocities = (
            [x.value.handle for x in self.variables if x.name.endswith(slot)]
            for slot in ("momentum", "velocity")
        )
        self.iterations.assign_add(1)
        dtypes = sorted({variable.dtype for variable in trainable_variables})
        scalars = {dtype: self._scalars(dtype) for dtype in dtypes}
        for variable, gradient, momentum, velocity in zip(
            trainable_variables, grads, momentums, velocities, strict=True
        ):
            tf.raw_ops.ResourceApplyAdam(
                var=variable.value.handle,
                m=momentum,
                v=velocity,
                grad=gradient,
                **scalars[variable.dtype],
            )
            if variable.constraint is not None:
                variable.assign(variable.constraint(variable))

    def _scalars(self, dtype: str) -> dict[str, tf.Tensor]:
        """The arguments of the op that are the same for all variables of one dtype."""
        step = tf.cast(self.iterations, dtype)
        beta_1, beta_2 = tf.constant(self.beta_1, dtype), tf.constant(self.beta_2, dtype)
        return {
            "lr": tf.cast(self.learning_rate, dtype),
            "beta1": beta_1,
            "beta2": beta_2,
            "beta1_power": beta_1**step,
            "beta2_power": beta_2**step,
            "epsilon": tf.constant(self.epsilon, dtype),
        }


def global_norm(gradients: Sequence[tf.Tensor]) -> tf.Tensor:
    """`tf.linalg.global_norm` as one product, which XLA compiles and runs sooner than many sums."""
    row = tf.concat([tf.reshape(tf.cast(x, tf.float32), [1, -1]) for x in gradients], 1)
    return tf.sqrt(tf.matmul(row, row, transpose_b=True)[0, 0])
