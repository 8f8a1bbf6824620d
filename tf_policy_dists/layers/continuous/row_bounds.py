"""The head for continuous actions whose bounds change from row to row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, check_rows_broadcast, named_inputs, with_width
from tf_policy_dists.distributions.continuous.gaussian import Gaussian
from tf_policy_dists.distributions.math.rows import join_parts
from tf_policy_dists.layers.continuous.normal import NormalHead
from tf_policy_dists.layers.head import register_head
from tf_policy_dists.specs.action_spaces import describe_box

_INPUTS = ("features", "low", "high")


@register_head
class RowBoundsHead(NormalHead):
    """Continuous actions [..., A], squashed onto bounds that are an input: a continuous mask.

    Call it as `head([features, low, high])`. The bounds have the rank of `features`, and width A or
    1. `params` is [..., 4A]: mu, log-sigma, low, high. Actions follow a squashed `Gaussian`, so
    log-probs and the entropy include each row's scale, and either side may be infinite. Where low
    equals high the action is that value, and the dimension adds 0 to log-prob, entropy and KL.
    Where they are swapped or NaN the action is 0, the log-prob is NaN and `valid` is false.

    Mixed precision never rounds the bounds, and half-precision bounds are refused. See
    `PolicyHead` for the rest of the call, and `GaussianHead` for `log_sigma_min`, `log_sigma_max`,
    `condition_sigma`, `log_sigma_clip` and `log_sigma_initializer`.

    A KL needs the same bounds on both sides. The parts of a `CompositeHead` share one input, so put
    this head beside one, not in it.

    Args:
        size: The number of dimensions, A.
        reparameterize: Whether gradients flow through the sample, as SAC needs.

    Example:
        >>> low, high = tf.constant([[0.0], [3.0]]), tf.constant([[10.0], [3.0]])
        >>> out = tpd.RowBoundsHead(1)([tf.zeros([2, 8]), low, high], deterministic=True)
        >>> out["sample"].numpy().tolist()
        [[5.0], [3.0]]
    """

    def __init__(self, size: int, reparameterize: bool = False, **kwargs: Any) -> None:
        super().__init__(size, **kwargs)
        self.reparameterize = reparameterize

    @property
    def params_size(self) -> int:
        return 4 * self.size

    def build(self, features_shape: Any) -> None:
        super().build(named_inputs(self, features_shape, _INPUTS)[0])

    def compute_params(self, features: Sequence[tf.Tensor]) -> tf.Tensor:
        """The parameters [..., 4A] for the inputs `[features, low, high]`."""
        features, low, high = named_inputs(self, features, _INPUTS)
        params = super().compute_params(features)
        low, high = self._bound(low, "low", params), self._bound(high, "high", params)
        return join_parts([params, low, high])

    def _bound(self, bound: TensorLike, name: str, params: tf.Tensor) -> tf.Tensor:
        bound = tf.convert_to_tensor(bound)
        if bound.dtype in (tf.float16, tf.bfloat16):
            raise TypeError(
                f"`{name}` must not be {bound.dtype.name}, which has already rounded it. Give the "
                'layers that compute it dtype="float32", and a subclassed model autocast=False.'
            )
        if bound.shape.rank != params.shape.rank:
            raise ValueError(
                f"`{name}` must have the rank of the features, {params.shape.rank}, as in "
                f"[batch, {self.size}]. Received shape {bound.shape}."
            )
        check_rows_broadcast(bound, params, name)
        if bound.shape[-1] == 1:
            bound = tf.concat([bound] * self.size, -1)
        bound = with_width(bound, self.size, name, "one per dimension; or width 1")
        return tf.cast(bound, self.params_dtype)

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Gaussian:
        normal, low, high = tf.split(params, [2 * self.size, self.size, self.size], -1)
        return Gaussian(*self._mu_and_log_sigma(normal), True, self.reparameterize, low, high)

    def describe_actions(self) -> dict[str, Any]:
        infinite = np.full(self.size, np.inf)
        return describe_box(-infinite, infinite, self.params_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "reparameterize": self.reparameterize}
