"""The base class of the heads that are made of other heads."""

import abc
import inspect
from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from tf_policy_dists.arguments import (
    is_input_list,
    last_size,
    leading_shape,
    named_inputs,
    with_width,
)
from tf_policy_dists.distributions.discrete.pointer import Pointer
from tf_policy_dists.distributions.math.rows import join_parts
from tf_policy_dists.distributions.structured.per_unit import PerUnit
from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.layers.sequence_mask import keeping_mask
from tf_policy_dists.layers.variables import variable_of_parts

_DENSE_ARGUMENTS = set(inspect.signature(PolicyHead.__init__).parameters) - {"validate_args"}


class DelegatingHead(PolicyHead):
    """A head with no weights of its own, whose `params` are those of `heads` side by side.

    A variable that exactly one part has, such as `epsilon`, is this head's attribute too. Setting
    `temperature`, `epsilon` or `noise_sigma` assigns to that variable in every part that has it.

    With a `PointerHead` among the parts the input is `[query, candidates]`, or `[query, scores]`
    for pointers with `project=False`, and the other parts read only the query. All pointers have
    the same N, so the width of `params` tells it.
    """

    temperature = variable_of_parts("temperature")
    epsilon = variable_of_parts("epsilon")
    noise_sigma = variable_of_parts("noise_sigma")
    kernel = variable_of_parts("kernel")
    bias = variable_of_parts("bias")
    log_sigma = variable_of_parts("log_sigma")

    def __init__(self, heads: Sequence[PolicyHead], **kwargs: Any) -> None:
        if misplaced := sorted(kwargs.keys() & _DENSE_ARGUMENTS):
            raise TypeError(
                f"{type(self).__name__} has no dense layer of its own. Received: {misplaced}. "
                "Give these arguments to its parts."
            )
        kwargs.setdefault("dtype", heads[0].dtype_policy)
        super().__init__(project=any(head.project for head in heads), **kwargs)
        if len(dtypes := {head.params_dtype for head in (self, *heads)}) > 1:
            raise ValueError(
                f"{type(self).__name__} and its parts must compute in one precision. "
                f"Received: {sorted(dtypes)}. Give each the same `dtype`."
            )
        if len(unit_axes := {head._all_unit_axes for head in heads}) > 1:
            raise ValueError(
                f"The parts of a {type(self).__name__} share their features, so they need the same "
                f"unit axes. Received: {sorted(unit_axes)}. For these parts in each unit, put this "
                "head inside a PerUnitHead. For an action beside the units', use a second head."
            )
        self._heads, self._all_unit_axes = list(heads), unit_axes.pop()
        if len(lists := {head._list_input for head in heads} - {None}) > 1:
            raise ValueError(
                f"The pointers in a {type(self).__name__} share one input, the candidates or their "
                "scores, so they need the same `project`. Received both True and False. For "
                "different inputs, give the model a head for each."
            )
        self._list_input = next(iter(lists), None)

    @classmethod
    @abc.abstractmethod
    def _from_heads(cls, heads: Sequence[PolicyHead], **config: Any) -> Self:
        """The head that `get_config` described, given its restored `heads`."""

    @property
    def params_size(self) -> int:
        sizes: list[Any] = [head.params_size for head in self._heads]
        # A pointer's width is None, and so is one that depends on the features, until built.
        return None if None in sizes else sum(sizes)  # type: ignore[return-value]

    @property
    def projection_size(self) -> int:
        return sum(head.projection_size for head in self._heads)

    def leaves(self) -> list[PolicyHead]:
        return [leaf for head in self._heads for leaf in head.leaves()]

    @property
    def _cuts_input(self) -> bool:
        """Whether the features are the parts' parameters. A pointer's are not among them."""
        return not self.project and self.projection_size > 0

    def build(self, features_shape: Any) -> None:
        features_shape, items_shape = self._features_and_items(features_shape)
        shapes = [features_shape] * len(self._heads)
        if self._cuts_input:
            super().build(features_shape)
            shapes = [(*features_shape[:-1], head.projection_size) for head in self._heads]
        for head, shape in zip(self._heads, shapes, strict=True):
            if not head.built:
                head.build(_inputs_of(head, shape, items_shape))

    def compute_params(self, features: Any) -> tf.Tensor:
        features, items = self._features_and_items(features)
        pieces = [features] * len(self._heads)
        if self._cuts_input:
            features = tf.convert_to_tensor(features)
            checked = with_width(features, self.projection_size, "features", "the parameters")
            pieces = tf.split(checked, [head.projection_size for head in self._heads], -1)
            if self._all_unit_axes:  # The Keras mask marks absent units, and a cut loses it.
                pieces = [_with_mask_of(features, x) for x in pieces]
        pairs = zip(self._heads, pieces, strict=True)
        return _joined([head.compute_params(_inputs_of(head, x, items)) for head, x in pairs])

    def _features_and_items(self, inputs: Any) -> tuple[Any, Any]:
        """What every part reads; and the candidates or scores that only pointers read, or None."""
        needs_query = self.project or len(self.leaves()) > 1
        if not self._list_input or not (needs_query or is_input_list(inputs)):
            return inputs, None
        features, items = named_inputs(self, inputs, ("query", self._list_input))
        return features, items

    def _split_params(self, params: tf.Tensor, heads: Any = None) -> list[tf.Tensor]:
        """The piece of `params` for each of `heads`, by default this head's own parts."""
        heads = heads or self._heads
        if any(leaf.params_size is None and not leaf._list_input for leaf in self.leaves()):
            raise ValueError(
                f"A part of this {type(self).__name__} takes the width of its `params` from the "
                "features, and the head isn't built. Call it on features first, or load it from a "
                "file."
            )
        if len(heads) == 1:
            return [params]
        count = self._count_candidates(params) if self._list_input else None
        return _split(params, [_params_width(head, count) for head in heads])

    def _count_candidates(self, params: tf.Tensor) -> Any:
        width, fixed = last_size(params), _params_width(self, 0)
        pointers = _params_width(self, 1) - fixed
        if isinstance(width, int) and (width < fixed or (width - fixed) % pointers):
            raise ValueError(
                f"`params` must have width {fixed} + {pointers} * N on its last axis, for N "
                f"candidates. Received shape {params.shape}."
            )
        return (width - fixed) // pointers

    def _params_output(self, params: tf.Tensor, distribution: Any) -> tf.Tensor:
        if not self._list_input:
            return params
        leaves = map(_of_one_unit, distribution.leaves())
        pointers = (leaf for leaf in leaves if isinstance(leaf, Pointer))
        pairs = zip(self.leaves(), self._split_params(params, self.leaves()), strict=True)
        return _joined(
            [head._params_output(x, next(pointers)) if head._list_input else x for head, x in pairs]
        )

    def get_config(self) -> dict[str, Any]:
        config = {k: v for k, v in super().get_config().items() if k not in _DENSE_ARGUMENTS}
        return {**config, "heads": list(map(keras.saving.serialize_keras_object, self._heads))}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        heads = list(map(keras.saving.deserialize_keras_object, config["heads"]))
        return cls._from_heads(**{**config, "heads": heads})


