"""Heads that act uniformly at random. They have no weights, and ignore the features' values."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import leading_shape
from tf_policy_dists.distributions.continuous.uniform import Uniform
from tf_policy_dists.layers.discrete.bernoulli import BernoulliHead
from tf_policy_dists.layers.discrete.categorical import MultiCategoricalHead
from tf_policy_dists.layers.head import PolicyHead, register_head
from tf_policy_dists.specs.action_spaces import describe_box


class UniformHead(PolicyHead):
    """A head whose `params` are zeros."""

    def build(self, features_shape: Any) -> None:
        pass

    def compute_params(self, features: tf.Tensor) -> tf.Tensor:
        rows = leading_shape(tf.convert_to_tensor(features))
        return tf.zeros([*rows, self.params_size], self.params_dtype)


@register_head
class UniformCategoricalHead(UniformHead, MultiCategoricalHead):
    """Gives each allowed action of a branch the same probability."""


@register_head
class UniformBernoulliHead(UniformHead, BernoulliHead):
    """Sets each bit with probability 1/2, unless the mask fixes it."""


@register_head
class UniformBoxHead(UniformHead):
    """Uniform values between the lists `low` and `high`: integers if they are. It takes no mask."""

    def __init__(self, low: list[Any], high: list[Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.low, self.high = np.array(low), np.array(high)

    @property
    def params_size(self) -> int:
        return len(self.low)

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Uniform:
        return Uniform(params, self.low, self.high)

    def describe_actions(self) -> dict[str, Any]:
        dtype = "int64" if self.low.dtype.kind == "i" else self.params_dtype
        return describe_box(self.low, self.high, dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "low": self.low.tolist(), "high": self.high.tolist()}
