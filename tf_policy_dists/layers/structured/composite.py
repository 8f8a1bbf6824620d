"""The head for dicts and tuples of actions."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.structured.composite import Composite
from tf_policy_dists.layers.head import PolicyHead, register_head
from tf_policy_dists.layers.structured.delegating import DelegatingHead
from tf_policy_dists.masks.parser import split_parts
from tf_policy_dists.specs.nesting import Nesting


@register_head
class CompositeHead(DelegatingHead):
    """Independent heads on the same features, with actions nested in dicts and tuples.

    `sample`, `raw_sample`, `log_probs`, `part_log_probs` and `part_entropies` are nested like
    `parts`, and so is any other entry that every part has. `params` is the parts' side by side,
    by position or by sorted key. `action_mask` is nested likewise; a part that it leaves out, or
    gives as None, is unmasked. See `PolicyHead` for the call and `Composite` for the maths.

    If a part has no exact entropy, there is `entropy_estimate` and no `part_entropies`. A reloaded
    functional model returns lists in place of tuples, and heads and Gymnasium take both.

    With a `PointerHead` inside, the input is `[query, candidates]`: other heads read the query.

    Args:
        parts: A dict with string keys, or a tuple, of heads or further dicts and tuples. Each
            owns its weights, so initialisers and regularisers go to the parts. If all have
            `project=False`, the input is cut into their parameters.

    Example:
        >>> head = tpd.CompositeHead(
        ...     {"gear": tpd.MultiCategoricalHead([3]), "steer": tpd.GaussianHead(2)}
        ... )
        >>> out = head(tf.zeros([1, 8]), action_mask={"gear": [0, 0, 1]})
        >>> out["sample"]["gear"].numpy(), out["sample"]["steer"].shape
        (array([[2]]), TensorShape([1, 2]))
    """

    def __init__(self, parts: Any, **kwargs: Any) -> None:
        nesting = Nesting.of(parts, "parts")
        super().__init__([as_head(part) for part in nesting.unpack(parts, "parts")], **kwargs)
        self._nesting = nesting

    @property
    def parts(self) -> Any:
        """The heads, in a dict or tuple. A nested dict or tuple is a `CompositeHead` itself."""
        return self._nesting.pack(self._heads)

    @property
    def mask_size(self) -> Any:
        """The parts' mask widths, nested like them, with None for a part that takes no mask."""
        return self._nesting.pack(head.mask_size for head in self._heads)

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Distribution:
        takes_mask = [any(keras.tree.flatten(head.mask_size)) for head in self._heads]
        masks = split_parts(action_mask, self._nesting, takes_mask)
        parts = zip(self._heads, self._split_params(params), masks, strict=True)
        return Composite(self._nesting.pack(head.distribution(x, mask) for head, x, mask in parts))

    def describe_actions(self) -> dict[str, Any]:
        spaces = [head.describe_actions() for head in self._heads]
        if self._nesting.is_dict:
            return {"type": "Dict", "spaces": self._nesting.pack(spaces)}
        return {"type": "Tuple", "spaces": spaces}

    def get_config(self) -> dict[str, Any]:
        # Keras gives some dict keys, such as "class_name", a meaning, so store the keys as a list.
        keys = list(self._nesting.keys) if self._nesting.is_dict else None
        return {**super().get_config(), "keys": keys}

    @classmethod
    def _from_heads(cls, heads: Sequence[PolicyHead], **config: Any) -> Self:
        keys = config.pop("keys")
        return cls(dict(zip(keys, heads, strict=True)) if keys else heads, **config)


def as_head(part: Any) -> PolicyHead:
    """`part` if it is a head, or the `CompositeHead` of a dict or tuple."""
    if isinstance(part, Mapping | list | tuple):
        return CompositeHead(part)
    if not isinstance(part, PolicyHead):
        raise TypeError(
            f"Each part must be a head, such as GaussianHead(2), or a dict or tuple of heads. "
            f"Received: {part!r}. For a Gymnasium space, use head_for_space."
        )
    return part
