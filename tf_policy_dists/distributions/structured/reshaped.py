"""Gives a flat action the shape, dtype and offset of a space's members."""

import math
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    check_member_shape,
    leading_shape,
    uncast_tensor,
)
from tf_policy_dists.distributions.base import Distribution, comparable, valid_by_term
from tf_policy_dists.distributions.draw import Draw, exact_entropy, greedy_draw, scored_draw
from tf_policy_dists.distributions.math.numerics import clamp
from tf_policy_dists.distributions.random.noise import Noise, Seed
from tf_policy_dists.specs.action_spaces import ArraySpace


class _MemberFormat:
    """Converts between flat actions and the members of a space of arrays, on tensors."""

    def __init__(self, space: ArraySpace) -> None:
        self.space = space
        self.shape, self.low, self.high = space.shape, space.low, space.high
        self.dtype = tf.as_dtype(space.dtype)

    def member(self, flat: tf.Tensor) -> tf.Tensor:
        """The member [..., *shape] that a flat action, or zero-based indices, stand for."""
        if self.dtype.is_floating:
            flat = self._within_bounds(flat)
        elif self.low.any():
            flat = tf.cast(flat, tf.int64) + self.low
        return self.unflatten(tf.cast(flat, self.dtype))

    def unflatten(self, flat: tf.Tensor) -> tf.Tensor:
        """[..., size] as [..., *shape]."""
        if len(self.shape) == 1:
            return flat
        return tf.reshape(flat, [*leading_shape(flat), *self.shape])

    def _rounded_bounds(self, dtype: tf.DType) -> tuple[np.ndarray, np.ndarray]:
        """Two [2, size] arrays of low and high in `dtype`: rounded to nearest, and inward."""
        numpy_dtype = dtype.as_numpy_dtype
        largest = min(np.finfo(numpy_dtype).max, np.finfo(self.dtype.as_numpy_dtype).max)
        bounds = np.clip([self.low, self.high], -largest, largest)
        low, high = nearest = bounds.astype(numpy_dtype)
        toward = np.where([low < bounds[0], high > bounds[1]], [[largest], [-largest]], nearest)
        return nearest, np.nextafter(nearest, toward.astype(numpy_dtype))

    def _within_bounds(self, flat: tf.Tensor) -> tf.Tensor:
        # Clipping before the cast keeps float64 ops, which LiteRT lacks, out of float32 graphs.
        low, high = self._rounded_bounds(flat.dtype)[1]
        if (low > high).any():  # The bounds enclose no number of this precision.
            flat, low, high = tf.cast(flat, self.dtype), self.low, self.high
        return clamp(flat, low, high)

    def back_on_bounds(self, flat: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        """Casts to `dtype`, and moves each action that `member` rounded inward back onto its bound.

        A clipped Gaussian has a probability mass on the bound, but only a density next to it.
        """
        flat = tf.cast(flat, dtype)
        nearest, inward = self._rounded_bounds(dtype)
        if (inward[0] > inward[1]).any() or np.array_equal(nearest, inward):
            return flat
        for bound, moved in zip(nearest, inward, strict=True):
            flat = tf.where(tf.equal(flat, moved), bound, flat)
        return flat

    def flatten(self, member: tf.Tensor) -> tf.Tensor:
        """The inverse of `member`."""
        rows = member.shape.rank - len(self.shape)
        flat = member
        if len(self.shape) != 1:
            sizes = leading_shape(member[..., None])[:rows]
            flat = tf.reshape(member, [*sizes, math.prod(self.shape)])
        if self.dtype.is_floating:
            return flat
        # Floats are not rounded, so that the distribution scores a fraction as impossible.
        dtype = tf.float64 if flat.dtype.is_floating else tf.int64
        return tf.cast(flat, dtype) - self.low.astype(dtype.as_numpy_dtype)


class Reshaped(Distribution):
    """A distribution over flat actions, seen as one over the members of a space.

    Only `sample` changes: `raw_sample` and all that is per dimension or branch stay flat. The
    family's own attributes, such as `probs` or `mu`, are those of `flat`.

    Attributes:
        flat: The distribution over [..., A], or over zero-based [..., K].
    """

    def __init__(self, flat: Distribution, space: ArraySpace) -> None:
        self.flat = flat
        self._format = _MemberFormat(space)
        self.params = flat.params
        self.reparameterize = flat.reparameterize
        self.has_density = flat.has_density
        self.has_exact_entropy = flat.has_exact_entropy
        self.has_pathwise_draw = flat.has_pathwise_draw

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "flat":
            raise AttributeError(name)
        return getattr(self.flat, name)

    def enumerate_support(self) -> tf.Tensor:
        """Every member of a discrete space, [M, 1, ..., 1, *shape], for `log_prob`."""
        return self._format.member(self.flat.enumerate_support())  # type: ignore[attr-defined]

    def leaves(self) -> list[Distribution]:
        return self.flat.leaves()

    def _with_member(self, draw: Draw) -> Draw:
        return draw._replace(sample=self._format.member(draw.sample))

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        return self._with_member(self.flat.draw(seed=noise, reparameterize=pathwise))

    def deterministic_draw(self) -> Draw:
        return self._with_member(greedy_draw(self.flat))

    def _draw_or_greedy(self, noise: Noise, greedy_rows: tf.Tensor) -> Draw:
        # Select before casting: LiteRT and ONNX have no select op for some of a space's dtypes.
        return self._with_member(self.flat._draw_or_greedy(noise, greedy_rows))

    def score_raw(self, raw_sample: TensorLike) -> Draw:
        return self._with_member(self.flat.score_raw(raw_sample))

    def score(self, action: TensorLike) -> Draw:
        action = self._as_member(action)
        draw = scored_draw(self.flat, self._as_flat(action))
        if not self._format.dtype.is_floating:
            return self._with_member(draw)  # It shows what `flat` read for a branch out of play.
        return draw._replace(sample=tf.cast(action, self._format.dtype))

    def off_bounds(self, action: TensorLike) -> tf.Tensor:
        if not self._format.dtype.is_floating:
            return action
        flat = self._as_flat(self._as_member(action))
        return self._format.unflatten(self.flat.off_bounds(flat))

    def _as_flat(self, member: tf.Tensor) -> tf.Tensor:
        """The action of `flat` that `member` stands for."""
        flat = self._format.flatten(member)
        if self._format.dtype.is_floating:
            flat = self._format.back_on_bounds(flat, self.params.dtype)
        return flat

    def conditional(self, action: TensorLike) -> Distribution:
        """`DependentCategorical.conditional` for a member `action`. The result is zero-based."""
        flat = self._format.flatten(self._as_member(action))
        return self.flat.conditional(flat)  # type: ignore[attr-defined]

    def _as_member(self, action: TensorLike) -> tf.Tensor:
        hint = tf.float64 if self._format.dtype.is_floating else tf.int64
        action = uncast_tensor(action, hint)
        check_member_shape(action, self._format.shape, self.params, "action")
        self._refuse_one_hots(action)
        return action

    def _refuse_one_hots(self, action: tf.Tensor) -> None:
        """Refuses one-hots, which in a batch of N rows look like N indices for each row."""
        members = self._format
        if members.shape or members.dtype.is_floating or not action.dtype.is_floating:
            return
        count = int(members.high[0]) - int(members.low[0]) + 1
        if action.shape.rank >= self.params.shape.rank and action.shape[-1] == count:
            raise ValueError(
                f"`action` must hold members of the space, and floats of shape {action.shape} may "
                "be one-hots. Give indices as integers. For a Gumbel-softmax's one-hots, use "
                "`raw_log_prob`."
            )

    def entropy(self) -> tf.Tensor:
        return exact_entropy(self.flat)

    def estimate_entropy(self, seed: Seed = None) -> tf.Tensor:
        return self.flat.estimate_entropy(seed)

    def kl_formula(self, other: Self) -> tf.Tensor:
        return self.flat.kl(other.flat)

    def estimate_kl(self, other: Distribution, seed: Seed = None) -> tf.Tensor:
        return self.flat.estimate_kl(comparable(self, other).flat, seed)

    def check_comparable(self, other: Self) -> None:
        if self._format.space != other._format.space:
            raise ValueError(
                f"KL needs the same action space in both distributions. Received "
                f"{self._format.space}, and {other._format.space}."
            )

    def valid_terms(self) -> tf.Tensor:
        return valid_by_term(self.flat)

    def head_outputs(self, draw: Draw) -> dict[str, Any]:
        return self.flat.head_outputs(draw._replace(sample=self._format.flatten(draw.sample)))

    def mean(self) -> tf.Tensor:
        mean = self.flat.mean()
        if not self._format.dtype.is_floating:
            mean += self._format.low.astype(mean.dtype.as_numpy_dtype)
        return self._format.unflatten(mean)

    def variance(self) -> tf.Tensor:
        return self._format.unflatten(self.flat.variance())

    def to_tfp(self) -> Any:
        """The TFP form of `flat`, reshaped to the space's shape and shifted to its start."""
        import tensorflow_probability as tfp

        in_tfp, shape = self.flat.to_tfp(), self._format.shape
        # TFP's own `Reshape` and `Shift` fail on integers.
        return tfp.bijectors.Inline(
            forward_fn=lambda flat: tf.cast(self._format.member(flat), in_tfp.dtype),
            inverse_fn=lambda member: tf.cast(self._format.flatten(member), in_tfp.dtype),
            inverse_log_det_jacobian_fn=lambda _: tf.zeros((), self.params.dtype),
            forward_event_shape_fn=lambda _: tf.TensorShape(shape),
            forward_event_shape_tensor_fn=lambda _: tf.constant(shape, tf.int32),
            is_constant_jacobian=True,
            forward_min_event_ndims=1,
            inverse_min_event_ndims=len(shape),
        )(in_tfp)