def _with_mask_of(features: tf.Tensor, piece: tf.Tensor) -> tf.Tensor:
    return keeping_mask(lambda _: piece, features)


def _of_one_unit(distribution: Any) -> Any:
    return _of_one_unit(distribution.inner) if isinstance(distribution, PerUnit) else distribution


def _params_width(head: PolicyHead, candidates: Any) -> Any:
    """The width of the `params` of `head`, for that many candidates."""
    return sum(candidates if leaf._list_input else leaf.params_size for leaf in head.leaves())


def _inputs_of(head: PolicyHead, features: Any, items: Any) -> Any:
    """What the part `head` is called on. `items` are the candidates or scores, or None."""
    if items is None or not head._list_input:
        return features
    return [features, items] if head.project or isinstance(head, DelegatingHead) else items


def _split(tensor: tf.Tensor, widths: Sequence[Any]) -> list[tf.Tensor]:
    """Cuts the last axis. A width that is an int stays known, even beside one that isn't."""
    pieces = tf.split(tensor, widths, -1)
    return [
        tf.reshape(piece, [*leading_shape(tensor), width])
        if piece.shape[-1] is None and isinstance(width, int)
        else piece
        for piece, width in zip(pieces, widths, strict=True)
    ]


def _joined(params: Sequence[tf.Tensor]) -> tf.Tensor:
    return join_parts(params) if len(params) > 1 else params[0]
