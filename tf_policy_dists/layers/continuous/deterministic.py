"""The deterministic head."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, static_bounds
from tf_policy_dists.distributions.continuous.deterministic import (
    Deterministic,
    check_noise,
    clamp_bounds,
)
from tf_policy_dists.layers.head import PolicyHead, register_head
from tf_policy_dists.specs.action_spaces import describe_box
from tf_policy_dists.specs.numbers import positive_int


@register_head
class DeterministicHead(PolicyHead):
    """Continuous actions [..., A] from a `Deterministic` policy, as in DDPG and TD3.

    `params` is [..., A], the action before tanh, noise and clamping. Log-probs and the entropy are
    0, so train it through a critic. With `project=False` it wraps an action that a planner chose.
    See `PolicyHead` for the call and for further arguments, and `Deterministic` for the maths.

    Args:
        size: The number of dimensions, A.
        tanh_squash: Whether to squash onto the bounds, by default -1 to 1, instead of clamping.
        reparameterize: Whether gradients flow through the sample.
        low, high: One number each, or A. Either side may be infinite.
        noise_sigma: The standard deviation of Gaussian exploration noise, in the units of the
            action. Anneal it with `head.noise_sigma.assign(value)`. Greedy calls add no noise.
        noise_clip: The largest size of the noise.

    Example:
        >>> head = tpd.DeterministicHead(2, low=-1.0, high=1.0, project=False)
        >>> head(tf.constant([[0.5, 3.0]]))["sample"].numpy().tolist()
        [[0.5, 1.0]]
    """

    _optional_setting = "noise_sigma"

    def __init__(
        self,
        size: int,
        tanh_squash: bool = False,
        reparameterize: bool = True,
        low: TensorLike = None,
        high: TensorLike = None,
        noise_sigma: float | None = None,
        noise_clip: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_noise(noise_sigma, noise_clip)
        self.size = positive_int(size, "size")
        self.tanh_squash = tanh_squash
        self.reparameterize = reparameterize
        lows, highs = static_bounds(*clamp_bounds(tanh_squash, low, high), self.size)
        self.low = None if low is None else lows
        self.high = None if high is None else highs
        self.noise_sigma = None
        if noise_sigma is not None:
            self.noise_sigma = self.add_setting("noise_sigma", float(noise_sigma), check_noise)
        self.noise_clip = None if noise_clip is None else float(noise_clip)

    @property
    def params_size(self) -> int:
        return self.size

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Deterministic:
        sigma = None if self.noise_sigma is None else tf.convert_to_tensor(self.noise_sigma)
        options = (self.tanh_squash, self.reparameterize, self.low, self.high)
        return Deterministic(params, *options, sigma, self.noise_clip)

    def describe_actions(self) -> dict[str, Any]:
        bounds = static_bounds(*clamp_bounds(self.tanh_squash, self.low, self.high), self.size)
        return describe_box(*bounds, self.params_dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "size": self.size,
            "tanh_squash": self.tanh_squash,
            "reparameterize": self.reparameterize,
            "low": np.asarray(self.low).tolist(),
            "high": np.asarray(self.high).tolist(),
            "noise_sigma": None if self.noise_sigma is None else float(self.noise_sigma.numpy()),
            "noise_clip": self.noise_clip,
        }
