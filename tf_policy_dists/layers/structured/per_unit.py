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
from tf_policy_dists.layers.sequence_mask import sequence_mask
from tf_policy_dists.layers.structured.composite import as_head
from tf_policy_dists.layers.structured.delegating import DelegatingHead
from tf_policy_dists.specs.action_spaces import per_unit, subspaces, unit_axes_of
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

    def _inner_unit_axes(self) -> int:
        """The unit axes of `inner`, if that has units too. They come after this head's."""
        space = self.inner.describe_actions()
        while space["type"] in ("Dict", "Tuple"):
            space = next(iter(subspaces(space).values()))
        return unit_axes_of(space)

    def _per_unit(self, params: tf.Tensor, action_mask: Any, present: Any) -> PerUnit:
        """`present` is None, or has every leading axis of `params`."""
        inner_axes = self._inner_unit_axes()

        def checked(mask: Any) -> Any:
            if not hasattr(mask, "shape"):
                return mask
            axes = self.unit_axes + inner_axes
            return with_clear_rows(tf.convert_to_tensor(mask), params, "action_mask", axes, 1)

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
        inputs = keras.tree.flatten(features)
        present = self._read_present(present, inputs[0])
        if present is not None:
            # A pointer's candidates that several units share belong to none of them.
            cleaned = [
                x if index and _is_shared(x, present) else _without_absent(x, present)
                for index, x in enumerate(inputs)
            ]
            params = self.compute_params(keras.tree.pack_sequence_as(features, cleaned))
            params = keep_where(present[..., None], params, _ABSENT)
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

    def _read_present(self, present: TensorLike, features: tf.Tensor) -> tf.Tensor | None:
        """Joins `present` with any Keras mask, as bool with every leading axis of `features`."""
        inner_axes = self._inner_unit_axes()
        check_unit_axes(features, self.unit_axes + inner_axes, "`features`")
        padding = sequence_mask(features, features.shape.rank - 1)
        if present is None:
            return padding
        present = presence(present, merge_last_axes(features, inner_axes + 1), self.unit_axes)
        present = present[(..., *[None] * inner_axes)]
        return present if padding is None else present & padding

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        """A step of a sequence is padding if all its units are."""
        mask = next(iter(keras.tree.flatten(previous_mask)), None)
        row_rank = len(keras.tree.flatten(inputs)[0].shape) - 1
        row_rank -= self.unit_axes + self._inner_unit_axes()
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


def _is_shared(features: tf.Tensor, present: tf.Tensor) -> bool:
    return any(own == 1 != size for own, size in zip(features.shape, present.shape, strict=False))


def _without_absent(features: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
    """Zeroes the features of absent units: a NaN there would reach the weights' gradient."""
    flags = present[(..., *[None] * (features.shape.rank - present.shape.rank))]
    # As a layer, it passes on any Keras mask, which a pointer reads.
    return keras.layers.Lambda(
        lambda x: keep_where(flags, x, 0), mask=lambda _, mask: mask, autocast=False, name="present"
    )(features)
