"""The masked multi-branch categorical head, and the base of every head with branches."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_policy_dists.distributions.discrete.blocks import SHORT_WIDTH
from tf_policy_dists.distributions.discrete.branches import (
    OptionalBranches,
    branch_sizes,
    optional_indices,
)
from tf_policy_dists.distributions.discrete.categorical import MultiCategorical, check_temperature
from tf_policy_dists.layers.head import PolicyHead, register_head


class BranchedHead(PolicyHead):
    """A head with one parameter and one mask entry for each action of each branch."""

    def __init__(
        self, branches: Sequence[int], optional_branches: OptionalBranches, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.branches = branch_sizes(branches)
        self.optional_branches = optional_indices(optional_branches, len(self.branches))

    @property
    def params_size(self) -> int:
        return sum(self.branches)

    @property
    def mask_size(self) -> int:
        return sum(self.branches)

    def describe_actions(self) -> dict[str, Any]:
        return {"type": "MultiDiscrete", "nvec": list(self.branches)}

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "branches": list(self.branches),
            "optional_branches": list(self.optional_branches),
        }


@register_head
class MultiCategoricalHead(BranchedHead):
    """One action from each of K branches, as int64 [..., K]. `params` is the logits, [..., N].

    See `PolicyHead` for the call and for further arguments, and `MultiCategorical` for the maths.

    Args:
        branches: The branch sizes, such as [3, 2, 4].
        temperature: If given, the logits are divided by it, and `head.temperature.assign(value)`
            changes it without retracing. A value of 0 or less is refused.
        optional_branches: True, or the indices of the branches that are out of play where their
            mask allows nothing. There they give 0 and add 0, and the row stays valid.

    Example:
        >>> head = tpd.MultiCategoricalHead([3, 2])
        >>> head(tf.zeros([1, 8]), action_mask=[0, 0, 1, 1, 0])["sample"].numpy()
        array([[2, 0]])
    """

    _optional_setting = "temperature"

    def __init__(
        self,
        branches: Sequence[int],
        temperature: float | None = None,
        optional_branches: OptionalBranches = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(branches, optional_branches, **kwargs)
        self.temperature = None
        if temperature is not None:
            self.temperature = self.add_setting("temperature", temperature, check_temperature)

    def _has_rows_innermost(self) -> bool:
        return max(self.branches) <= SHORT_WIDTH

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> MultiCategorical:
        temperature = None if self.temperature is None else tf.convert_to_tensor(self.temperature)
        return MultiCategorical(
            params,
            self.branches,
            action_mask,
            temperature,
            optional_branches=self.optional_branches,
        )

    def get_config(self) -> dict[str, Any]:
        temperature = None if self.temperature is None else float(self.temperature.numpy())
        return {**super().get_config(), "temperature": temperature}
