"""`fit` and `evaluate` score an action on an open bound 0.5% of the range inside."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import stats

import tf_policy_dists as tpd
from tests.checks import assert_close

pytestmark = pytest.mark.filterwarnings("error:Left out")


def policy_of(head, optimizer="sgd", **options):
    policy = tpd.PolicyModel(keras.Sequential([keras.Input((1,)), head]))
    policy.compile(optimizer, **options)
    return policy


def assert_scored_as(head, logged, moved):
    """One step on `logged` sees the log-probs of `moved`, and has a finite gradient."""
    policy = policy_of(head, run_eagerly=True)
    inputs = np.zeros((len(tf.nest.flatten(logged)[0]), 1), np.float32)
    expected = np.mean(policy.distribution(inputs).log_prob(moved))
    assert abs(expected) < 100
    assert_close(policy.train_on_batch(inputs, logged, return_dict=True)["log_prob"], expected)


def floats(*rows):
    return np.float32(rows)


@pytest.mark.parametrize(
    ("make", "logged", "moved"),
    [
        (
            lambda: tpd.GaussianHead(1, tanh_squash=True),
            floats([1], [-1], [0.999999], [1.0000001], [32767 / 32768], [0.999]),
            floats([0.99], [-0.99], [0.99], [0.99], [0.99], [0.999]),
        ),
        (
            lambda: tpd.GaussianHead(3, True, low=[0, 2, -np.inf], high=[np.inf, 2, 1]),
            floats([0, 2, 1], [1e-6, 2, 0]),
            floats([0.005, 2, 0.995], [1e-6, 2, 0]),
        ),
        (lambda: tpd.BetaHead(2, low=10, high=14), floats([10, 14]), floats([10.02, 13.98])),
        (lambda: tpd.ClippedGaussianHead(2), floats([1, -1]), floats([1, -1])),
        (
            lambda: tpd.DirichletHead(3),
            floats([1, 0, 0], [0.998, 0.001, 0.001]),
            floats([0.995, 0.0025, 0.0025], [0.998, 0.001, 0.001]),
        ),
        (
            lambda: tpd.head_for_space(
                spaces.Dict(grid=spaces.Box(0, 4, (1, 2)), gear=spaces.Discrete(2))
            ),
            {"grid": floats([[0, 4]]), "gear": np.array([1])},
            {"grid": floats([[0.02, 3.98]]), "gear": np.array([1])},
        ),
        (
            lambda: tpd.head_for_space(spaces.OneOf([spaces.Box(0, 4), spaces.Box(0, 2)])),
            (np.array([0, 1]), (floats([4], [np.nan]), floats([9], [0]))),
            (np.array([0, 1]), (floats([3.98], [1]), floats([1], [0.01]))),
        ),
    ],
    ids=["squashed", "one-sided", "beta", "clipped", "dirichlet", "dict", "one-of"],
)
def test_our_heads(make, logged, moved):
    assert_scored_as(make(), logged, moved)


def templates():
    import tensorflow_probability as tfp

    tfd, tfb, learned = tfp.distributions, tfp.bijectors, tf.Variable

    def mixture(components):
        return tfd.MixtureSameFamily(tfd.Categorical(learned([0.0, 0.0])), components)

    normal, betas = tfd.Normal(learned([0.0, 0.5]), 1.0), tfd.Beta(learned([2.0, 3.0]), 2.0)
    scaled_tanh = tfb.Chain([tfb.Shift(0.3), tfb.Scale(-0.1), tfb.Tanh()])
    mixed_tanh = tfb.Chain([tfb.Tanh(), tfb.ScaleMatvecTriL([[1.0, 0.0], [-1.0, 1.0]])])
    exponential, gamma = tfd.Exponential(learned(9.0)), tfd.Gamma(learned(0.5), 1.0)
    choice, beta = tfd.Categorical(learned([0.0, 0.0])), tfd.Beta(learned(2.0), 2.0)
    sticks, corner = tfb.IteratedSigmoidCentered(), ([[0, 1]], [[0.005, 0.995]])
    return {
        "tanh of a mixture": (tfb.Tanh()(mixture(normal)), [1, -1, 0.5], [0.99, -0.99, 0.5]),
        "mixture of tanh": (mixture(tfb.Tanh()(normal)), [1, -1, 0.5], [0.99, -0.99, 0.5]),
        "scaled tanh": (scaled_tanh(normal), [[0.2, 0.4]], [[0.201, 0.399]]),
        "matrix": (mixed_tanh(tfd.Independent(normal, 1)), [[1, -1]], [[0.99, -0.99]]),
        "beta": (betas, *corner),
        "mixture of betas": (mixture(betas), [0, 1], [0.005, 0.995]),
        "sample": (tfd.Sample(tfd.Kumaraswamy(learned(2.0), 2.0), 2), *corner),
        "dirichlet": (tfd.Dirichlet(learned([2.0, 0.5])), *corner),
        "sticks": (sticks(tfd.Sample(tfd.Normal(learned(0.0), 1.0), 1)), *corner),
        "gamma": (gamma, [0, 1], [0.005, 1]),
        "two families": (tfd.Mixture(choice, [exponential, gamma]), [0, 1], [0.005, 1]),
        "blockwise": (tfd.Blockwise([beta, exponential]), [[1, 0]], [[0.995, 0]]),
        "log-normal": (tfd.LogNormal(learned(0.0), 1.0), [0, 1], [0.005, 1]),
        "exponential": (exponential, [0, 1], [0, 1]),
        "truncated": (tfd.TruncatedNormal(learned(0.0), 1.0, -1.0, 1.0), [1, -1], [1, -1]),
        "poisson": (tfd.Poisson(learned(2.0)), [0, 1], [0, 1]),
    }


@pytest.mark.slow
def test_tfp_heads():
    for name, (template, logged, moved) in templates().items():
        print(name)  # Shows which one failed.
        assert_scored_as(tpd.TfpHead(template), np.float32(logged), np.float32(moved))


@pytest.mark.slow
def test_bounds_that_differ_by_row_under_xla():
    inputs = [keras.Input((1,)) for _ in range(3)]
    policy = tpd.PolicyModel(keras.Model(inputs, tpd.RowBoundsHead(1)(inputs)))
    policy.compile(jit_compile=True)
    data = [floats([0], [0]), floats([0], [5]), floats([2], [7])]
    metrics = policy.test_on_batch(data, floats([2], [5]), return_dict=True)
    assert_close(metrics["log_prob"], stats.norm.logpdf(np.arctanh(0.99)) - np.log(1 - 0.99**2))


@pytest.mark.slow
def test_a_tenth_on_the_bound_pulls_the_greedy_action_only_so_far():
    policy = policy_of(tpd.GaussianHead(1, tanh_squash=True), keras.optimizers.SGD(0.2))
    actions = np.append(np.ones(10), np.linspace(-0.1, 0.1, 90))
    policy.fit(np.zeros((100, 1)), actions, batch_size=100, epochs=40, verbose=0)
    assert_close(policy.act([0.0], deterministic=True), [np.tanh(np.arctanh(0.99) / 10)], 1e-3)
