"""The Hessian of KL(old, new) at new = old is the Fisher information, as TRPO relies on.

It must also hold one rounding step away, where a clamp of KL at 0 would flatten it. Each reference
is E[score score^T] over a list of outcomes, with scores by central differences of a log-density
that is written here in NumPy and SciPy.
"""

import itertools
from functools import cache, partial

import numpy as np
import pytest
import tensorflow as tf
from scipy import linalg, special, stats

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.layers.shared.suite import under_xla
from tf_policy_dists.mlagents.scaled_gaussian import ScaledGaussianHead

ROWS = 256  # Enough for the large-batch path.
NODES, WEIGHTS = np.polynomial.legendre.leggauss(200)


def jacobian(function, point, step=1e-6):
    moves = np.eye(len(point)) * step
    return np.stack([function(point + h) - function(point - h) for h in moves], -1) / (2 * step)


def fisher(log_densities, params, widths=1.0):
    """For outcomes with these log-densities, each standing for an interval of its width."""
    scores = jacobian(log_densities, params)
    return scores.T * (widths * np.exp(log_densities(params))) @ scores


def through(transform, information):
    """The chain rule, for a family whose own parameters are `transform(params)`."""

    def chained(params):
        change = jacobian(transform, params)
        return change.T @ information(transform(params)) @ change

    return chained


def normal(params):
    return fisher(lambda p: stats.norm.logpdf(15 * NODES, p[0], np.exp(p[1])), params, 15 * WEIGHTS)


def clipped(params):
    def log_densities(p):
        normal = stats.norm(p[0], np.exp(p[1]))
        return np.append(normal.logpdf(NODES), [normal.logcdf(-1), normal.logsf(1)])

    return fisher(log_densities, params, np.append(WEIGHTS, [1, 1]))


def dirichlet(concentration):
    # In an exponential family it is the Hessian of the log-normaliser, here of log B.
    trigamma = partial(special.polygamma, 1)
    return np.diag(trigamma(concentration)) - trigamma(concentration.sum())


concentrations = through(lambda params: 1 + np.logaddexp(0, params), dirichlet)
categorical = partial(fisher, special.log_softmax)


def branches(params):
    return linalg.block_diag(categorical(params[:3]), categorical(params[3:]))


def masked(params):
    return fisher(lambda p: special.log_softmax(p[[0, 2, 3]]), params)


def bits(params):
    return np.diag(special.expit(params) * special.expit(-params))


def slates(logits):
    def log_prob(first, second):
        rest = special.logsumexp(np.delete(logits, first))
        return special.log_softmax(logits)[first] + logits[second] - rest

    return np.array([log_prob(*slate) for slate in itertools.permutations(range(len(logits)), 2)])


TABLE = np.array([[1, 0, 1], [1, 1, 1]], bool)


def dependent(logits):
    firsts = special.log_softmax(logits[:2])
    pairs = zip(firsts, TABLE, strict=True)
    return np.concatenate([first + special.log_softmax(logits[2:][row]) for first, row in pairs])


def composite(params):
    return linalg.block_diag(clipped(params[:2]), categorical(params[2:]))


def one_of(params):
    first, second = special.softmax(params[:2])
    parts = first * concentrations(params[2:4]), second * categorical(params[4:])
    return linalg.block_diag(categorical(params[:2]), *parts)


def state_dependent(params):
    """From mu, two features and their two log-sigmas, to mu and the action's log-sigma."""
    return np.array([params[0], np.log(np.sum(params[1:3] ** 2 * np.exp(2 * params[3:]))) / 2])


def smooth_clip(params):
    roots = np.hypot(params[1] + 20, 1) - np.hypot(params[1] - 2, 1)
    return np.array([params[0], (-18 + roots) / 2])


def tfp_head(**arguments):
    from tensorflow_probability import distributions as tfd

    return tpd.TfpHead(tfd.Categorical(tf.Variable(tf.zeros(3))), **arguments)


def composite_head(**arguments):
    parts = tpd.ClippedGaussianHead(1, **arguments), tpd.MultiCategoricalHead([3], **arguments)
    return tpd.CompositeHead(parts, **arguments)


def one_of_head(**arguments):
    alternatives = [tpd.BetaHead(1, **arguments), tpd.MultiCategoricalHead([3], **arguments)]
    return tpd.ParameterizedHead(alternatives, **arguments)


# Epsilon-greedy, deterministic and uniform heads have no density that their parameters move.
FAMILIES = {
    "gaussian": (partial(tpd.GaussianHead, 1), normal),
    "squashed": (partial(tpd.GaussianHead, 1, True, low=0, high=9), normal),
    "smooth": (partial(tpd.GaussianHead, 1, log_sigma_clip="smooth"), through(smooth_clip, normal)),
    "scaled": (partial(ScaledGaussianHead, 1), normal),
    "clipped": (partial(tpd.ClippedGaussianHead, 1), clipped),
    "beta": (partial(tpd.BetaHead, 1, low=-1, high=3), concentrations),
    "dirichlet": (partial(tpd.DirichletHead, 3), concentrations),
    "categorical": (partial(tpd.MultiCategoricalHead, [3, 2]), branches),
    "wide": (partial(tpd.MultiCategoricalHead, [3, 70]), branches),
    "cooled": (
        partial(tpd.MultiCategoricalHead, [3], temperature=0.5),
        through(lambda params: 2 * params, categorical),
    ),
    "masked": (partial(tpd.MultiCategoricalHead, [4]), masked),
    "gumbel_softmax": (partial(tpd.GumbelSoftmaxHead, [3, 2], 0.5), branches),
    "bernoulli": (partial(tpd.BernoulliHead, 3), bits),
    "ranking": (partial(tpd.RankingHead, 4, 2), partial(fisher, slates)),
    "dependent": (
        partial(tpd.DependentCategoricalHead, [2, 3], [[], [0]], None),
        partial(fisher, dependent),
    ),
    "composite": (composite_head, composite),
    "one_of": (one_of_head, one_of),
    "tfp": (tfp_head, categorical),
}
MASKS = {"masked": np.tile([True, False, True, True], [ROWS, 1]), "dependent": [None, TABLE]}


