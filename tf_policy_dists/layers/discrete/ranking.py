"""The head for ordered slates."""

from typing import Any

import tensorflow as tf

from tf_policy_dists.distributions.discrete.ranking import Ranking
from tf_policy_dists.layers.head import PolicyHead, register_head
from tf_policy_dists.specs.numbers import positive_int


@register_head
class RankingHead(PolicyHead):
    """A slate of k distinct items out of N, best first, as int64 [..., k].

    `params` is the items' logits and `action_mask` their mask, both [..., N]. `log_probs` is
    [..., k], one per place. The output has `entropy` if k is 1 or N^k is at most 4096, and else
    `entropy_estimate`. With fewer than k items allowed, the remaining places hold -1 and add 0.
    With `project=False` the input is the logits. See `PolicyHead` for the call and for further
    arguments, and `Ranking` for the maths. For items that differ at each call, use `PointerHead`.

    Args:
        size: The number of items, N.
        top_k: The number of places, k. By default every item is ranked.

    Example:
        >>> head = tpd.RankingHead(4, top_k=2, project=False)
        >>> scores = tf.constant([[1.0, 9.0, 3.0, 5.0]])
        >>> head(scores, action_mask=[1, 0, 1, 1], deterministic=True)["sample"].numpy()
        array([[3, 2]])
    """

    def __init__(self, size: int, top_k: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = positive_int(size, "size")
        self.top_k = self.size if top_k is None else positive_int(top_k, "top_k")
        if self.top_k > self.size:
            raise ValueError(
                f"`top_k` must be at most the number of items, {size}. Received: {top_k}. "
                "Leave it out to rank every item."
            )

    @property
    def params_size(self) -> int:
        return self.size

    @property
    def mask_size(self) -> int:
        return self.size

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Ranking:
        return Ranking(params, self.top_k, action_mask)

    def describe_actions(self) -> dict[str, Any]:
        return {"type": "MultiDiscrete", "nvec": [self.size] * self.top_k}

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "size": self.size, "top_k": self.top_k}
