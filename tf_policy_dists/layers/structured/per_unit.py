"""The head for an action with a part for each unit, grid cell or future step."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, merge_last_axes
from tf_policy_dists.distributions.math.numerics import keep_where
from tf_policy_dists.distributions.random.noise import Seed
from tf_policy_dists.distributions.structured.per_unit import (
    PerUnit,
    check_unit_axes,
    presence,
    with_clear_rows,
)
from tf_policy_dists.layers.head import (
    PolicyHead,
    current_params,
    deferred_validation,
    register_head,
)
from tf_policy_dists.layers.interception import HeadCall
from tf_policy_dists.layers.outputs import HeadOutput
from tf_policy_dists.layers.sequence_mask import keeping_mask, sequence_mask
from tf_policy_dists.layers.structured.composite import as_head
from tf_policy_dists.layers.structured.delegating import DelegatingHead
from tf_policy_dists.specs.action_spaces import per_unit
from tf_policy_dists.specs.numbers import positive_int

# Every parameter of an absent unit has this value, so that stored `params` still show who was
# absent. It acts as 0 in any sum, and is exact in float32.
ABSENT_PARAMS = 2.0**-100


@register_head
class PerUnitHead(DelegatingHead):
    """Applies `inner` to each of U units, grid cells or future steps, which make up one action.

    Call it as `head(features, action_mask=None, present=None)`, on features [..., U, F] and a mask
    [..., U, N]. U may differ at each call. `present`, bool [..., U], leaves units out, and so does
    a Keras mask on the features. An absent unit adds 0 to log-prob, entropy, KL and gradients,
    whatever its features, mask or given action hold, NaN included. Its `sample` is the greedy
    action for parameters of 0, such as the first allowed index.

    A mask or `present` of size 1 on a unit axis stands for every unit. `act`, `fit` and exports
    accept NaN padding only in an input that goes straight to this head, since a layer would pass it
    on to its weights. Pad other inputs with zeros.

    | output | shape |
    |---|---|
    | `total_log_probs`; `entropy`, `valid`, `part_log_probs`, `part_entropies` | [..., 1]; [...] |
    | `unit_log_probs`, which sum to the total | [..., U] |
    | `sample`, `params` and all others | as from `inner`, with the unit axes: [..., U, K] |

    An absent unit's `params` are all 2^-100, by which `distribution` knows it, so store them
    unrounded. `seed` and `deterministic` are for whole rows. See `PolicyHead` for them, and
    `PerUnit` for the maths.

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
        self._all_unit_axes += self.unit_axes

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
        """The parameters [..., U, P] for `features` [..., U, F]. A Keras mask marks the absent."""
        return self._params_and_present(features, None)[0]

    def _params_and_present(self, features: Any, present: TensorLike) -> tuple[tf.Tensor, Any]:
        """The second is None if every unit is present, or has each leading axis of the first."""
        inputs = list(map(tf.convert_to_tensor, keras.tree.flatten(features)))
        first, inner_axes = inputs[0], self.inner._all_unit_axes
        check_unit_axes(first, self._all_unit_axes, "`features`")
        if present is not None:
            present = presence(present, merge_last_axes(first, inner_axes + 1), self.unit_axes)
            present = present[(..., *[None] * inner_axes)]
        if (is_real := sequence_mask(first, first.shape.rank - 1)) is not None:
            present = is_real if present is None else present & is_real
        if present is None:
            return self.inner.compute_params(features), None
        # A pointer keeps its candidates' NaN out of gradients by itself, and units may share them.
        cleaned = [_without_absent(first, present)] + [
            x if self._list_input or _is_shared(x, present) else _without_absent(x, present)
            for x in inputs[1:]
        ]
        params = self.inner.compute_params(keras.tree.pack_sequence_as(features, cleaned))
        return keep_where(present[..., None], params, ABSENT_PARAMS), present

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> PerUnit:
        check_unit_axes(params, self._all_unit_axes, "`params`")
        present = ~tf.reduce_any(tf.equal(params[..., :1], ABSENT_PARAMS), -1)
        has_all = not tf.is_symbolic_tensor(present) and tf.reduce_all(present)
        return self._per_unit(params, action_mask, None if has_all else present)

    def _per_unit(self, params: tf.Tensor, action_mask: Any, present: Any) -> PerUnit:
        inner_axes = self.inner._all_unit_axes

        def checked(mask: Any) -> Any:
            if not hasattr(mask, "shape"):
                return mask
            mask = tf.convert_to_tensor(mask)
            return with_clear_rows(mask, params, "action_mask", self._all_unit_axes, 1)

        action_mask = keras.tree.map_structure(checked, action_mask)
        if present is not None and inner_axes:
            present = tf.reduce_any(present, list(range(-inner_axes, 0)))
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
        params, present = self._params_and_present(features, present)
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
        row_rank = len(keras.tree.flatten(inputs)[0].shape) - 1 - self._all_unit_axes
        if mask is not None and len(mask.shape) > row_rank:
            axes = tuple(range(row_rank, len(mask.shape)))
            mask = keras.ops.any(mask, axes) if row_rank > 1 else None
        return None if mask is None else [mask] * self._output_count

    def describe_actions(self) -> dict[str, Any]:
        """That of `inner`, in which each array or OneOf also has the key "unit_axes"."""
        return per_unit(self.inner.describe_actions(), self.unit_axes)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "unit_axes": self.unit_axes}

    @classmethod
    def _from_heads(cls, heads: Sequence[PolicyHead], **config: Any) -> Self:
        return cls(heads[0], **config)


def _is_shared(features: tf.Tensor, present: tf.Tensor) -> bool:
    """Whether several units share `features`, as they may share their bounds."""
    return any(own == 1 != size for own, size in zip(features.shape, present.shape, strict=False))


def _without_absent(features: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
    """Zeroes the features of absent units: a NaN there would reach the weights' gradient."""
    flags = present[(..., *[None] * (features.shape.rank - present.shape.rank))]
    return keeping_mask(lambda x: keep_where(flags, x, 0), features)
