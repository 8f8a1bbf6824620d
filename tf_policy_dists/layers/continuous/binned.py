"""The head for real actions in bins."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike
from tf_policy_dists.distributions.continuous.binned import BinGrid, Binned
from tf_policy_dists.distributions.discrete.blocks import SHORT_WIDTH
from tf_policy_dists.layers.head import PolicyHead, register_head
from tf_policy_dists.specs.action_spaces import describe_box
from tf_policy_dists.specs.numbers import positive_int


@register_head
class BinnedHead(PolicyHead):
    """Continuous actions [..., A], each entry the centre of one of `bins` equal intervals.

    `params` is the logits, [..., sum of the bins], and `raw_sample` the bins' indices, int64
    [..., A]. A given action is scored by the mass of its bin; `log_probs` is [..., A]. The head
    takes no mask. See `PolicyHead` for the call and for further arguments, and `Binned` for the
    maths.

    Args:
        size: The number of dimensions, A.
        bins: One number, or A. With an odd number, the middle of the range is an action. Bins too
            narrow for the head's dtype to tell apart are refused.
        low, high: One finite number each, or A.

    Example:
        >>> head = tpd.BinnedHead(1, bins=4, low=0.0, high=8.0, project=False)
        >>> head(tf.constant([[0.0, 3.0, 0.0, 2.0]]), deterministic=True)["sample"].numpy()
        array([[3.]], dtype=float32)
    """

    def __init__(
        self,
        size: int,
        bins: int | Sequence[int],
        low: TensorLike,
        high: TensorLike,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.size = positive_int(size, "size")
        grid = BinGrid(self.size, bins, low, high, self.params_dtype)
        self.bins, self.low, self.high = grid.counts, grid.low, grid.high

    @property
    def params_size(self) -> int:
        return sum(self.bins)

    def _has_rows_innermost(self) -> bool:
        return max(self.bins) <= SHORT_WIDTH

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Binned:
        return Binned(params, self.bins, self.low, self.high)

    def describe_actions(self) -> dict[str, Any]:
        return describe_box(self.low, self.high, self.params_dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "size": self.size,
            "bins": self.bins[0] if len(set(self.bins)) == 1 else list(self.bins),
            "low": self.low.tolist(),
            "high": self.high.tolist(),
        }
