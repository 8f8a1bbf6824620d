"""The supports of TensorFlow Probability's families: what lies in them, and where they end.

TFP evaluates a family's formula at any value, so an exponential has a density at -5.
`within_support` corrects that for each family and not for the whole action, because the components
of a mixture can have different supports. `open_bounds` finds the ends that cloning must avoid.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_policy_dists.distributions.math import simplex
from tf_policy_dists.distributions.math.numerics import choose, is_finite

# How far rounding may take a matrix's entry, or a bijector's inverse, from its true value.
_MATRIX_SLACK, _INVERSE_SLACK = 1e-4, 1e-3

_SIMPLEX = {"Dirichlet", "FlatDirichlet", "RelaxedOneHotCategorical"}
_LOG_SIMPLEX = {"ExpRelaxedOneHotCategorical"}
_SPHERE = {"PowerSpherical", "SphericalUniform", "VonMisesFisher"}
_MATRIX = {"CholeskyLKJ", "LKJ", "WishartTriL"}
# These families have a finite density on their bounds, so cloning needn't move an action off them.
_CLOSED_FAMILIES = {
    *("Uniform", "TruncatedNormal", "TruncatedCauchy", "VonMises", "Pareto", "GeneralizedPareto"),
    *("Exponential", "HalfNormal", "HalfCauchy", "HalfStudentT", "ContinuousBernoulli"),
}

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

# The lowest and the highest value of each entry; or None for shares that sum to 1.
Bounds = tuple[Any, Any] | None


class _Checked(NamedTuple):
    """The result of checking values [..., *event] against a family's support.

    Attributes:
        inside: Bool [...], true for a value in the support.
        value: The values, with rounding error removed.
        stand_in: A point at which the family's formula has a finite gradient. It is scored in
            place of each value outside the support.
    """

    inside: tf.Tensor
    value: tf.Tensor
    stand_in: Any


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
    elif name in _SIMPLEX | _LOG_SIMPLEX | _SPHERE:
        check = _on_surface
    elif name in _MATRIX:
        check = _in_matrices
    elif "distribution" not in arguments and _onto_interval(plain) is not None:
        check = _in_interval
    else:
        return plain  # The family is unbounded, or wraps families that check their own support.
    dist = _with_own_log_prob(family)(**arguments)
    dist.plain, dist.check = plain, check
    return dist


@functools.cache
def _with_own_log_prob(family: Any) -> type:
    """A subclass of `family` whose `log_prob` checks the support first.

    TFP's mixtures and other wrappers accept only its own classes, so this can't be a wrapper.
    """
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


def _onto_interval(dist: Any) -> Any:
    """TFP's bijector from the real line onto the support of a scalar `dist`; None if unbounded."""
    import tensorflow_probability as tfp

    if dist.event_shape.rank != 0 or isinstance(dist, tfp.distributions.Deterministic):
        return None
    try:
        onto = dist.experimental_default_event_space_bijector()
    except NotImplementedError:
        return None
    return None if isinstance(onto, tfp.bijectors.Identity) else onto


def _in_interval(dist: Any, value: tf.Tensor) -> _Checked:
    onto = _onto_interval(dist)
    inside = is_finite(value) & ~tf.math.is_nan(onto.inverse(value))
    return _Checked(inside, value, onto.forward(tf.zeros((), value.dtype)))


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
    return _Checked(inside, tf.cast(whole, value.dtype), int(name == "Zipf"))


def _on_surface(dist: Any, value: tf.Tensor) -> _Checked:
    """For a simplex, its logarithm or a sphere: each has shares of at least 0 that sum to 1."""
    name, share = type(dist).__name__, 1 / value.shape[-1]
    if name in _SPHERE:
        shares, centre = tf.square(value), math.sqrt(share)
    elif name in _LOG_SIMPLEX:
        shares, centre = tf.exp(value), math.log(share)
    else:
        shares, centre = value, share
    return _Checked(simplex.contains(shares)[..., 0], value, centre)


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
        inside &= _all_of_event(
            _is_near(tf.linalg.matrix_transpose(matrix), matrix, _MATRIX_SLACK), 2
        )
        inside &= tf.linalg.eigvalsh(matrix)[..., 0] > 0
    if name != "WishartTriL":
        inside &= tf.reduce_all(tf.abs(tf.linalg.diag_part(matrix) - 1) <= _MATRIX_SLACK, -1)
    return _Checked(inside, value, identity)


def _in_image(dist: Any, value: tf.Tensor) -> _Checked:
    inside = _all_of_event(in_image(dist.bijector, value), dist.event_shape.rank)
    # The stand-in is the image of 0.5, a value that a logarithm and a logit can both take.
    halves = tf.fill(dist.distribution.event_shape, tf.cast(0.5, dist.distribution.dtype))
    return _Checked(inside, value, dist.bijector.forward(halves))


