"""Generalised state-dependent exploration (gSDE)."""

import math
from typing import Any, Self

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, float_tensor, leading_shape, rows_of
from tf_policy_dists.distributions.continuous.gaussian import Gaussian
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import choose
from tf_policy_dists.distributions.math.rows import join_parts
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.specs.numbers import positive_int

_MIN_VARIANCE = math.exp(-40)


def split_state_dependent(params: tf.Tensor, size: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Splits `params` [..., A + F + F * A] into mu, the features and the matrix [..., F, A]."""
    count, remainder = divmod((params.shape[-1] or 0) - size, size + 1)
    if count < 1 or remainder:
        raise ValueError(
            f"`params` must have the width A + F + F * A, for A = {size} and F features. "
            f"Received shape {params.shape}."
        )
    mu, features, matrix = tf.split(params, [size, count, count * size], -1)
    return mu, features, tf.reshape(matrix, [*leading_shape(params), count, size])


def join_state_dependent(mu: tf.Tensor, features: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """The inverse of `split_state_dependent`. The rows of the three broadcast."""
    matrix = tf.reshape(matrix, [*leading_shape(matrix)[:-1], math.prod(matrix.shape[-2:])])
    return join_parts([mu, features, matrix])


class StateDependentGaussian(Gaussian):
    """A `Gaussian` whose noise is a random linear function of features (Raffin et al., 2021).

    raw = mu + features @ (exp(noise_log_sigma) * E), where E [F, A] is standard normal and comes
    from the row's seed. So while a row keeps its seed, its action varies smoothly with its state.
    With a time axis, give a seed for every step, [B, T]: with seeds [B], each step gets a new
    matrix.

    Log-probs, entropy and KL are those of one step, over a fresh E: the `Gaussian` with variance
    sum_f features[f]^2 * exp(2 * noise_log_sigma[f]), whose log-sigma is the `log_sigma` attribute.
    That log-sigma is at least -20, in draws too, so features that are all zero have a density.

    Args:
        mu: [..., A], the mean of the raw value.
        features: [..., F], usually the policy's last hidden layer.
        noise_log_sigma: [F, A] or [..., F, A], the log standard deviations of the noise matrix.
        tanh_squash, reparameterize, low, high, validate_args: As for `Gaussian`.

    Example:
        >>> dist = tpd.StateDependentGaussian([[0.0]], [[1.0, 2.0]], [[0.0], [0.0]])
        >>> print(f"{dist.variance()[0, 0]:.3f}")
        5.000
    """

    def __init__(
        self,
        mu: TensorLike,
        features: TensorLike,
        noise_log_sigma: TensorLike,
        tanh_squash: bool = False,
        reparameterize: bool = False,
        low: TensorLike = None,
        high: TensorLike = None,
        validate_args: bool = False,
    ) -> None:
        mu = float_tensor(mu, "mu")
        features = float_tensor(features, "features", mu.dtype)
        matrix = float_tensor(noise_log_sigma, "noise_log_sigma", mu.dtype)
        shape = [features.shape[-1], mu.shape[-1]]
        if not all(shape) or matrix.shape[-2:].as_list() != shape:
            raise ValueError(
                f"`noise_log_sigma` must end in [F, A], the known widths of `features` and `mu`: "
                f"{shape}. Received shape {matrix.shape}."
            )
        features = rows_of(features, mu, "features")
        matrix = rows_of(matrix, mu, "noise_log_sigma", member_rank=2)
        self._loadings = features[..., None] * tf.exp(matrix)
        variance = tf.reduce_sum(tf.square(self._loadings), -2)
        self._is_floored = variance < _MIN_VARIANCE
        log_sigma = tf.math.log(choose(self._is_floored, _MIN_VARIANCE, variance)) / 2
        super().__init__(mu, log_sigma, tanh_squash, reparameterize, low, high, validate_args)
        self.params = join_state_dependent(mu, features, matrix)

    @classmethod
    def from_params(cls, params: TensorLike, size: int, *args: Any, **options: Any) -> Self:
        """Builds the distribution from `params` [..., A + F + F * A], where A is `size`.

        They are mu, the features, and `noise_log_sigma` row by row.
        """
        parts = split_state_dependent(float_tensor(params, "params"), positive_int(size, "size"))
        return cls(*parts, *args, **options)

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        shape = self._loadings.shape[-2:]
        matrix = noise.normal(self.mu, shape.num_elements())
        matrix = tf.reshape(matrix, [*leading_shape(matrix), *shape])
        standard = tf.reduce_sum(self._loadings * matrix, -2) * tf.exp(-self.log_sigma)
        return self._from_noise(tf.where(self._is_floored, matrix[..., 0, :], standard), pathwise)
