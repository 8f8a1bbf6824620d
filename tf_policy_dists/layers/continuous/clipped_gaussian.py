"""The clipped Gaussian head."""

from typing import Any

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, static_bounds
from tf_policy_dists.distributions.continuous.clipped_gaussian import ClippedGaussian
from tf_policy_dists.layers.continuous.normal import NormalHead
from tf_policy_dists.layers.head import register_head
from tf_policy_dists.specs.action_spaces import describe_box


@register_head
class ClippedGaussianHead(NormalHead):
    """Continuous actions [..., A] from a `ClippedGaussian`: normal draws, clamped to the bounds.

    `params` is [..., 2A]: mu (before any tanh), then log-sigma. `raw_sample` is the unclamped draw.
    `log_probs` and `entropy` count the probability that lies on the bounds. See `PolicyHead` for
    the call, and `GaussianHead` for `log_sigma_min`, `log_sigma_max`, `condition_sigma`,
    `log_sigma_clip` and `log_sigma_initializer`.

    Args:
        size: The number of dimensions, A.
        low, high: One number each, or A. Either side may be infinite.
        tanh_mean: Whether to squash the mean onto the bounds.
        reparameterize: Whether gradients flow through the sample.

    Example:
        >>> head = tpd.ClippedGaussianHead(1, low=0.0, high=2.0, project=False)
        >>> out = head(tf.constant([[5.0, 0.0]]), deterministic=True)
        >>> float(out["sample"][0, 0]), float(out["raw_sample"][0, 0])
        (2.0, 5.0)
    """

    def __init__(
        self,
        size: int,
        low: TensorLike = -1.0,
        high: TensorLike = 1.0,
        tanh_mean: bool = False,
        reparameterize: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(size, **kwargs)
        self.low, self.high = static_bounds(low, high, self.size)
        self.tanh_mean = tanh_mean
        self.reparameterize = reparameterize

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> ClippedGaussian:
        mu, log_sigma = self._mu_and_log_sigma(params)
        options = (self.low, self.high, self.tanh_mean, self.reparameterize)
        return ClippedGaussian(mu, log_sigma, *options)

    def describe_actions(self) -> dict[str, Any]:
        return describe_box(self.low, self.high, self.params_dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "low": self.low.tolist(),
            "high": self.high.tolist(),
            "tanh_mean": self.tanh_mean,
            "reparameterize": self.reparameterize,
        }
