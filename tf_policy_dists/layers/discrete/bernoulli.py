"""The head for independent bits."""

from typing import Any

import tensorflow as tf

from tf_policy_dists.distributions.discrete.bernoulli import Bernoulli
from tf_policy_dists.distributions.discrete.branches import OptionalBranches, optional_indices
from tf_policy_dists.layers.head import PolicyHead, register_head
from tf_policy_dists.specs.numbers import positive_int


@register_head
class BernoulliHead(PolicyHead):
    """Independent bits, as int64 [..., A], for `MultiBinary`. `params` is the logits, [..., A].

    Each bit is a branch of two actions, off and on. So `action_mask`, `log_probs` and
    `sample_onehot` are [..., 2A], and `branch_log_probs` is [..., A]. See `PolicyHead` for the call
    and for further arguments, and `Bernoulli` for the maths and for masks of width A.

    Args:
        size: The number of bits, A.
        optional_branches: As for `MultiCategoricalHead`: the pair (0, 0) puts a bit out of play.

    Example:
        >>> head = tpd.BernoulliHead(2)
        >>> head(tf.zeros([1, 8]), action_mask=[0, 1, 1, 0])["sample"].numpy()
        array([[1, 0]])
    """

    def __init__(
        self, size: int, optional_branches: OptionalBranches = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.size = positive_int(size, "size")
        self.optional_branches = optional_indices(optional_branches, self.size)

    @property
    def params_size(self) -> int:
        return self.size

    @property
    def mask_size(self) -> int:
        return 2 * self.size

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Bernoulli:
        return Bernoulli(params, action_mask, optional_branches=self.optional_branches)

    def describe_actions(self) -> dict[str, Any]:
        return {"type": "MultiBinary", "n": self.size}

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "size": self.size,
            "optional_branches": list(self.optional_branches),
        }
