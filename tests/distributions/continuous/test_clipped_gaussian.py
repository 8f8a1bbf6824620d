import mpmath
import numpy as np
import pytest
import tensorflow as tf
from scipy import integrate, special, stats

import tf_policy_dists as tpd
from tests.checks import (
    assert_close,
    assert_follows,
    assert_frequencies,
    exact_value_and_gradient,
    value_and_gradient,
)

LOW, HIGH = -1.0, 2.0
# mu and log-sigma: ordinary, on a bound, wide, narrow, and far into each tail.
POINTS = np.float32(
    [[0.3, 0], [2, -1], [0, 2], [0.5, -20], [-3, -0.5], [4.5, 0], [12, -1], [-40, -3], [3, -20]]
)


def clipped(params, **options):
    return tpd.ClippedGaussian.from_params(params, LOW, HIGH, **options)


def exact_log_masses(mu, log_sigma):
    sigma = mpmath.exp(log_sigma)
    return [mpmath.log(mpmath.ncdf(gap / sigma)) for gap in (LOW - mu, mu - HIGH)]


def exact_log_density(x, mu, log_sigma):
    noise = (x - mu) / mpmath.exp(log_sigma)
    return -(noise**2) / 2 - log_sigma - mpmath.log(2 * mpmath.pi) / 2


def expectation(mu, log_sigma, inside, at_bounds):
    """By Gauss-Legendre quadrature over the noise, with no use of the closed forms."""
    sigma = mpmath.exp(log_sigma)
    start, end = (min(max((bound - mu) / sigma, -9), 9) for bound in (LOW, HIGH))
    total = 0
    for node, weight in zip(*np.polynomial.legendre.leggauss(48), strict=True):
        z = start + (end - start) * (mpmath.mpf(node) + 1) / 2
        total += (end - start) / 2 * weight * mpmath.npdf(z) * inside(mu + sigma * z)
    masses = map(mpmath.exp, exact_log_masses(mu, log_sigma))
    return total + mpmath.fdot(masses, at_bounds)


def assert_matches(function, exact, points):
    values, gradients = value_and_gradient(function, points)
    expected = [exact_value_and_gradient(exact, point) for point in points]
    assert_close(values, [value for value, _ in expected])
    assert_close(gradients, [gradient for _, gradient in expected])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 5e-14)])
def test_the_mass_on_a_bound_is_the_log_of_the_normal_cdf(dtype, tolerance):
    def log_normal_cdf(z):
        return tpd.ClippedGaussian(-z[:, None], 0.0, low=0.0, high=np.inf).log_prob([0.0])

    z = np.concatenate([np.linspace(-9, 9, 361), -np.logspace(1, 9, 30)]).astype(dtype)
    value, slope = value_and_gradient(log_normal_cdf, z)
    z = np.float64(z)
    assert_close(value, special.log_ndtr(z), tolerance)
    assert_close(slope, np.sqrt(2 / np.pi) / special.erfcx(-z / np.sqrt(2)), 10 * tolerance)


@pytest.mark.parametrize(("side", "action"), [(0, LOW), (1, HIGH)])
def test_log_prob_on_a_bound_is_the_mass_beyond_it(side, action):
    assert_matches(
        lambda params: clipped(params).log_prob([action]),
        lambda *point: exact_log_masses(*point)[side],
        POINTS,
    )


def test_masses_and_density_sum_to_one():
    dist = clipped([0.3, 0.2])
    x = np.linspace(LOW + 1e-6, HIGH - 1e-6, 201)
    inside = integrate.simpson(np.exp(dist.log_prob(x[:, None])), x=x)
    assert_close(inside + np.exp(dist.log_prob([[LOW], [HIGH]])).sum(), 1)
    assert not np.exp(dist.log_prob([[LOW - 0.001], [HIGH + 0.001], [np.nan]])).any()


def test_entropy():
    def exact(mu, log_sigma):
        masses = exact_log_masses(mu, log_sigma)
        return -expectation(mu, log_sigma, lambda x: exact_log_density(x, mu, log_sigma), masses)

    assert_matches(lambda params: clipped(params).entropy(), exact, POINTS)


