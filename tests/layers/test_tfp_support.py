"""A `TfpHead` gives probability 0 outside the support, and TFP's own log-prob inside it."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import stats

import tf_policy_dists as tpd
from tests.checks import assert_close, value_and_gradient

tfd, tfb, V = tfp.distributions, tfp.bijectors, tf.Variable
THREE, UNIT, EYE = [0.5, 1.0, 1.5], [0.6, 0.0, -0.8], [[1.0, 0.0], [0.0, 1.0]]
NOT_POSITIVE, NOT_UNIT, NOT_COUNT = [-5, -1e-6], [-0.5, 1.5], [-1, 1.5]
NOT_SHARES = [[0.5, 0.5, 0.5], [-0.5, 0.5, 1]]
NOT_DEFINITE = [[[1, 2], [2, 1]], [[1, 0.5], [0, 1]], [[-1, 0], [0, -1]]]


def mixture(components):
    return tfd.MixtureSameFamily(tfd.Categorical(V([0.0, 0.0])), components)


# The template, a value in its support, and values outside it.
FAMILIES = {
    "exponential": (lambda: tfd.Exponential(V(1.0)), 0, NOT_POSITIVE),
    "gamma": (lambda: tfd.Gamma(1.0, V(1.0)), 2, NOT_POSITIVE),
    "chi": (lambda: tfd.Chi(V(3.0)), 2, NOT_POSITIVE),
    "chi2": (lambda: tfd.Chi2(V(2.0)), 2, NOT_POSITIVE),
    "half_normal": (lambda: tfd.HalfNormal(V(1.0)), 2, NOT_POSITIVE),
    "half_cauchy": (lambda: tfd.HalfCauchy(V(1.0), V(1.0)), 2, [0.5]),
    "inverse_gamma": (lambda: tfd.InverseGamma(V(2.0), V(1.0)), 2, NOT_POSITIVE),
    "inverse_gaussian": (lambda: tfd.InverseGaussian(V(2.0), V(1.0)), 2, NOT_POSITIVE),
    "log_normal": (lambda: tfd.LogNormal(V(0.0), V(1.0)), 2, [-5, 0]),
    "weibull": (lambda: tfd.Weibull(1.0, V(1.0)), 2, NOT_POSITIVE),
    "pareto": (lambda: tfd.Pareto(V(2.0), 1.0), 2, [0.5, -1]),
    "generalized_pareto": (lambda: tfd.GeneralizedPareto(V(0.0), V(1.0), -0.5), 1, [-1, 3]),
    "extreme_value": (lambda: tfd.GeneralizedExtremeValue(V(0.0), V(1.0), 0.5), 1, [-3]),
    "beta": (lambda: tfd.Beta(1.0, V(3.0)), 0.3, NOT_UNIT),
    "kumaraswamy": (lambda: tfd.Kumaraswamy(V(2.0), V(3.0)), 0.3, NOT_UNIT),
    "continuous_bernoulli": (lambda: tfd.ContinuousBernoulli(V(1.0)), 0.3, NOT_UNIT),
    "truncated": (lambda: tfd.TruncatedNormal(V(0.0), V(1.0), 0.0, 1.0), 1, NOT_UNIT),
    "von_mises": (lambda: tfd.VonMises(V(4.0), V(1.0)), 3, [4, -4]),
    "bernoulli": (lambda: tfd.Bernoulli(V(1.0)), 1, [-1, 0.5, 2]),
    "float_bernoulli": (lambda: tfd.Bernoulli(V(1.0), dtype=tf.float32), 1, [0.5, 2]),
    "binomial": (lambda: tfd.Binomial(4.0, V(1.0)), 4, [*NOT_COUNT, 5]),
    "beta_binomial": (lambda: tfd.BetaBinomial(4.0, V(2.0), V(3.0)), 4, [*NOT_COUNT, 5]),
    "geometric": (lambda: tfd.Geometric(V(0.5)), 3, NOT_COUNT),
    "negative_binomial": (lambda: tfd.NegativeBinomial(3.0, V(0.5)), 3, NOT_COUNT),
    "poisson": (lambda: tfd.Poisson(V(2.0)), 3, NOT_COUNT),
    "skellam": (lambda: tfd.Skellam(V(2.0), V(1.0)), -3, [1.5]),
    "ordered": (lambda: tfd.OrderedLogistic([0.0, 1.0], V(0.5)), 2, [-1, 3]),
    "quantized": (lambda: tfd.QuantizedDistribution(tfd.Normal(V(0.0), 2.0), -2.0), 1, [0.5, -3]),
    "one_hot": (lambda: tfd.OneHotCategorical(V(THREE)), [0, 1, 0], [[1, 1, 0], [0, 0, 0]]),
    "multinomial": (lambda: tfd.Multinomial(3.0, V(THREE)), [0, 1, 2], [[1, 1, 0], [4, -1, 0]]),
    "ranking": (lambda: tfd.PlackettLuce(V(THREE)), [2, 0, 1], [[0, 0, 1], [0, 1, 3]]),
    "dirichlet": (lambda: tfd.Dirichlet(V(THREE)), [0.2, 0.3, 0.5], NOT_SHARES),
    "relaxed": (lambda: tfd.RelaxedOneHotCategorical(1.0, V(THREE)), [0.2, 0.3, 0.5], NOT_SHARES),
    "sphere": (lambda: tfd.VonMisesFisher(UNIT, V(2.0)), UNIT, [THREE, [0, 0, 0]]),
    "wishart": (lambda: tfd.WishartTriL(3.0, V(EYE)), [[2, 1], [1, 2]], NOT_DEFINITE),
    "lkj": (lambda: tfd.LKJ(2, V(2.0)), [[1, 0.5], [0.5, 1]], [*NOT_DEFINITE, [[2, 0], [0, 2]]]),
    "batch": (lambda: tfd.Exponential(V([1.0, 2.0])), [1, 2], [[1, -2]]),
    "independent": (lambda: tfd.Independent(tfd.Poisson(V([1.0, 2.0])), 1), [1, 2], [[1, 0.5]]),
    "sample": (lambda: tfd.Sample(tfd.Exponential(V(1.0)), 2), [1, 2], [[-1, 2]]),
    "mixture": (lambda: mixture(tfd.Exponential(V([1.0, 2.0]))), 1, NOT_POSITIVE),
    "mixed_indices": (lambda: mixture(tfd.Categorical(V([THREE, UNIT]))), 1, [-1, 3]),
    "shifted": (lambda: tfb.Shift(3.0)(tfd.Exponential(V(2.0))), 4, [2]),
    "learned_shift": (lambda: tfb.Shift(V(3.0))(tfd.Chi(V(3.0))), 4, [2]),
    "scaled_counts": (lambda: tfb.Scale(0.5)(tfd.Poisson(V(2.0))), 1.5, [-0.5, 0.7]),
    "root": (lambda: tfb.Invert(tfb.Square())(tfd.Gamma(V(2.0), 1.0)), 2, [-2]),
    "shares": (
        lambda: tfb.IteratedSigmoidCentered()(tfd.MultivariateNormalDiag(V([0.0, 1.0]))),
        [0.2, 0.3, 0.5],
        NOT_SHARES,
    ),
}


def scores(head, actions):
    def log_prob(params):
        return head.distribution(params).log_prob(np.float32(actions))

    return value_and_gradient(log_prob, tf.zeros([len(actions), head.params_size]))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_only_the_support_has_probability(name):
    make, inside, outside = FAMILIES[name]
    template = make()
    outside = [*outside, np.full(np.shape(inside), np.nan), np.full(np.shape(inside), np.inf)]
    log_probs, gradients = scores(tpd.TfpHead(template), [inside, *outside])
    assert_close(log_probs[0], np.sum(template.log_prob(tf.cast(inside, template.dtype))))
    assert_close(log_probs[1:], -1e30)
    assert np.isfinite(gradients[0]).all()
    assert np.any(gradients[0])
    assert not np.any(gradients[1:])


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_a_component_of_a_mixture_adds_nothing_outside_its_own_support(xla):
    head = tpd.TfpHead(mixture(tfb.Shift([0.0, 3.0])(tfd.Gamma(V([2.0, 2.0]), 2.0))))
    actions = np.array([1.0, 3.0, 4.0])
    run = tf.function(lambda: scores(head, actions), jit_compile=xla, autograph=False)
    log_probs, gradients = run()
    densities = stats.gamma(2, loc=[0, 3], scale=0.5).pdf(actions[:, None])
    assert_close(log_probs, np.log(densities.mean(1)))
    assert np.isfinite(gradients).all()
    assert_close(gradients[:, :2], densities / densities.sum(1, keepdims=True) - 0.5)


@pytest.mark.parametrize("family", [tfd.Weibull, tfd.Gamma])
def test_a_draw_that_rounds_onto_an_infinite_density_has_a_finite_log_prob(family):
    head = tpd.TfpHead(family(V(0.02), V(1.0)))
    draw = head.distribution(tf.zeros([200, 2])).draw(seed=0)
    log_probs, gradients = scores(head, draw.sample)
    assert np.any(draw.sample <= np.finfo(np.float32).tiny)
    assert np.isfinite([log_probs, *tf.transpose(gradients)]).all()
    assert_close(log_probs, draw.log_prob)


@pytest.mark.slow
def test_the_greedy_action_is_in_the_support():
    def greedy(template):
        head = tpd.TfpHead(template)
        return head.distribution(tf.zeros(head.params_size)).deterministic_sample()

    assert_close(greedy(tfd.VonMises(V(4.0), 1.0)), 4 - 2 * np.pi)
    assert greedy(tfd.Skellam(V(2.7), 1.0)) == 2
    # The mean, a third each, rounds to no choice at all.
    assert sorted(greedy(tfd.Multinomial(1.0, V([0.0, 0.0, 0.0])))) == [0, 0, 1]


def test_a_mixtures_own_draws_count_each_component_only_within_its_support():
    laplace = mixture(tfb.Scale([-1.0, 1.0])(tfd.Exponential(V([1.0, 1.0]))))
    head = tpd.TfpHead(laplace)
    out = head(tf.zeros([40, 2]), seed=1)
    expected = stats.laplace.logpdf(out["sample"])
    assert_close(out["total_log_probs"][:, 0], expected)
    assert_close(head.distribution(out["params"]).raw_log_prob(out["raw_sample"]), expected)


@pytest.mark.parametrize("name", ["dirichlet", "relaxed", "shares"])
def test_cloning_raises_a_share_of_0_in_every_family_of_shares(name):
    head = tpd.TfpHead(FAMILIES[name][0]())
    dist = head.distribution(tf.zeros(head.params_size))
    assert_close(dist.off_bounds([0.0, 0.0, 1.0]), [0.0025, 0.0025, 0.995], 1e-6)
