"""The optimizer of the built-in algorithms and reward signals, and the gradients' norm."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import tensorflow as tf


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
            grads, _ = tf.clip_by_global_norm(grads, self.global_clipnorm, global_norm(grads))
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
    row = tf.concat([tf.reshape(gradient, [1, -1]) for gradient in gradients], 1)
    return tf.sqrt(tf.matmul(row, row, transpose_b=True)[0, 0])