def test_kl():
    def exact(*point):
        p, q = point[:2], point[2:]
        ratios = [a - b for a, b in zip(exact_log_masses(*p), exact_log_masses(*q), strict=True)]
        return expectation(
            *p, lambda x: exact_log_density(x, *p) - exact_log_density(x, *q), ratios
        )

    pairs = np.float32([[0.3, 0, 1, 0.5], [0, 2, 0.5, -6], [8, 0, 9, -8], [-3, -1, 30, -2]])
    assert_matches(lambda x: clipped(x[:, :2]).kl(clipped(x[:, 2:])), exact, pairs)
    near = clipped([0.3, 0.0]).kl(clipped([0.3, 1e-4]))
    assert_close(near / exact_value_and_gradient(exact, [0.3, 0, 0.3, 1e-4])[0], 1, 1e-2)
    assert not np.any(clipped(POINTS).kl(clipped(POINTS)))


def test_moments():
    dist = clipped(POINTS)
    for point, got_mean, got_variance in zip(POINTS, dist.mean(), dist.variance(), strict=True):
        point = [mpmath.mpf(float(x)) for x in point]
        mean = expectation(*point, lambda x: x, [LOW, HIGH])
        square = expectation(*point, lambda x: x**2, [LOW**2, HIGH**2])
        assert_close([got_mean[0], got_variance[0]], [mean, square - mean**2], 1e-6)


def test_draws():
    dist, normal = clipped([0.8, 0.3]), stats.norm(0.8, np.exp(0.3))
    draw = dist.draw(20000, seed=1)
    assert_follows(draw.raw_sample, normal.cdf)
    assert np.array_equal(draw.sample, np.clip(draw.raw_sample, LOW, HIGH))
    place = np.int64(draw.sample > LOW) + np.int64(draw.sample == HIGH)
    assert_frequencies(place, np.diff(normal.cdf([-np.inf, LOW, HIGH, np.inf])))
    assert_close(draw.log_prob, dist.log_prob(draw.sample))
    scores = [normal.logcdf(LOW), normal.logpdf(draw.raw_sample), normal.logsf(HIGH)]
    assert_close(dist.raw_log_prob(draw.raw_sample), np.choose(place, scores)[:, 0])


@pytest.mark.parametrize("reparameterize", [False, True])
def test_gradient_of_a_draw(reparameterize):
    def gradient(function):
        return value_and_gradient(function, np.float32([[0.8, 0.3]] * 50))[1].numpy()

    def draw(params):
        return clipped(params, reparameterize=reparameterize).draw(seed=1)

    action = draw(np.float32([[0.8, 0.3]] * 50)).sample.numpy()
    is_inside = (action > LOW) & (action < HIGH)
    assert 0 < is_inside.mean() < 1
    assert_close(gradient(lambda x: draw(x).sample)[:, :1], is_inside * reparameterize)
    score = gradient(lambda x: clipped(x).log_prob(action))
    expected = np.where(is_inside & reparameterize, [0, -1], score)
    assert_close(gradient(lambda x: draw(x).log_prob), expected)


def test_tanh_mean():
    mean = 0.5 + 1.5 * np.tanh(3)
    dist = clipped([3.0, -1.0], tanh_mean=True)
    assert_close(dist.deterministic_sample(), [mean])
    assert_close(dist.log_prob([1.0]), stats.norm(mean, np.exp(-1)).logpdf(1))
    assert dist.params.numpy().tolist() == [3, -1]


@pytest.mark.parametrize("far", [np.inf, np.finfo(np.float32).max])
def test_open_and_fixed_dimensions(far):
    def totals(params):
        dist = tpd.ClippedGaussian.from_params(params, [-far, 0, 3], [far, far, 3])
        other = tpd.ClippedGaussian([1.0, 0.0, 9.0], 0.0, [-far, 0, 3], [far, far, 3])
        return tf.stack([dist.log_prob([0, 0, 3]), dist.entropy(), dist.kl(other), *dist.mean()])

    values, gradient = value_and_gradient(totals, tf.zeros(6))
    normal, log_half = stats.norm(), np.log(0.5)
    entropy = 1.5 * normal.entropy() - log_half / 2
    assert_close(values, [normal.logpdf(0) + log_half, entropy, 0.5, 0, normal.pdf(0), 3])
    assert np.isfinite(gradient).all()


def test_kl_refuses_other_bounds_and_families():
    with pytest.raises(ValueError, match="bounds"):
        clipped([0.0, 0.0]).kl(tpd.ClippedGaussian([0.0], 0.0))
    with pytest.raises(TypeError, match="ClippedGaussian and Gaussian"):
        clipped([0.0, 0.0]).estimate_kl(tpd.Gaussian([0.0], 0.0))
