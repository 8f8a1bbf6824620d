"""Wraps a head, to give its flat actions the shape, dtype and start of a space."""

import json
from collections.abc import Sequence
from typing import Any, Self

import tensorflow as tf

from tf_policy_dists.arguments import checked_when_run, last_size
from tf_policy_dists.distributions.structured.reshaped import Reshaped
from tf_policy_dists.layers.head import PolicyHead, register_head
from tf_policy_dists.layers.structured.delegating import DelegatingHead
from tf_policy_dists.masks import parser
from tf_policy_dists.masks.tensors import TENSORS
from tf_policy_dists.specs.action_spaces import ArraySpace


@register_head
class ReshapedHead(DelegatingHead):
    """`head`, with a `sample` in the shape, dtype and range of `space`. Other outputs stay flat.

    Args:
        head: A head whose actions are [..., A], or zero-based [..., K].
        space: A Box, Discrete, MultiDiscrete or MultiBinary, as `describe_actions` gives it.
    """

    def __init__(self, head: PolicyHead, space: dict[str, Any], **kwargs: Any) -> None:
        super().__init__([head], **kwargs)
        self._members = ArraySpace(space)
        # Stored as JSON text, because Keras would replace a dict and its lists by tracked copies.
        self._space = json.dumps(space)

    @property
    def mask_size(self) -> Any:
        return self._heads[0].mask_size

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Reshaped:
        if self._heads[0]._list_input:
            params = self._within_space(params)
        shape = self._members.shape
        if self._members.is_binary and parser.is_per_bit(action_mask, shape):
            axes = parser.bit_axes(parser.shape_of(action_mask), shape)
            action_mask = TENSORS.merge_last_axes(TENSORS.as_array(action_mask), axes)
        elif isinstance(self.mask_size, int):
            action_mask = parser.merge_grid(action_mask, shape, self.mask_size, TENSORS)
        action_mask = parser.unnest_branches(action_mask, shape, self.mask_size)
        return Reshaped(self._heads[0].distribution(params, action_mask), self._members)

    def _within_space(self, scores: tf.Tensor) -> tf.Tensor:
        """Returns a pointer's `scores` [..., N], or raises if the space has fewer than N values."""
        count, most = last_size(scores), min(self._members.branches)
        rule = f"The action space of this PointerHead has room for at most {most} candidates."
        remedy = "Give fewer, padding included; or use a larger space, or the PointerHead alone."
        if tf.is_tensor(count):
            return checked_when_run(
                scores, count <= most, f"{rule} {remedy}", "too_many_candidates"
            )
        if count > most:
            raise ValueError(f"{rule} Received {count}. {remedy}")
        return scores

    def describe_actions(self) -> dict[str, Any]:
        return json.loads(self._space)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "space": self.describe_actions()}

    @classmethod
    def _from_heads(cls, heads: Sequence[PolicyHead], **config: Any) -> Self:
        return cls(heads[0], **config)
