"""The Gumbel-softmax head."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_policy_dists.distributions.discrete.branches import OptionalBranches
from tf_policy_dists.distributions.discrete.categorical import check_temperature
from tf_policy_dists.distributions.discrete.gumbel_softmax import GumbelSoftmax
from tf_policy_dists.layers.discrete.categorical import BranchedHead
from tf_policy_dists.layers.head import register_head


@register_head
class GumbelSoftmaxHead(BranchedHead):
    """Discrete actions that a critic can differentiate. `params` is the logits, [..., N].

    One call gives the action in three forms: `sample`, int64 [..., K], for the environment;
    `raw_sample`, [..., N], relaxed; and `sample_onehot`, [..., N], straight-through (exact one-hots
    with the relaxed gradient). `given_action` may be indices or one-hots. See `PolicyHead` for the
    call and for further arguments, and `GumbelSoftmax` for the maths.

    Args:
        branches: The branch sizes, such as [3, 2, 4].
        temperature: That of `raw_sample`; `sample` follows softmax(logits) whatever it is.
            `head.temperature.assign(value)` changes it without retracing. 0 or less is refused.
        reparameterize: Whether gradients flow through `raw_sample` and `sample_onehot`. If not,
            the log-prob's gradient is the score function.
        optional_branches: As for `MultiCategoricalHead`.

    Example:
        >>> head = tpd.GumbelSoftmaxHead([3], temperature=0.5)
        >>> out = head(tf.zeros([1, 8]), action_mask=[1, 0, 1], deterministic=True)
        >>> print(out["raw_sample"].numpy(), out["sample_onehot"].numpy())
        [[0.5 0.  0.5]] [[1. 0. 0.]]
    """

    def __init__(
        self,
        branches: Sequence[int],
        temperature: float = 1.0,
        reparameterize: bool = True,
        optional_branches: OptionalBranches = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(branches, optional_branches, **kwargs)
        self.temperature = self.add_setting("temperature", temperature, check_temperature)
        self.reparameterize = reparameterize

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> GumbelSoftmax:
        temperature = tf.convert_to_tensor(self.temperature)
        return GumbelSoftmax(
            params,
            self.branches,
            action_mask,
            temperature,
            self.reparameterize,
            optional_branches=self.optional_branches,
        )

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "temperature": float(self.temperature.numpy()),
            "reparameterize": self.reparameterize,
        }
