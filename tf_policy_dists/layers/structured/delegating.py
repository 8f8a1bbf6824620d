"""The base class of the heads that are made of other heads."""

import abc
import inspect
from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from tf_policy_dists.arguments import with_width
from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.layers.variables import variable_of_parts

_DENSE_ARGUMENTS = set(inspect.signature(PolicyHead.__init__).parameters) - {"validate_args"}


class DelegatingHead(PolicyHead):
    """A head with no weights of its own, whose `params` are those of `heads` side by side.

    A variable that exactly one part has, such as `epsilon`, is this head's attribute too. Setting
    `temperature`, `epsilon` or `noise_sigma` assigns to that variable in every part that has it.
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
        self._heads = list(heads)

    @classmethod
    @abc.abstractmethod
    def _from_heads(cls, heads: Sequence[PolicyHead], **config: Any) -> Self:
        """The head that `get_config` described, given its restored `heads`."""

    @property
    def params_size(self) -> int:
        sizes: list[Any] = [head.params_size for head in self._heads]
        # A part's width may depend on the features, and be None until it is built.
        return None if None in sizes else sum(sizes)  # type: ignore[return-value]

    @property
    def projection_size(self) -> int:
        return sum(head.projection_size for head in self._heads)

    def leaves(self) -> list[PolicyHead]:
        return [leaf for head in self._heads for leaf in head.leaves()]

    def build(self, features_shape: Any) -> None:
        if not self.project:
            super().build(features_shape)
        for head in self._heads:
            if not head.built:
                piece_shape = (*features_shape[:-1], head.projection_size)
                head.build(features_shape if self.project else piece_shape)

    def compute_params(self, features: tf.Tensor) -> tf.Tensor:
        inputs = [features] * len(self._heads)
        if not self.project:
            features = tf.convert_to_tensor(features)
            features = with_width(features, self.projection_size, "features", "the parameters")
            inputs = tf.split(features, [head.projection_size for head in self._heads], -1)
        pairs = zip(self._heads, inputs, strict=True)
        return tf.concat([head.compute_params(x) for head, x in pairs], -1)

    def _split_params(self, params: tf.Tensor) -> list[tf.Tensor]:
        """Each head's piece of `params`."""
        if self.params_size is None:
            raise ValueError(
                f"A part of this {type(self).__name__} takes the width of its `params` from the "
                "features, and the head isn't built. Call it on features first, or load it from a "
                "file."
            )
        return tf.split(params, [head.params_size for head in self._heads], -1)

    def get_config(self) -> dict[str, Any]:
        config = {k: v for k, v in super().get_config().items() if k not in _DENSE_ARGUMENTS}
        return {**config, "heads": list(map(keras.saving.serialize_keras_object, self._heads))}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        heads = list(map(keras.saving.deserialize_keras_object, config["heads"]))
        return cls._from_heads(**{**config, "heads": heads})
