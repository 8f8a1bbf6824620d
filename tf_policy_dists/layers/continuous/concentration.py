"""What the Beta and Dirichlet heads share."""

import math
import numbers
from typing import Any

import tensorflow as tf

from tf_policy_dists.distributions.arguments import positive_int
from tf_policy_dists.distributions.math.numerics import softplus
from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.specs.numbers import python_number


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