@cache
def as_graph(function):
    """The graph and the XLA case of a test share this trace, if they share `function`."""
    return tf.function(function, autograph=False)


each_mode = pytest.mark.parametrize(
    "compile_",
    [
        pytest.param(lambda function: function, id="eager"),
        pytest.param(as_graph, id="graph", marks=pytest.mark.slow),
        pytest.param(lambda each: under_xla(as_graph(each)), id="xla", marks=pytest.mark.slow),
    ],
)


def problem(points, information, dtype):
    """Old and new parameters [ROWS, P], directions, and Fisher times each direction.

    In the first rows new equals old. In the others each entry is one float above or below.
    """
    rng = np.random.default_rng(1)
    points = points.astype(dtype)
    old = np.tile(points, [ROWS // len(points), 1])
    new = np.nextafter(old, rng.choice([-np.inf, np.inf], old.shape).astype(dtype))
    new[: len(points)] = points
    matrices = np.tile([information(np.float64(x)) for x in points], [ROWS // len(points), 1, 1])
    directions = rng.normal(size=old.shape).astype(dtype)
    return old, new, directions, np.einsum("rij,rj->ri", matrices, directions)


def some_points(size):
    scales = np.array([0, 1e-3, 1e-3, 0.01, 0.01, 0.1, 0.3, 0.3])[:, None]
    return scales * np.random.default_rng(0).uniform(-2, 2, (len(scales), size))


def hessian_products(kl, new, directions, weights=()):
    """The derivative of the gradient of `kl(new)` along `directions`, by `new` and `weights`."""
    with tf.GradientTape() as outer:
        outer.watch(new)
        with tf.GradientTape() as inner:
            inner.watch(new)
            divergence = kl(new)
        along = tf.reduce_sum(inner.gradient(divergence, new) * directions)
    return outer.gradient(along, [new, *weights])


@each_mode
@pytest.mark.parametrize("name", FAMILIES)
def test_hessian_of_kl_by_the_parameters(name, compile_):
    products, arguments, expected = family_problem(name, "float32")
    assert_close(compile_(products)(*arguments)[0], expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_hessian_of_kl_in_float64(name):
    products, arguments, expected = family_problem(name, "float64")
    assert_close(products(*arguments)[0], expected, 1e-7)


@cache
def family_problem(name, dtype):
    """A function that gives Hessian products, its arguments, and what it should return."""
    make, information = FAMILIES[name]
    head, mask = make(dtype=dtype), MASKS.get(name)
    old, new, directions, expected = problem(some_points(head.params_size), information, dtype)

    def products(old, new):
        before = head.distribution(old, mask)
        return hessian_products(lambda x: before.kl(head.distribution(x, mask)), new, directions)

    return products, (tf.constant(old), tf.constant(new)), expected


@each_mode
@pytest.mark.parametrize("name", ["gaussian", "categorical", "beta"])
def test_hessian_of_kl_through_the_dense_layer(name, compile_):
    """With an identity kernel the features are the parameters, so the chain rule is simple."""
    make, information = FAMILIES[name]
    head = make(kernel_initializer="identity")
    head.build((None, head.params_size))
    old, new, directions, expected = problem(some_points(head.params_size), information, "float32")

    def products(old, new):
        before = head.distribution(old)
        return hessian_products(
            lambda x: before.kl(head.distribution(head(x, seed=0)["params"])),
            new,
            directions,
            [head.kernel.value, head.bias.value],
        )

    by_features, by_kernel, by_bias = compile_(products)(tf.constant(old), tf.constant(new))
    assert_close(by_features, expected)
    assert_close(by_kernel, new.T @ expected)
    assert_close(by_bias, expected.sum(0))


@each_mode
def test_hessian_of_kl_with_state_dependent_noise(compile_):
    points = some_points(5) + np.array([0, 1, -0.5, 0, 0])
    old, new, directions, expected = problem(points, through(state_dependent, normal), "float32")
    make = partial(tpd.StateDependentGaussian.from_params, size=1)

    def products(old, new):
        return hessian_products(lambda x: make(old).kl(make(x)), new, directions)

    assert_close(compile_(products)(tf.constant(old), tf.constant(new))[0], expected)


@each_mode
def test_hessian_of_kl_with_bounds_by_row(compile_):
    old, new, directions, expected = problem(some_points(2), normal, "float32")
    head, bounds = tpd.RowBoundsHead(1), np.arange(2 * ROWS, dtype=np.float32).reshape(ROWS, 2)

    def products(old, new):
        def make(params):
            return head.distribution(tf.concat([params, bounds], -1))

        return hessian_products(lambda x: make(old).kl(make(x)), new, directions)

    assert_close(compile_(products)(tf.constant(old), tf.constant(new))[0], expected)
