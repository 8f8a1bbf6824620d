"""The head for parameterised actions."""

from collections.abc import Sequence
from typing import Any, Self

import tensorflow as tf

from tf_policy_dists.distributions.math.rows import join_parts
from tf_policy_dists.distributions.structured.parameterized import (
    Parameterized,
    check_alternatives,
    has_no_action,
)
from tf_policy_dists.layers.discrete.categorical import MultiCategoricalHead
from tf_policy_dists.layers.head import PolicyHead, register_head
from tf_policy_dists.layers.structured.composite import as_head
from tf_policy_dists.layers.structured.delegating import DelegatingHead
from tf_policy_dists.masks.parser import split_one_of
from tf_policy_dists.masks.tensors import flat_mask


@register_head
class ParameterizedHead(DelegatingHead):
    """Chooses one of n alternatives, each with its own action space: Gymnasium's `OneOf`.

    `sample` is `(index [...], (an action for each alternative, ...))`, of which only the chosen
    one counts. `raw_sample`, `log_probs`, `part_log_probs` and `part_entropies` are nested
    likewise, and the last two sum to the totals. `params` is the choice's, then each
    alternative's. See `PolicyHead` for the call and `Parameterized` for the maths.

    `action_mask` is one array [..., n] for the choice; or, as in Gymnasium, a tuple with a mask or
    None for each alternative, to which the choice's mask may be added as a last entry. An
    alternative that its mask leaves with no action is never chosen.

    With a `PointerHead` inside, the input is `[query, candidates]`: other heads read the query.

    Args:
        alternatives: A list of heads, or of dicts and tuples of heads.
        choice: A head with the branches [n]. By default a `MultiCategoricalHead`. Your own needs
            `branches`, and its distribution `branches` and `log_probs()`.

    Example:
        >>> head = tpd.ParameterizedHead([tpd.GaussianHead(2), tpd.MultiCategoricalHead([3])])
        >>> index, (kick, turn) = head(tf.zeros([1, 8]), action_mask=(None, [0, 0, 0]))["sample"]
        >>> index.numpy(), kick.shape
        (array([0]), TensorShape([1, 2]))
    """

    def __init__(
        self, alternatives: Sequence[Any], choice: PolicyHead | None = None, **kwargs: Any
    ) -> None:
        check_alternatives(alternatives, choice)
        heads = list(map(as_head, alternatives))
        if choice is None:
            choice = MultiCategoricalHead(
                [len(heads)], project=any(h.project for h in heads), dtype=heads[0].dtype_policy
            )
        super().__init__([as_head(choice), *heads], **kwargs)

    @property
    def choice(self) -> PolicyHead:
        """The head that picks the index."""
        return self._heads[0]

    @property
    def alternatives(self) -> tuple[PolicyHead, ...]:
        """The alternatives' heads."""
        return tuple(self._heads)[1:]

    @property
    def mask_size(self) -> tuple[Any, ...]:
        """Each alternative's mask width or None, and last the choice's."""
        return tuple(head.mask_size for head in (*self.alternatives, self.choice))

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Parameterized:
        choice_params, *pieces = self._split_params(params)
        *masks, choice_mask = split_one_of(action_mask, len(pieces))
        parts = zip(self.alternatives, pieces, masks, strict=True)
        alternatives = [head.distribution(piece, mask) for head, piece, mask in parts]
        # Even with no mask, a pointer's list may be empty or all padding.
        if self._list_input or any(mask is not None for mask in masks):
            usable = join_parts([~has_no_action(part)[..., None] for part in alternatives])
            if choice_mask is not None:
                usable &= flat_mask(choice_mask, [len(masks)], params)
            choice_mask = usable
        return Parameterized(self.choice.distribution(choice_params, choice_mask), alternatives)

    def describe_actions(self) -> dict[str, Any]:
        return {"type": "OneOf", "spaces": [head.describe_actions() for head in self.alternatives]}

    @classmethod
    def _from_heads(cls, heads: Sequence[PolicyHead], **config: Any) -> Self:
        return cls(heads[1:], heads[0], **config)
