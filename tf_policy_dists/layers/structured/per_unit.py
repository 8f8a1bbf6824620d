"""The head for an action with a part for each unit, grid cell or future step."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike
from tf_policy_dists.distributions.math.numerics import keep_where
from tf_policy_dists.distributions.random.noise import Seed
from tf_policy_dists.distributions.structured.per_unit import PerUnit, check_unit_axes, presence
from tf_policy_dists.layers.head import (
    PolicyHead,
    current_params,
    deferred_validation,
    register_head,
)
from tf_policy_dists.layers.interception import HeadCall
from tf_policy_dists.layers.outputs import HeadOutput
from tf_policy_dists.layers.sequence_mask import sequence_mask
from tf_policy_dists.layers.structured.composite import as_head
from tf_policy_dists.layers.structured.delegating import DelegatingHead
from tf_policy_dists.specs.action_spaces import per_unit
from tf_policy_dists.specs.numbers import positive_int

# Every parameter of an absent unit has this value, so that stored `params` still show who was
# absent. It acts as 0 in any sum, and is exact in float32.
_ABSENT = 2.0**-100


@register_head
class PerUnitHead(DelegatingHead):
    """Applies `inner` to each of U units, grid cells or future steps, which make up one action.

    Call it as `head(features, action_mask=None, present=None)`, on features [..., U, F] and a mask
    [..., U, N]. U may differ at each call. `present`, bool [..., U], leaves units out, and so does
    a Keras mask on the features. An absent unit adds 0 to log-prob, entropy, KL and gradients,
    whatever its features, mask or given action hold, NaN included. Its `sample` is the greedy
    action for parameters of 0, such as the first allowed index.

    | output | shape |
    |---|---|
    | `total_log_probs`; `entropy`, `valid`, `part_log_probs`, `part_entropies` | [..., 1]; [...] |
    | `unit_log_probs`, which sum to the total | [..., U] |
    | `sample`, `params` and all others | as from `inner`, with the unit axes: [..., U, K] |

    An absent unit's `params` are all 2^-100, by which `distribution` knows it. `seed` and
    `deterministic` are for whole rows. See `PolicyHead` for them, and `PerUnit` for the maths.

    Args:
        inner: The head of one unit, or a dict or tuple of heads. All units share its weights.
        unit_axes: How many axes before the last run over units: 2 for a grid [B, H, W, F].

    Example:
        >>> head = tpd.PerUnitHead(tpd.MultiCategoricalHead([3, 2]))
        >>> out = head(tf.zeros([1, 4, 8]), present=[[True, True, False, False]])
        >>> out["sample"].shape, np.exp(out["unit_log_probs"]).round(2)
        (TensorShape([1, 4, 2]), array([[0.17, 0.17, 1.  , 1.  ]], dtype=float32))
    """

    def __init__(self, inner: Any, unit_axes: int = 1, **kwargs: Any) -> None:
        super().__init__([as_head(inner)], **kwargs)
        self.unit_axes = positive_int(unit_axes, "unit_axes")

    @property
    def inner(self) -> PolicyHead:
        """The head of one unit."""
        return self._heads[0]

    @property
    def mask_size(self) -> Any:
        """The mask's width for one unit."""
        return self.inner.mask_size

    def build(self, features_shape: Any) -> None:
        if not self.inner.built:
            self.inner.build(features_shape)

    def compute_params(self, features: Any) -> tf.Tensor:
        """The parameters [..., U, P] for `features` [..., U, F], with every unit present."""
        return self.inner.compute_params(features)

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> PerUnit:
        check_unit_axes(params, self.unit_axes, "`params`")
        is_absent = tf.reduce_any(tf.equal(params[..., :1], _ABSENT), -1)
        return self._per_unit(params, action_mask, ~is_absent)

    def _per_unit(self, params: tf.Tensor, action_mask: Any, present: Any) -> PerUnit:
        # An absent unit may be invalid, so `inner` mustn't raise for it.
        with deferred_validation() as validating_heads:
            inner = self.inner.distribution(params, action_mask)
        distribution = PerUnit(inner, self.unit_axes, present)
        if validating_heads:
            self._validate(distribution)
        return distribution

    def call(  # type: ignore[override]
        self,
        features: Any,
        action_mask: Any = None,
        present: TensorLike = None,
        given_action: Any = None,
        seed: Seed = None,
        deterministic: TensorLike = False,
    ) -> HeadOutput:
        first = keras.tree.flatten(features)[0]
        check_unit_axes(first, self.unit_axes, "`features`")
        flags = [
            presence(x, first)
            for x in (present, sequence_mask(first, first.shape.rank - 1))
            if x is not None
        ]
        if flags:
            present = functools.reduce(tf.logical_and, flags)
            cleaned = keras.tree.map_structure(lambda x: _without_absent(x, present), features)
            params = keep_where(present[..., None], self.compute_params(cleaned), _ABSENT)
        else:
            params = self.compute_params(features)
        with current_params():
            distribution = self._per_unit(params, action_mask, present)
        if self.validate_args:
            self._validate(distribution)
        call = HeadCall(
            self, distribution, action_mask, given_action, seed, deterministic, features
        )
        return self._answer(call, params)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        """A step of a sequence is padding if all its units are."""
        mask = next(iter(keras.tree.flatten(previous_mask)), None)
        row_rank = len(keras.tree.flatten(inputs)[0].shape) - 1 - self.unit_axes
        if mask is not None and len(mask.shape) > row_rank:
            axes = tuple(range(row_rank, len(mask.shape)))
            mask = keras.ops.any(mask, axes) if row_rank > 1 else None
        return None if mask is None else [mask] * self._output_count

    def _distributions_of_parts(self, distribution: Any) -> Sequence[Any]:
        return [distribution.inner]

    def describe_actions(self) -> dict[str, Any]:
        """That of `inner`, in which each array or OneOf also has the key "unit_axes"."""
        return per_unit(self.inner.describe_actions(), self.unit_axes)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "unit_axes": self.unit_axes}

    @classmethod
    def _from_heads(cls, heads: Sequence[PolicyHead], **config: Any) -> Self:
        return cls(heads[0], **config)


def _without_absent(features: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
    """Zeroes the features of absent units: a NaN there would reach the weights' gradient."""
    sizes = zip(features.shape, present.shape, strict=False)
    if any(own == 1 != size for own, size in sizes):
        return features  # Several units share them, as they may share a pointer's candidates.
    new_axes = features.shape.rank - present.shape.rank
    return keep_where(present[(..., *[None] * new_axes)], features, 0)
