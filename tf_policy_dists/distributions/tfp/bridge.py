"""Any TensorFlow Probability distribution, behind this package's contract."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    check_member_shape,
    rows_of,
    uncast_tensor,
)
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import choose, is_finite
from tf_policy_dists.distributions.off_bounds import off_ends, off_faces
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.distributions.tfp import recipe as tfp_recipe
from tf_policy_dists.distributions.tfp.sampling import MedianNoise, RowSampler, draw_by_inversion
from tf_policy_dists.distributions.tfp.support import in_image, open_bounds
from tf_policy_dists.specs.numbers import IMPOSSIBLE

# The log-prob given where a density is infinite, such as at 0 for a Gamma(0.01), whose draws can
# round to 0. It is about -log(float32's smallest number): the density if all the probability lay
# within that distance.
_HIGHEST_LOG_PROB = 87.0


class TfpFamily:
    """The family of distributions that a template describes, and what TFP implements for it.

    Args:
        template: A TFP distribution whose variables are the parameters, or its `recipe`.
    """

    def __init__(self, template: Any) -> None:
        with tf.init_scope():
            if not isinstance(template, Mapping):
                template = tfp_recipe.write_recipe(template)
            tfp_recipe.check_version(template)
            try:
                self.recipe = json.loads(json.dumps(template))
                self.params_size = sum(tfp_recipe.learned_sizes(self.recipe))
                self._inspect()
            except (AttributeError, LookupError, TypeError, ValueError, tf.errors.OpError) as error:
                raise ValueError(f"`template` can't be used: {error}") from error

    def _inspect(self) -> None:
        """Builds example members of the family, to learn its shapes and what TFP implements."""
        import tensorflow_probability as tfp

        if not self.params_size:
            raise ValueError("it has nothing to learn. Make a parameter a `tf.Variable`.")
        example = tfp_recipe.build_distribution(self.recipe, tf.zeros(self.params_size))
        if tf.nest.is_nested(example.dtype):
            raise ValueError("it must draw one tensor. Put the parts in a CompositeHead.")
        self.name, self._batch_rank = type(example).__name__, example.batch_shape.rank
        words = tf.nest.flatten(self.recipe["law"])
        self.has_mixture = "Mixture" in words or "MixtureSameFamily" in words
        self.shape = [*example.batch_shape, *example.event_shape]
        # The value before the bijector can be the raw sample only if the bijector is fixed. With a
        # learned one, a stored raw sample would map to another action after each update.
        bijector = self.recipe["law"]["arguments"].get("bijector")
        has_raw = (
            type(example) is tfp.distributions.TransformedDistribution
            and example.batch_shape == example.distribution.batch_shape
            and not tfp_recipe.has_learned(bijector)
        )
        # A density needs the bijector's Jacobian, and a probability mass doesn't. For other
        # measures, such as on a simplex or a sphere, TFP scores the action itself.
        measures = tfp.experimental.tangent_spaces
        measure = _base_measure(example.distribution) if has_raw else None
        self.has_raw_mass = isinstance(measure, measures.ZeroSpace)
        self.has_mass = self.has_raw_mass or (
            bijector is None and isinstance(_base_measure(example), measures.ZeroSpace)
        )
        has_raw = self.has_raw_mass or isinstance(measure, measures.FullSpace)
        self.fixed_bijector = bijector if has_raw else None
        self.raw_shape = [
            *example.batch_shape,
            *(example.distribution if has_raw else example).event_shape,
        ]

        # Try a batch with more rows than any variable has entries, so that the rows can't
        # broadcast against a variable's own axis by accident.
        params = tf.zeros([self.params_size + 1, self.params_size])
        try:
            dist, raw_dist, _ = self.distributions(params)
            sample = dist.sample(seed=(0, 0))
            fits = sample.shape == [len(params), *self.shape]
            fits &= dist.log_prob(sample).shape == [len(params)]
        except (ValueError, tf.errors.InvalidArgumentError):
            fits = False
        if not fits:
            raise ValueError(
                "its variables must not rely on broadcasting, because each gets the rows as a "
                "first axis. Give each its full shape, such as a `scale` shaped like `loc`."
            )
        self.sample_dtype = dist.dtype
        # TFP's entropy raises ValueError for a constant distribution under a learned shift.
        entropy = (raw_dist if self.has_raw_mass else dist).entropy
        self.has_entropy = _is_implemented(entropy, (NotImplementedError, ValueError))
        self.draw_by_row = RowSampler(lambda row: self.distributions(row)[1], self.raw_shape)
        self.is_invertible = _is_implemented(
            lambda: draw_by_inversion(raw_dist, self.raw_shape, MedianNoise(), params)
        )
        self.is_pathwise = dist.reparameterization_type == tfp.distributions.FULLY_REPARAMETERIZED

    def distributions(
        self, params: tf.Tensor, checks_support: bool = False
    ) -> tuple[Any, Any, Any]:
        """The distributions of the action and of its raw value, and their bijector or None."""
        import tensorflow_probability as tfp

        def by_row(dist: Any) -> Any:
            rank = self._batch_rank
            return tfp.distributions.Independent(dist, rank) if rank else dist

        dist = tfp_recipe.build_distribution(self.recipe, params, checks_support)
        if self.fixed_bijector:
            return by_row(dist), by_row(dist.distribution), dist.bijector
        return by_row(dist), by_row(dist), None


def _unwrapped(dist: Any) -> Any:
    """The distribution inside any `Independent` and `Sample`."""
    import tensorflow_probability as tfp

    while isinstance(dist, tfp.distributions.Independent | tfp.distributions.Sample):
        dist = dist.distribution
    return dist


def _base_measure(dist: Any) -> Any:
    """TFP's tangent space for `dist`, which its `Independent` and `Sample` don't pass on."""
    dist = _unwrapped(dist)
    return dist.experimental_local_measure(dist.sample(seed=(0, 0)), backward_compat=True)[1]


def _is_implemented(method: Callable[[], Any], refusal: Any = NotImplementedError) -> bool:
    try:
        method()
    except refusal:
        return False
    return True


def _whole_row(flags: tf.Tensor, shape: list[int]) -> tf.Tensor:
    """Bool [..., 1]: whether all of a row's `flags` [..., *shape] are set."""
    return tf.reduce_all(flags, list(range(-len(shape), 0)))[..., None]


