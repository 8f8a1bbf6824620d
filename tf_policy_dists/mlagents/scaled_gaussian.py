"""The continuous action of ML-Agents' PPO: a plain Gaussian, clipped to ±3 and divided by 3."""

from typing import Any, Self

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, float_tensor
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.continuous.gaussian import Gaussian
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import choose
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.layers.continuous.normal import NormalHead
from tf_policy_dists.layers.head import register_head
from tf_policy_dists.specs.action_spaces import describe_box
from tf_policy_dists.specs.numbers import IMPOSSIBLE

RAW_LIMIT = 3.0


class ScaledGaussian(Distribution):
    """sample = clip(raw, -3, 3) / 3, for a raw value that follows a plain `Gaussian`.

    As in ML-Agents, the clip and the scale count as part of the environment: log-probs, entropy
    and KL are those of the raw value. An action is scored as the raw value 3 * action.
    """

    has_pathwise_draw = True

    def __init__(self, raw: Gaussian) -> None:
        self.raw = raw
        self.params = raw.params

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        return _scaled(self.raw.draw(seed=noise, reparameterize=pathwise))

    def deterministic_draw(self) -> Draw:
        return _scaled(self.raw.deterministic_draw())

    def score_raw(self, raw_sample: TensorLike) -> Draw:
        return _scaled(self.raw.score_raw(raw_sample))

    def score(self, action: TensorLike) -> Draw:
        action = float_tensor(action, "action", self.params.dtype)
        _, raw, terms = self.raw.score(action * RAW_LIMIT)
        outside = (tf.abs(action) > 1) & self.valid_terms()
        return Draw(action, raw, choose(outside, IMPOSSIBLE, terms))

    def entropy(self) -> tf.Tensor:
        return self.raw.entropy()

    def kl_formula(self, other: Self) -> tf.Tensor:
        return self.raw.kl(other.raw)

    def valid_terms(self) -> tf.Tensor:
        return self.raw.valid_terms()


def _scaled(draw: Draw) -> Draw:
    sample = tf.clip_by_value(draw.raw_sample, -RAW_LIMIT, RAW_LIMIT) / RAW_LIMIT
    return draw._replace(sample=sample)


@register_head
class ScaledGaussianHead(NormalHead):
    """Actions [..., A] in -1 to 1 from a `ScaledGaussian`. See `GaussianHead` for the arguments."""

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> ScaledGaussian:
        return ScaledGaussian(Gaussian(*self._mu_and_log_sigma(params)))

    def describe_actions(self) -> dict[str, Any]:
        return describe_box(-np.ones(self.size), np.ones(self.size), self.params_dtype)
