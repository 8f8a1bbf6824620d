"""The Dirichlet head, and the base that it shares with the Beta head."""

import math
import numbers
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.continuous.dirichlet import Dirichlet
from tf_policy_dists.distributions.math.numerics import softplus
from tf_policy_dists.layers.head import PolicyHead, register_head
from tf_policy_dists.specs.action_spaces import describe_box
from tf_policy_dists.specs.numbers import positive_int, python_number


class ConcentrationHead(PolicyHead):
    """A head whose `params` are unconstrained, and become concentrations through softplus."""

    def __init__(
        self, size: int, reparameterize: bool, min_concentration: float, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        min_concentration = python_number(min_concentration)
        is_number = isinstance(min_concentration, numbers.Real)
        if not (is_number and 0 < min_concentration < math.inf):
            raise ValueError(
                "`min_concentration` must be one number above 0, such as 1 or 0.001. "
                f"Received: {min_concentration!r}."
            )
        self.size = positive_int(size, "size")
        self.reparameterize = reparameterize
        self.min_concentration = float(min_concentration)

    def _concentration(self, params: tf.Tensor) -> tf.Tensor:
        """min_concentration + softplus(params)."""
        return softplus(params) + self.min_concentration

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "size": self.size,
            "reparameterize": self.reparameterize,
            "min_concentration": self.min_concentration,
        }


@register_head
class DirichletHead(ConcentrationHead):
    """Shares [..., A] that are at least 0 and sum to 1, from a `Dirichlet`.

    `params` is [..., A], the dense layer's output: the concentrations are `min_concentration` +
    softplus(params). `raw_sample` is the log of the shares, and `log_probs` is [..., 1]. See
    `PolicyHead` for the call and for further arguments, and `Dirichlet` for the maths.

    Args:
        size: The number of shares, A.
        reparameterize: Whether gradients flow through the sample, as SAC needs.
        min_concentration: Above 0. From 1 up, the density is bounded and has one peak. Below 1, it
            can favour shares that are nearly 0.

    Example:
        >>> head = tpd.DirichletHead(4)
        >>> head(tf.zeros([1, 8]), deterministic=True)["sample"].numpy()
        array([[0.25, 0.25, 0.25, 0.25]], dtype=float32)
    """

    def __init__(
        self,
        size: int,
        reparameterize: bool = False,
        min_concentration: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(size, reparameterize, min_concentration, **kwargs)

    @property
    def params_size(self) -> int:
        return self.size

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Dirichlet:
        return Dirichlet(self._concentration(params), self.reparameterize)

    def describe_actions(self) -> dict[str, Any]:
        return describe_box(np.zeros(self.size), np.ones(self.size), self.params_dtype)