def in_image(bijector: Any, value: tf.Tensor) -> tf.Tensor:
    """Bool, for each entry: whether `bijector` can give `value`, as a root can't give -2."""
    if not value.dtype.is_floating:
        return tf.ones_like(value, tf.bool)
    *others, inverse = tf.nest.flatten(bijector.inverse(value))  # `AbsoluteValue` gives two.
    if bijector.is_constant_jacobian and not others and inverse.shape.rank == value.shape.rank:
        return is_finite(value)  # A shift or a scale gives any value, but may round it coarsely.
    # A bijector caches its inverse, and would just return `value`. The copy makes it compute.
    return _is_near(bijector.forward(tf.identity(inverse)), value, _INVERSE_SLACK)


def _is_near(value: tf.Tensor, target: tf.Tensor, slack: float) -> tf.Tensor:
    return is_finite(target) & (tf.abs(value - target) <= slack * tf.maximum(tf.abs(target), 1))


def open_bounds(dist: Any, dtype: tf.DType, all_open: bool = False) -> Bounds:
    """The bounds of `dist` on which its density is 0 or infinite. They broadcast against a draw.

    A side with no such bound is infinite. With `all_open`, every bound counts.
    """
    from tensorflow_probability import distributions as tfd

    event = dist.event_shape
    infinite = tf.fill(event, tf.constant(math.inf, dtype))
    if isinstance(dist, tfd.Independent | tfd.Sample):
        bounds = open_bounds(dist.distribution, dtype, all_open)
        if bounds and isinstance(dist, tfd.Sample):
            inner_rank = dist.distribution.event_shape.rank
            new_axes = (..., *[None] * (event.rank - inner_rank), *[slice(None)] * inner_rank)
            bounds = bounds[0][new_axes], bounds[1][new_axes]
    elif isinstance(dist, tfd.MixtureSameFamily):
        bounds = open_bounds(dist.components_distribution, dtype, all_open)
        if bounds:
            low, high = (end + tf.zeros([1, *event], dtype) for end in bounds)
            bounds = tf.reduce_min(low, -1 - event.rank), tf.reduce_max(high, -1 - event.rank)
    elif isinstance(dist, tfd.Mixture):
        # A bound where one component's density is finite may be where another's is infinite.
        all_open |= any(type(x).__name__ not in _CLOSED_FAMILIES for x in dist.components)
        parts = [open_bounds(component, dtype, all_open) for component in dist.components]
        if not all(parts):
            return None
        lows, highs = zip(*filter(None, parts), strict=True)
        bounds = functools.reduce(tf.minimum, lows), functools.reduce(tf.maximum, highs)
    elif isinstance(dist, tfd.Blockwise):
        ends = zip(*(_flat_bounds(part, dtype) for part in dist.distributions), strict=True)
        low, high = (tf.concat(parts, -1) for parts in ends)
        bounds = low, high
    elif type(dist) is tfd.TransformedDistribution:
        inner = open_bounds(dist.distribution, dtype, all_open)
        bounds = _image(dist.bijector, *inner) if inner else (-infinite, infinite)
    else:
        bounds = -infinite, infinite
        if type(dist).__name__ in _SIMPLEX:
            return None
        is_open = all_open or type(dist).__name__ not in _CLOSED_FAMILIES
        if is_open and (onto := _onto_interval(dist)) is not None:
            bounds = _image(onto, *bounds)
    return bounds and (bounds[0] + tf.zeros(event, dtype), bounds[1] + tf.zeros(event, dtype))


def _flat_bounds(dist: Any, dtype: tf.DType) -> list[tf.Tensor]:
    """The open bounds of one part of a `Blockwise`, each [..., its size]."""
    rows, event = dist.batch_shape_tensor(), dist.event_shape_tensor()
    zeros = tf.zeros(tf.concat([rows, event], 0), dtype)
    bounds = open_bounds(dist, dtype) or (-math.inf, math.inf)
    return [tf.reshape(end + zeros, tf.concat([rows, [-1]], 0)) for end in bounds]


def _image(bijector: Any, low: tf.Tensor, high: tf.Tensor) -> Bounds:
    """The bounds that `bijector` maps `low` and `high` to."""
    from tensorflow_probability import bijectors as tfb

    if isinstance(bijector, tfb.SoftmaxCentered | tfb.IteratedSigmoidCentered):
        return None
    if isinstance(bijector, tfb.Chain):
        bounds: Bounds = low, high
        for step in reversed(bijector.bijectors):
            bounds = bounds and _image(step, *bounds)
        return bounds
    bijector = _unvalidated(bijector)  # An infinite bound may lie outside its domain.
    one, other = bijector.forward(low), bijector.forward(high)
    # A matrix product of infinities is NaN, and leaves the entry unbounded.
    is_unbounded = tf.math.is_nan(one) | tf.math.is_nan(other)
    return (
        choose(is_unbounded, -math.inf, tf.minimum(one, other)),
        choose(is_unbounded, math.inf, tf.maximum(one, other)),
    )


def _unvalidated(bijector: Any) -> Any:
    """`bijector` without `validate_args`."""
    from tensorflow_probability import bijectors as tfb

    if isinstance(bijector, tfb.Invert):
        return tfb.Invert(_unvalidated(bijector.bijector))
    if isinstance(bijector, tfb.Chain):
        return tfb.Chain([_unvalidated(step) for step in bijector.bijectors])
    return bijector.copy(validate_args=False) if bijector.validate_args else bijector
