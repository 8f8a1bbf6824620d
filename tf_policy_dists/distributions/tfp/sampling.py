"""Draws from TensorFlow Probability distributions, as functions of a noise source."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import leading_shape
from tf_policy_dists.distributions.math.numerics import clamp
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.distributions.tfp.support import open_bounds
from tf_policy_dists.distributions.tfp.truncated_normal import truncated_normal_quantile


def draw_by_inversion(
    dist: Any, shape: list[int], noise: Noise, params: tf.Tensor, pathwise: bool = False
) -> tf.Tensor:
    """A draw [..., *shape] from `dist`, whose batch and event shapes end in `shape`.

    It recurses through wrappers down to quantile functions and categorical draws, and raises
    `NotImplementedError` for a distribution that has neither.
    """
    import tensorflow_probability as tfp

    tfd = tfp.distributions

    def uniform(shape: list[int]) -> tf.Tensor:
        values = noise.uniform(params, math.prod(shape))
        return tf.reshape(values, [*leading_shape(values), *shape])

    def draw(dist: Any, shape: list[int]) -> tf.Tensor:
        if isinstance(dist, tfd.Independent):
            return draw(dist.distribution, shape)
        if isinstance(dist, tfd.Sample):
            event = dist.distribution.event_shape.as_list()
            batch = shape[: len(shape) - dist.event_shape.rank]
            count = dist.event_shape.num_elements() // math.prod(event)
            copies = [
                draw_by_inversion(dist.distribution, [*batch, *event], noise, params)
                for _ in range(count)
            ]
            drawn = tf.stack(copies, -1 - len(event))
            rows = leading_shape(drawn)[: drawn.shape.rank - 1 - len(batch) - len(event)]
            return tf.reshape(drawn, [*rows, *shape])
        if isinstance(dist, tfd.MultivariateNormalLinearOperator):
            return dist.bijector.forward(tf.math.ndtri(uniform(shape)))
        if type(dist) is tfd.TransformedDistribution:
            batch = shape[: len(shape) - dist.event_shape.rank]
            inner = draw(dist.distribution, [*batch, *dist.distribution.event_shape])
            drawn = dist.bijector.forward(inner)
            # A pathwise draw is scored as this very tensor, whose `inner` the bijector remembers.
            return drawn if pathwise else _inside_open_bounds(dist, drawn)
        if isinstance(dist, tfd.Bernoulli):
            return tf.cast(uniform(shape) < dist.probs_parameter(), dist.dtype)
        if isinstance(dist, tfd.Categorical):
            logits = dist.logits_parameter()
            gumbel = -tf.math.log(-tf.math.log(uniform([*shape, logits.shape[-1]])))
            return tf.cast(tf.argmax(logits + gumbel, -1), dist.dtype)
        if isinstance(dist, tfd.MixtureSameFamily) and not dist.parameters["reparameterize"]:
            event = dist.event_shape.as_list()
            batch = shape[: len(shape) - len(event)]
            count = dist.mixture_distribution.logits_parameter().shape[-1]
            index = draw(dist.mixture_distribution, batch)
            chosen = tf.equal(index[..., None], tf.range(count, dtype=index.dtype))
            drawn = draw(dist.components_distribution, [*batch, count, *event])
            kept = tf.where(chosen[(..., *[None] * len(event))], drawn, tf.zeros_like(drawn))
            return tf.reduce_sum(kept, -1 - len(event))
        if isinstance(dist, tfd.TruncatedNormal):
            parameters = map(tf.convert_to_tensor, (dist.loc, dist.scale, dist.low, dist.high))
            return truncated_normal_quantile(uniform(shape), *parameters)
        if dist.event_shape.rank == 0:
            drawn = dist.quantile(uniform(shape))
            # A heavy tail, such as a wide log-normal's, can overflow.
            drawn = clamp(drawn, drawn.dtype.min, drawn.dtype.max)
            is_transformed = isinstance(dist, tfd.TransformedDistribution)
            return _inside_open_bounds(dist, drawn) if is_transformed else drawn
        raise NotImplementedError(f"{type(dist).__name__} has no quantile function.")

    return draw(dist, shape)


def _inside_open_bounds(dist: Any, drawn: tf.Tensor) -> tf.Tensor:
    """Moves a draw just inside a bound that it has rounded onto, where it would be impossible."""
    is_elementwise = drawn.dtype.is_floating and dist.bijector.forward_min_event_ndims == 0
    if not is_elementwise or (bounds := open_bounds(dist, drawn.dtype)) is None:
        return drawn
    limits = np.finfo(drawn.dtype.as_numpy_dtype)
    for bound, inward in zip(map(tf.stop_gradient, bounds), (1, -1), strict=True):
        end = clamp(bound, limits.min, limits.max)
        step = tf.maximum(tf.abs(end) * limits.eps, limits.tiny)
        # ONNX Runtime's tanh can round a little past its bound. A draw that is far past one comes
        # from a bijector that isn't monotonic, such as a reciprocal, and stays.
        beyond = inward * (bound - drawn)
        is_on = tf.equal(drawn, bound) | ((beyond > 0) & (beyond <= 4 * step))
        drawn = tf.where(is_on, end + inward * step, drawn)
    return drawn


class MedianNoise(Noise):
    """Makes `draw_by_inversion` take medians, and the most likely value of each categorical."""

    def uniform(self, like: tf.Tensor, width: int) -> tf.Tensor:
        return tf.fill([*leading_shape(like), width], tf.constant(0.5, like.dtype))


class RowSampler:
    """Runs TFP's own sampler once for each row, which is the only way to give a row its own seed.

    Args:
        make_distribution: Maps one row's parameters [P] to its distribution.
        shape: The shape of one row's draw.
    """

    def __init__(self, make_distribution: Callable[[tf.Tensor], Any], shape: list[int]) -> None:
        self._make_distribution, self._shape = make_distribution, shape
        # Eager mode would build the distribution again for every row.
        self._draw_rows = tf.function(self._map_rows, autograph=False, reduce_retracing=True)

    def __call__(self, noise: Noise, params: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        """A draw [..., *shape] of `dtype`, for `params` [..., P]."""
        # A float32 uniform has too few bits for half of a stateless seed, so each half joins two.
        bits = tf.cast(noise.uniform(params, 4) * 2**15, tf.int32)
        seeds = bits[..., :2] * 2**15 + bits[..., 2:]
        rows, width = leading_shape(seeds), params.shape[-1]
        params = tf.reshape(tf.broadcast_to(params, [*rows, width]), [-1, width])
        draws = self._draw_rows(params, tf.reshape(seeds, [-1, 2]), dtype)
        return tf.reshape(draws, [*rows, *self._shape])

    def _map_rows(self, params: tf.Tensor, seeds: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        return tf.map_fn(
            lambda row: tf.ensure_shape(
                self._make_distribution(row[0]).sample(seed=row[1]), self._shape
            ),
            (params, seeds),
            fn_output_signature=tf.TensorSpec(self._shape, dtype),
        )
