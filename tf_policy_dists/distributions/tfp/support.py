"""Gives TensorFlow Probability's families probability 0 outside their support.

TFP evaluates a family's formula at any value, so an exponential has a density at -5. The check
belongs to each family and not to the whole action, because the components of a mixture can have
different supports.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_policy_dists.distributions.math.numerics import choose, is_finite

# How far rounding may take a sum from 1, or a bijector's inverse from the true value.
_SUM_SLACK, _INVERSE_SLACK = 1e-4, 1e-3

_SIMPLEX = {"Dirichlet", "FlatDirichlet", "RelaxedOneHotCategorical", "ExpRelaxedOneHotCategorical"}
_SPHERE = {"PowerSpherical", "SphericalUniform", "VonMisesFisher"}
_MATRIX = {"CholeskyLKJ", "LKJ", "WishartTriL"}

# The lowest and the highest entry of each family of integers.
_INTEGER_RANGES: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    name: bounds
    for names, bounds in [
        ("Bernoulli ProbitBernoulli DeterminantalPointProcess OneHotCategorical", lambda _: (0, 1)),
        ("Binomial BetaBinomial", lambda dist: (0, dist.total_count)),
        ("Categorical", lambda dist: (0, dist.logits_parameter().shape[-1] - 1)),
        ("OrderedLogistic StoppingRatioLogistic", lambda dist: (0, dist.cutpoints.shape[-1])),
        ("Geometric NegativeBinomial", lambda _: (0, math.inf)),
        ("Poisson PoissonLogNormalQuadratureCompound", lambda _: (0, math.inf)),
        ("Multinomial DirichletMultinomial PlackettLuce", lambda _: (0, math.inf)),
        ("Zipf", lambda _: (1, math.inf)),
        ("Skellam QuantizedDistribution", lambda _: (-math.inf, math.inf)),
    ]
    for name in names.split()
}


# For values [..., *event]: bool [...], true in the support; the values, with rounding error
# removed; and a stand-in for the others, at which the family's formula has a finite gradient.
_Checked = tuple[tf.Tensor, tf.Tensor, Any]


def within_support(family: type, arguments: dict[str, Any], is_transformed: bool) -> Any:
    """`family(**arguments)`, with a log-prob of -inf, and no gradient, outside its support.

    Args:
        is_transformed: Whether values may come from a bijector's inverse, with its rounding error.
    """
    plain, name = family(**arguments), family.__name__
    check: Callable[[Any, tf.Tensor], _Checked]
    if name == "TransformedDistribution":
        check = _in_image
    elif name in _INTEGER_RANGES:
        check = functools.partial(_in_integers, slack=_INVERSE_SLACK * is_transformed)
    elif name in _SIMPLEX | _SPHERE:
        check = _on_surface
    elif name in _MATRIX:
        check = _in_matrices
    elif "distribution" not in arguments and _has_interval(plain):
        check = _in_interval
    else:
        return plain  # It takes any real numbers, or leaves the scoring to the families inside it.
    dist = _with_own_log_prob(family)(**arguments)
    dist.plain, dist.check = plain, check
    return dist


@functools.cache
def _with_own_log_prob(family: Any) -> type:
    """A subclass, so that TFP's mixtures and other wrappers take it as they take `family`."""
    import tensorflow_probability as tfp

    def log_prob(self: Any, value: Any, name: str = "log_prob") -> tf.Tensor:
        return _log_prob(self.plain, *self.check(self.plain, tf.convert_to_tensor(value)))

    def local_measure(self: Any, value: Any, **options: Any) -> tuple[tf.Tensor, Any]:
        return self.log_prob(value), self.plain.experimental_local_measure(value, **options)[1]

    methods: dict[str, Any] = {"log_prob": log_prob, "__module__": __name__}
    if issubclass(family, tfp.distributions.TransformedDistribution):
        # An outer bijector calls this method, which in these families doesn't use `log_prob`.
        methods["experimental_local_measure"] = local_measure
    return type(family)(family.__name__, (family,), methods)


def _log_prob(dist: Any, inside: tf.Tensor, value: tf.Tensor, stand_in: Any) -> tf.Tensor:
    stand_in = tf.stop_gradient(tf.cast(stand_in, value.dtype))

    def formula(is_kept: tf.Tensor) -> tf.Tensor:
        is_kept = is_kept[(..., *[None] * dist.event_shape.rank)]
        return dist.log_prob(tf.where(is_kept, value, stand_in))

    # On an edge of the support the density can be 0 or infinite, and its gradient is then NaN too.
    first = formula(inside)
    is_usable = inside & is_finite(first)
    unusable = choose(inside & (first > 0), math.inf, tf.constant(-math.inf, first.dtype))
    return tf.where(is_usable, formula(is_usable), unusable)


def _all_of_event(flags: tf.Tensor, rank: int) -> tf.Tensor:
    return tf.reduce_all(flags, list(range(-rank, 0)))


