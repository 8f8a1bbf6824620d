"""The epsilon-greedy head."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_policy_dists.distributions.discrete.branches import OptionalBranches
from tf_policy_dists.distributions.discrete.epsilon_greedy import EpsilonGreedy, check_epsilon
from tf_policy_dists.layers.discrete.categorical import BranchedHead
from tf_policy_dists.layers.head import register_head


@register_head
class EpsilonGreedyHead(BranchedHead):
    """Each branch's best action, or sometimes a random one, as int64 [..., K].

    `params` is the scores, [..., N]. Train them as Q-values: the log-probs and the entropy have no
    gradient. A greedy action's log-prob is log(1 - epsilon + epsilon / n) for n allowed actions,
    even with `deterministic=True`. With `project=False` the input is the scores. See `PolicyHead`
    for the call and for further arguments, and `EpsilonGreedy` for the maths.

    Args:
        branches: The branch sizes, such as [3, 2, 4].
        epsilon: Each branch's probability of a uniform choice among its allowed actions, from 0
            (greedy) to 1. `head.epsilon.assign(value)` changes it without retracing; an export
            keeps the value that it was written with.
        optional_branches: As for `MultiCategoricalHead`.

    Example:
        >>> head = tpd.EpsilonGreedyHead([3], epsilon=0.0, project=False)
        >>> head(tf.constant([[5.0, 2.0, 1.0]]), action_mask=[0, 1, 1])["sample"].numpy()
        array([[1]])
    """

    def __init__(
        self,
        branches: Sequence[int],
        epsilon: float = 0.1,
        optional_branches: OptionalBranches = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(branches, optional_branches, **kwargs)
        self.epsilon = self.add_setting("epsilon", epsilon, check_epsilon)

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> EpsilonGreedy:
        epsilon = tf.convert_to_tensor(self.epsilon)
        return EpsilonGreedy(
            params, self.branches, action_mask, epsilon, optional_branches=self.optional_branches
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "epsilon": float(self.epsilon.numpy())}
