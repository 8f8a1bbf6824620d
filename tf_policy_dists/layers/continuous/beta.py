"""The Beta head."""

from typing import Any

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike
from tf_policy_dists.distributions.continuous.beta import Beta, finite_bounds
from tf_policy_dists.layers.continuous.dirichlet import ConcentrationHead
from tf_policy_dists.layers.head import register_head
from tf_policy_dists.specs.action_spaces import describe_box


@register_head
class BetaHead(ConcentrationHead):
    """Continuous actions [..., A] between finite bounds, from a `Beta`.

    `params` is [..., 2A], the dense layer's output: alpha, then beta, are `min_concentration` +
    softplus(params). `raw_sample` is the logit of the action's place between its bounds. See
    `PolicyHead` for the call and for further arguments, and `Beta` for the maths.

    Args:
        size: The number of dimensions, A.
        low, high: One finite number each, or A.
        reparameterize: Whether gradients flow through the sample, as SAC needs.
        min_concentration: Above 0. From 1 up, the density is bounded and has one peak. Below 1, it
            can pile up on the bounds.

    Example:
        >>> head = tpd.BetaHead(2, low=0.0, high=10.0)
        >>> head(tf.zeros([1, 8]), deterministic=True)["sample"].numpy()
        array([[5., 5.]], dtype=float32)
    """

    def __init__(
        self,
        size: int,
        low: TensorLike = 0.0,
        high: TensorLike = 1.0,
        reparameterize: bool = False,
        min_concentration: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(size, reparameterize, min_concentration, **kwargs)
        self.low, self.high = finite_bounds(low, high, self.size)

    @property
    def params_size(self) -> int:
        return 2 * self.size

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Beta:
        options = (self.low, self.high, self.reparameterize)
        return Beta.from_params(self._concentration(params), *options)

    def describe_actions(self) -> dict[str, Any]:
        return describe_box(self.low, self.high, self.params_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "low": self.low.tolist(), "high": self.high.tolist()}
