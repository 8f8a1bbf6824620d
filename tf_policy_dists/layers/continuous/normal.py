"""What every head with a mean and a log-sigma shares."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.math import large_batches
from tf_policy_dists.distributions.math.numerics import smooth_clip
from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.specs.numbers import positive_int, python_number


class NormalHead(PolicyHead):
    """A head whose `params` are [..., 2A]: mu, then log-sigma. See `GaussianHead` for arguments.

    A subclass with another layout gives `_log_sigma_start` and `_log_sigma_shape`.
    """

    def __init__(
        self,
        size: int,
        log_sigma_min: float = -20.0,
        log_sigma_max: float = 2.0,
        condition_sigma: bool = True,
        *,
        log_sigma_clip: str = "hard",
        log_sigma_initializer: Any = "zeros",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_clip(log_sigma_min, log_sigma_max, log_sigma_clip)
        self.size = positive_int(size, "size")
        self.log_sigma_min = float(log_sigma_min)
        self.log_sigma_max = float(log_sigma_max)
        self.condition_sigma = condition_sigma
        self.log_sigma_clip = log_sigma_clip
        self.log_sigma_initializer = keras.initializers.get(log_sigma_initializer)

    @property
    def params_size(self) -> int:
        return 2 * self.size

    @property
    def _log_sigma_shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def _log_sigma_start(self) -> int:
        """How many parameters come before the log-sigmas."""
        return self.size

    @property
    def projection_size(self) -> int:
        log_sigmas = math.prod(self._log_sigma_shape) if self.condition_sigma else 0
        return self._log_sigma_start + log_sigmas

    def build(self, features_shape: Any) -> None:
        super().build(features_shape)
        if not self.condition_sigma:
            self.log_sigma = self.add_weight(
                shape=self._log_sigma_shape,
                initializer=self.log_sigma_initializer,
                autocast=False,
                name="log_sigma",
            )

    def compute_params(self, features: tf.Tensor) -> tf.Tensor:
        params = super().compute_params(features)
        widths = [self._log_sigma_start, math.prod(self._log_sigma_shape)]
        # A smooth clip is left to `_mu_and_log_sigma`: applying it twice would change the value.
        is_clipped = self.log_sigma_clip == "hard"
        if not self.condition_sigma:
            log_sigma = tf.reshape(keras.ops.cast(self.log_sigma, self.params_dtype), [-1])
            log_sigma += tf.zeros_like(params if widths[0] == widths[1] else params[..., :1])
            log_sigma = self._clip_log_sigma(log_sigma) if is_clipped else log_sigma
            return tf.concat([params, log_sigma], -1)
        if not is_clipped:
            return params
        low = np.repeat([-math.inf, self.log_sigma_min], widths).astype(self.params_dtype)
        high = np.repeat([math.inf, self.log_sigma_max], widths).astype(self.params_dtype)

        def clip(params: tf.Tensor, axis: int) -> tf.Tensor:
            shape = [-1, 1] if axis == 0 else [-1]
            return tf.clip_by_value(params, low.reshape(shape), high.reshape(shape))

        return self._along_params(clip, params)

    def _mu_and_log_sigma(self, params: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Splits `params` [..., 2A], and clips the log-sigma."""

        def split(params: tf.Tensor, axis: int) -> tuple[tf.Tensor, tf.Tensor]:
            mu, log_sigma = tf.split(params, 2, axis)
            return mu, self._clip_log_sigma(log_sigma)

        return self._along_params(split, params)

    def _along_params(self, function: Callable[[tf.Tensor, int], Any], params: tf.Tensor) -> Any:
        """Calls `function(params, axis)`, where `axis` holds the 2A entries.

        If the distribution will transpose a large batch, `function` gets it transposed too.
        """
        if self._has_rows_innermost() and large_batches.transposes_vectors(params):
            return large_batches.on_transposes(lambda params: function(params, 0), params)
        return function(params, -1)

    def _clip_log_sigma(self, log_sigma: tf.Tensor) -> tf.Tensor:
        """Limits `log_sigma` to this head's range, with a hard or a smooth clip."""
        # The limits are plain attributes, which may have been reassigned since the constructor.
        check_clip(self.log_sigma_min, self.log_sigma_max, self.log_sigma_clip)
        clip = smooth_clip if self.log_sigma_clip == "smooth" else tf.clip_by_value
        return clip(log_sigma, self.log_sigma_min, self.log_sigma_max)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "size": self.size,
            "log_sigma_min": self.log_sigma_min,
            "log_sigma_max": self.log_sigma_max,
            "condition_sigma": self.condition_sigma,
            "log_sigma_clip": self.log_sigma_clip,
            "log_sigma_initializer": keras.initializers.serialize(self.log_sigma_initializer),
        }


def check_clip(low: Any, high: Any, kind: str) -> None:
    """Raises unless the limits and the kind of a log-sigma clip make sense together."""
    low, high = python_number(low), python_number(high)
    received = f"Received: log_sigma_min={low!r}, log_sigma_max={high!r}."
    if not (isinstance(low, numbers.Real) and isinstance(high, numbers.Real)):
        raise TypeError(f"The log-sigma limits must be numbers; infinity means none. {received}")
    if not float(low) <= float(high):
        raise ValueError(
            f"`log_sigma_min` must not be above `log_sigma_max`. {received} Are they swapped?"
        )
    if kind not in ("hard", "smooth"):
        raise ValueError(f'`log_sigma_clip` must be "hard" or "smooth". Received: {kind!r}.')
    if kind == "smooth" and not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError(f"A smooth clip needs finite limits. {received} Use the hard clip.")