class TfpDistribution(Distribution):
    """The member of `family` for each row of `params` [..., P]. See `TfpHead` for its behaviour."""

    def __init__(self, params: tf.Tensor, family: TfpFamily, reparameterize: bool = False) -> None:
        self.params, self._family = params, family
        self.reparameterize, self.has_mass = reparameterize, family.has_mass
        self.has_exact_entropy, self.has_pathwise_draw = family.has_entropy, family.is_pathwise
        self._valid = tf.reduce_all(is_finite(params), -1, keepdims=True)
        self._usable_params = choose(~self._valid, 0.0, params)
        self._dist, self._raw_dist, self._bijector = family.distributions(self._usable_params)

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        family, params = self._family, self._usable_params
        if family.is_invertible:
            raw = draw_by_inversion(self._raw_dist, family.raw_shape, noise, params, pathwise)
        else:
            params = params if pathwise else tf.stop_gradient(params)
            raw = family.draw_by_row(noise, params, self._raw_dist.dtype)
        return self._draw_from_raw(raw, pathwise)

    def deterministic_draw(self) -> Draw:
        """The median, of the likeliest component in a mixture. Without quantiles, the mode."""
        if self._family.is_invertible:
            return self.draw_from(MedianNoise(), self.reparameterize)
        return self._draw_from_raw(self._mode_or_mean(), self.reparameterize)

    def _draw_from_raw(self, raw: tf.Tensor, pathwise: bool) -> Draw:
        raw = tf.cast(raw if pathwise else tf.stop_gradient(raw), self._raw_dist.dtype)
        dist = self._raw_dist
        if self._family.has_mixture:  # One component's draw can lie outside another's support.
            dist = self._family.distributions(self._usable_params, checks_support=True)[1]
        return Draw(self._action(raw), raw, self._terms(dist, raw))

    def _action(self, raw: tf.Tensor) -> tf.Tensor:
        return raw if self._bijector is None else self._bijector.forward(raw)

    def _mode_or_mean(self) -> tf.Tensor:
        import tensorflow_probability as tfp

        dist = self._raw_dist
        if not _is_implemented(dist.mode):
            return self._possible_mean()
        mode = dist.mode()
        if isinstance(_unwrapped(dist), tfp.distributions.VonMises):
            return tf.atan2(tf.sin(mode), tf.cos(mode))  # Its `loc` may lie outside -pi to pi.
        if mode.dtype.is_floating and _is_implemented(dist.mean):
            return tf.where(is_finite(mode), mode, dist.mean())
        return mode

    def _possible_mean(self) -> tf.Tensor:
        """The first of these that lies in the support: the mean, the rounded mean, a fixed draw."""
        family, params = self._family, self._usable_params
        checked = family.distributions(params, checks_support=True)[1]
        mean = self._raw_dist.mean()
        candidates = [tf.round(mean), mean] if checked.dtype.is_floating else [tf.round(mean)]
        action = family.draw_by_row(MedianNoise(), tf.stop_gradient(params), checked.dtype)
        for candidate in candidates:
            candidate = tf.cast(candidate, checked.dtype)
            log_prob = checked.log_prob(candidate)[(..., *[None] * len(family.raw_shape))]
            action = tf.where(log_prob > IMPOSSIBLE, candidate, action)
        return action

    def score_raw(self, raw_sample: TensorLike) -> Draw:
        raw, fits = self._as_value(raw_sample, "raw_sample", self._raw_dist, self._family.raw_shape)
        return Draw(self._action(raw), raw, self._given_terms(raw, fits))

    def score(self, action: TensorLike) -> Draw:
        action, fits = self._as_value(action, "action", self._dist, self._family.shape)
        raw = action
        if self._bijector is not None:
            raw = self._bijector.inverse(action)
            fits &= _whole_row(in_image(self._bijector, action), self._family.shape)
        return Draw(action, raw, self._given_terms(raw, fits))

    def _as_value(
        self, value: TensorLike, name: str, dist: Any, shape: list[int]
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`value` in the dtype of `dist`, and bool [..., 1]: false if a cast changed an index."""
        given = uncast_tensor(value, dist.dtype)
        check_member_shape(given, tuple(shape), self.params, name)
        given = rows_of(given, self.params, name, len(shape))
        tensor = tf.cast(given, dist.dtype)
        if dist.dtype.is_floating:
            return tensor, tf.constant([True])
        return tensor, _whole_row(tf.equal(tf.cast(tensor, given.dtype), given), shape)

    def _given_terms(self, raw: tf.Tensor, fits: tf.Tensor) -> tf.Tensor:
        """Like `_terms`, but a value outside the support gets no gradient, where TFP's is NaN."""

        def terms_for(params: tf.Tensor) -> tf.Tensor:
            return self._terms(self._family.distributions(params, checks_support=True)[1], raw)

        params = self._usable_params
        possible = fits & (terms_for(params) > IMPOSSIBLE)
        terms = terms_for(tf.where(possible, params, tf.stop_gradient(params)))
        return choose(~fits & self._valid, IMPOSSIBLE, terms)

    def _terms(self, raw_dist: Any, raw: tf.Tensor) -> tf.Tensor:
        log_prob = raw_dist.log_prob(raw)
        if self._bijector is not None and not self._family.has_raw_mass:
            rank = len(self._family.raw_shape)
            log_prob -= tf.cast(self._bijector.forward_log_det_jacobian(raw, rank), log_prob.dtype)
        # Outside the support TFP gives -inf or NaN.
        impossible = tf.constant(IMPOSSIBLE, log_prob.dtype)
        log_prob = tf.where(log_prob > IMPOSSIBLE, log_prob, impossible)
        log_prob = choose(log_prob >= math.inf, _HIGHEST_LOG_PROB, log_prob)
        return self._or_nan(log_prob)[..., None]

    def _or_nan(self, values: tf.Tensor) -> tf.Tensor:
        return choose(~self._valid[..., 0], math.nan, values)

    def entropy(self) -> tf.Tensor:
        if not self.has_exact_entropy:
            raise NotImplementedError(
                f"TensorFlow Probability has no exact entropy for this {self._family.name}. "
                "Use `estimate_entropy`."
            )
        return self._or_nan((self._raw_dist if self._family.has_raw_mass else self._dist).entropy())

    def check_comparable(self, other: Self) -> None:
        ours, theirs = self._family, other._family
        if (ours.name, ours.shape) != (theirs.name, theirs.shape):
            raise TypeError(
                f"KL needs two distributions of one family. Received: {ours.name} of shape "
                f"{ours.shape} and {theirs.name} of shape {theirs.shape}."
            )
        if ours.fixed_bijector != theirs.fixed_bijector:
            raise ValueError("KL needs the same bijector, and so bounds, in both distributions.")

    def kl_formula(self, other: Self) -> tf.Tensor:
        try:  # A bijector that both share cancels out.
            return other._or_nan(self._or_nan(self._raw_dist.kl_divergence(other._raw_dist)))
        except NotImplementedError:
            raise NotImplementedError(
                f"TensorFlow Probability has no exact KL for this {self._family.name}. "
                "Use `estimate_kl`."
            ) from None

    def valid_terms(self) -> tf.Tensor:
        return self._valid

    def off_bounds(self, action: TensorLike) -> tf.Tensor:
        if not self._dist.dtype.is_floating:
            return action
        action, _ = self._as_value(action, "action", self._dist, self._family.shape)
        bounds = open_bounds(self._dist, action.dtype)
        return off_faces(action) if bounds is None else off_ends(action, *bounds)

    def mean(self) -> tf.Tensor:
        return self._dist.mean()

    def variance(self) -> tf.Tensor:
        return self._dist.variance()

    def to_tfp(self) -> Any:
        """The TFP distribution itself, with the leading shape as its batch shape."""
        return self._dist
