"""The Dirichlet distribution, for actions that are proportions which sum to 1."""

from typing import Any, Self

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    check_same_size,
    parameter_vector,
)
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math import simplex
from tf_policy_dists.distributions.math.numerics import choose, in_density_dtype
from tf_policy_dists.distributions.off_bounds import off_faces
from tf_policy_dists.distributions.random.gamma import draw_log_gamma
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.specs.numbers import IMPOSSIBLE


class Dirichlet(Distribution):
    """Shares x [..., A], at least 0 and summing to 1, with density prod x^(concentration - 1) / B.

    `raw_sample` is the log of the shares, so it scores exactly where a share underflows to 0. In
    `score`, a share of 0 counts as the smallest normal float, and an action with a negative share
    or a sum more than 1e-4 from 1 is impossible. The shares aren't independent, so there is one
    log-prob term, [..., 1]. The greedy action is the mean. Where a concentration isn't finite and
    positive, the action is still on the simplex, the log-prob is NaN and `valid` is false.

    Args:
        concentration: [..., A], above 0. These are also the `params`.
        reparameterize: Whether gradients flow through samples.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.

    Example:
        >>> print(f"{tpd.Dirichlet([1.0, 1.0, 1.0]).log_prob([0.0, 0.5, 0.5]):.4f}")
        0.6931
    """

    has_pathwise_draw = True

    def __init__(
        self, concentration: TensorLike, reparameterize: bool = False, validate_args: bool = False
    ) -> None:
        self.params = self.concentration = parameter_vector(concentration, "concentration")
        self.size: int = self.params.shape[-1]
        self.reparameterize = reparameterize
        self._concentration, valid = simplex.usable_concentration(self.params)
        self._valid = tf.reduce_all(valid, -1, keepdims=True)
        if validate_args:
            self.assert_valid()

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        log_gammas = draw_log_gamma(self._concentration, noise, self.params)
        return self._from_log_weights(log_gammas, pathwise)

    def deterministic_draw(self) -> Draw:
        """The mean, with its log-prob."""
        return self._from_log_weights(tf.math.log(self._concentration), self.reparameterize)

    def _from_log_weights(self, log_weights: tf.Tensor, pathwise: bool) -> Draw:
        raw = tf.cast(tf.nn.log_softmax(log_weights), self.params.dtype)
        return self.score_raw(raw if pathwise else tf.stop_gradient(raw))

    def score_raw(self, raw_sample: TensorLike) -> Draw:
        raw = self.as_action(raw_sample, self.size, "raw_sample")
        log_shares = tf.nn.log_softmax(raw if raw.dtype == tf.float64 else in_density_dtype(raw))
        action = tf.cast(tf.exp(log_shares), raw.dtype)
        return Draw(action, raw, self._terms(in_density_dtype(log_shares)))

    def score(self, action: TensorLike) -> Draw:
        action = self.as_action(action, self.size)
        inside = simplex.contains(action)
        tiny = np.finfo(action.dtype.as_numpy_dtype).tiny
        raw = tf.math.log(in_density_dtype(choose(~(inside & (action > tiny)), tiny, action)))
        terms = choose(~inside & self._valid, IMPOSSIBLE, self._terms(tf.nn.log_softmax(raw)))
        return Draw(action, tf.cast(raw, action.dtype), terms)

    def _terms(self, log_shares: tf.Tensor) -> tf.Tensor:
        return self._rounded(simplex.log_density(self._concentration, log_shares)[..., None])

    def _rounded(self, values: tf.Tensor) -> tf.Tensor:
        return simplex.rounded(values, self._valid, self.params.dtype)

    def entropy(self) -> tf.Tensor:
        return self._rounded(simplex.entropy(self._concentration)[..., None])[..., 0]

    def check_comparable(self, other: Self) -> None:
        check_same_size(self.size, other.size)

    def kl_formula(self, other: Self) -> tf.Tensor:
        terms = simplex.kl(self._concentration, other._concentration)[..., None]
        return simplex.rounded(terms, self._valid & other._valid, self.params.dtype)[..., 0]

    def valid_terms(self) -> tf.Tensor:
        return self._valid

    def off_bounds(self, action: TensorLike) -> tf.Tensor:
        return off_faces(self.as_action(action, self.size))

    def diagnostics(self, raw_sample: TensorLike) -> dict[str, tf.Tensor]:
        return {"concentration": self.concentration}

    def mean(self) -> tf.Tensor:
        return self._rounded(simplex.moments(self._concentration)[0])

    def variance(self) -> tf.Tensor:
        return self._rounded(simplex.moments(self._concentration)[1])

    def to_tfp(self) -> Any:
        import tensorflow_probability as tfp

        return tfp.distributions.Dirichlet(self.concentration)
