"""The head for a mixture of Gaussians."""

import math
import numbers
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, static_bounds
from tf_policy_dists.distributions.continuous.gaussian import squash_bounds
from tf_policy_dists.distributions.continuous.mixture import MixtureGaussian, split_mixture
from tf_policy_dists.layers.continuous.normal import NormalHead
from tf_policy_dists.layers.head import register_head
from tf_policy_dists.specs.action_spaces import describe_box
from tf_policy_dists.specs.numbers import positive_int, python_number


@register_head
class MixtureGaussianHead(NormalHead):
    """Continuous actions [..., A] with several modes, from a `MixtureGaussian`.

    `params` is [..., C + 2CA]: the logits, each component's mu, then each one's log-sigma.
    `log_probs` is [..., 1], and `entropy_estimate` takes the place of `entropy`. The draw isn't
    reparameterised, so SAC can't train this head. See `PolicyHead` for the call, and `GaussianHead`
    for `log_sigma_min`, `log_sigma_max`, `condition_sigma`, `log_sigma_clip` and
    `log_sigma_initializer`. A free log-sigma is [C, A].

    Args:
        size: The number of dimensions, A.
        components: The number of Gaussians, C. One is chosen for the whole action.
        tanh_squash: Whether to squash the sample onto `low` to `high`, by default -1 to 1.
        low, high: One number each, or A. They need `tanh_squash`.
        spread: Components that start equal would learn the same. So a constant is added to the
            dense layer's mu, which spaces them evenly from -`spread` to `spread` in each dimension,
            before any squash. Give 0 if your initializers place them. With `project=False`
            nothing is added, since the input is the parameters.

    Example:
        >>> head = tpd.MixtureGaussianHead(1, components=3)
        >>> head.distribution(head(tf.zeros([1, 8]))["params"]).mu[0, :, 0].numpy()
        array([-0.5,  0. ,  0.5], dtype=float32)
    """

    def __init__(
        self,
        size: int,
        components: int,
        tanh_squash: bool = False,
        low: TensorLike = None,
        high: TensorLike = None,
        *,
        spread: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(size, **kwargs)
        self.components = positive_int(components, "components")
        self.tanh_squash = tanh_squash
        self._bounds = static_bounds(*squash_bounds(tanh_squash, low, high), self.size)
        self.low = None if low is None else self._bounds[0]
        self.high = None if high is None else self._bounds[1]
        spread = python_number(spread)
        if not (isinstance(spread, numbers.Real) and 0 <= float(spread) < math.inf):
            raise ValueError(f"`spread` must be a finite number, 0 or more. Received: {spread!r}.")
        self.spread = float(spread)

    @property
    def params_size(self) -> int:
        return self.components * (1 + 2 * self.size)

    @property
    def _log_sigma_shape(self) -> tuple[int, ...]:
        return (self.components, self.size)

    @property
    def _log_sigma_start(self) -> int:
        return self.components * (1 + self.size)

    def compute_params(self, features: tf.Tensor) -> tf.Tensor:
        params = super().compute_params(features)
        if not self.project or self.components == 1:
            return params
        # Each dimension starts one level further on, so that the means don't all lie on one line.
        # Stored weights are relative to these constants, which therefore must never change.
        levels = np.linspace(-self.spread, self.spread, self.components)
        order = np.add.outer(np.arange(self.components), np.arange(self.size)) % self.components
        offsets = np.pad(levels[order].ravel(), (self.components, order.size))
        return params + offsets.astype(self.params_dtype)

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> MixtureGaussian:
        logits, mu, log_sigma = split_mixture(params, self.components)
        options = (self.tanh_squash, self.low, self.high)
        return MixtureGaussian(logits, mu, self._clip_log_sigma(log_sigma), *options)

    def describe_actions(self) -> dict[str, Any]:
        return describe_box(*self._bounds, self.params_dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "components": self.components,
            "tanh_squash": self.tanh_squash,
            "low": np.asarray(self.low).tolist(),
            "high": np.asarray(self.high).tolist(),
            "spread": self.spread,
        }
