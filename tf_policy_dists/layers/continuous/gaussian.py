"""The Gaussian head."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, static_bounds
from tf_policy_dists.distributions.continuous.gaussian import Gaussian, squash_bounds
from tf_policy_dists.distributions.math import large_batches
from tf_policy_dists.layers.continuous.normal import NormalHead
from tf_policy_dists.layers.head import register_head
from tf_policy_dists.specs.action_spaces import describe_box


@register_head
class GaussianHead(NormalHead):
    """Continuous actions [..., A] from a `Gaussian`. `params` is [..., 2A]: mu, then log-sigma.

    See `PolicyHead` for the call and for further arguments, and `Gaussian` for the maths.

    Args:
        size: The number of dimensions, A.
        tanh_squash: Whether to squash the sample onto `low` to `high`, by default -1 to 1.
        reparameterize: Whether gradients flow through the sample, as SAC needs. If not, the
            log-prob's gradient is the score function.
        log_sigma_min, log_sigma_max: The range that log-sigma is clipped to.
        condition_sigma: Whether log-sigma depends on the input, or is a free vector.
        low, high: One number each, or A. They need `tanh_squash`.
        log_sigma_clip: "hard" has no gradient past a limit. "smooth" keeps one, so a clipped
            value can come back; `params` then holds the value before the clip.
        log_sigma_initializer: For the free vector.

    Example:
        >>> head = tpd.GaussianHead(2, tanh_squash=True, low=0.0, high=10.0)
        >>> head(tf.zeros([1, 8]), deterministic=True)["sample"].numpy()
        array([[5., 5.]], dtype=float32)
    """

    def __init__(
        self,
        size: int,
        tanh_squash: bool = False,
        reparameterize: bool = False,
        log_sigma_min: float = -20.0,
        log_sigma_max: float = 2.0,
        condition_sigma: bool = True,
        low: TensorLike = None,
        high: TensorLike = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(size, log_sigma_min, log_sigma_max, condition_sigma, **kwargs)
        self.tanh_squash = tanh_squash
        self.reparameterize = reparameterize
        lows, highs = static_bounds(*squash_bounds(tanh_squash, low, high), self.size)
        self.low = None if low is None else lows
        self.high = None if high is None else highs

    def _has_rows_innermost(self) -> bool:
        return self.params_size <= large_batches.NARROW

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Gaussian:
        mu, log_sigma = self._mu_and_log_sigma(params)
        return Gaussian(mu, log_sigma, self.tanh_squash, self.reparameterize, self.low, self.high)

    def describe_actions(self) -> dict[str, Any]:
        bounds = static_bounds(*squash_bounds(self.tanh_squash, self.low, self.high), self.size)
        return describe_box(*bounds, self.params_dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "tanh_squash": self.tanh_squash,
            "reparameterize": self.reparameterize,
            "low": np.asarray(self.low).tolist(),
            "high": np.asarray(self.high).tolist(),
        }