def _has_interval(dist: Any) -> bool:
    """Whether TFP maps the real line onto the support of `dist` with more than the identity."""
    import tensorflow_probability as tfp

    if dist.event_shape.rank != 0 or isinstance(dist, tfp.distributions.Deterministic):
        return False
    onto = dist.experimental_default_event_space_bijector()
    return onto is not None and not isinstance(onto, tfp.bijectors.Identity)


def _in_interval(dist: Any, value: tf.Tensor) -> _Checked:
    onto = dist.experimental_default_event_space_bijector()
    inside = is_finite(value) & ~tf.math.is_nan(onto.inverse(value))
    return inside, value, onto.forward(tf.zeros((), value.dtype))


def _in_integers(dist: Any, value: tf.Tensor, slack: float) -> _Checked:
    name, given = type(dist).__name__, tf.cast(value, tf.float64)
    low, high = (tf.cast(bound, tf.float64) for bound in _INTEGER_RANGES[name](dist))
    whole = tf.round(given)
    is_whole = tf.abs(given - whole) <= slack * (1 + _INVERSE_SLACK * tf.abs(whole))
    inside = _all_of_event(is_whole & (whole >= low) & (whole <= high), dist.event_shape.rank)
    if name in ("Multinomial", "DirichletMultinomial", "OneHotCategorical"):
        total = tf.cast(getattr(dist, "total_count", 1), tf.float64)
        inside &= tf.equal(tf.reduce_sum(whole, -1), total)
    if name == "PlackettLuce":
        items = tf.range(whole.shape[-1], dtype=tf.float64)
        inside &= tf.reduce_all(tf.reduce_any(tf.equal(whole[..., None], items), -2), -1)
    return inside, tf.cast(whole, value.dtype), int(name == "Zipf")


def _on_surface(dist: Any, value: tf.Tensor) -> _Checked:
    """For a simplex, its logarithm or a sphere: each has shares of at least 0 that sum to 1."""
    name, share = type(dist).__name__, 1 / value.shape[-1]
    if name in _SPHERE:
        shares, centre = tf.square(value), math.sqrt(share)
    elif name == "ExpRelaxedOneHotCategorical":
        shares, centre = tf.exp(value), math.log(share)
    else:
        shares, centre = value, share
    sums_to_one = tf.abs(tf.reduce_sum(shares, -1) - 1) <= _SUM_SLACK
    return sums_to_one & tf.reduce_all(shares >= 0, -1), value, centre


def _in_matrices(dist: Any, value: tf.Tensor) -> _Checked:
    """For positive definite matrices or their Cholesky factors. LKJ's have a unit diagonal."""
    name, identity = type(dist).__name__, tf.eye(value.shape[-1], dtype=value.dtype)
    inside = _all_of_event(is_finite(value), 2)
    matrix = tf.where(inside[..., None, None], value, identity)
    if name == "CholeskyLKJ" or dist.input_output_cholesky:
        inside &= _all_of_event(tf.equal(tf.linalg.band_part(matrix, -1, 0), matrix), 2)
        inside &= tf.reduce_all(tf.linalg.diag_part(matrix) > 0, -1)
        matrix = tf.matmul(matrix, matrix, transpose_b=True)
    else:
        inside &= _all_of_event(_is_near(tf.linalg.matrix_transpose(matrix), matrix, _SUM_SLACK), 2)
        inside &= tf.linalg.eigvalsh(matrix)[..., 0] > 0
    if name != "WishartTriL":
        inside &= tf.reduce_all(tf.abs(tf.linalg.diag_part(matrix) - 1) <= _SUM_SLACK, -1)
    return inside, value, identity


def _in_image(dist: Any, value: tf.Tensor) -> _Checked:
    inside = _all_of_event(in_image(dist.bijector, value), dist.event_shape.rank)
    # Also in the domain of a logarithm, and of the inverse of a sigmoid.
    halves = tf.fill(dist.distribution.event_shape, tf.cast(0.5, dist.distribution.dtype))
    return inside, value, dist.bijector.forward(halves)


def in_image(bijector: Any, value: tf.Tensor) -> tf.Tensor:
    """Bool, for each entry: whether `bijector` can give `value`, as a root can't give -2."""
    if not value.dtype.is_floating:
        return tf.ones_like(value, tf.bool)
    *others, inverse = tf.nest.flatten(bijector.inverse(value))  # `AbsoluteValue` gives two.
    if bijector.is_constant_jacobian and not others and inverse.shape.rank == value.shape.rank:
        return is_finite(value)  # A shift or a scale gives any value, but may round it coarsely.
    # Without the copy, the bijector would remember `value` and compute nothing.
    return _is_near(bijector.forward(tf.identity(inverse)), value, _INVERSE_SLACK)


def _is_near(value: tf.Tensor, target: tf.Tensor, slack: float) -> tf.Tensor:
    return is_finite(target) & (tf.abs(value - target) <= slack * tf.maximum(tf.abs(target), 1))
