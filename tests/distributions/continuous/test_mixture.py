import math

import mpmath as mp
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
from tests.distributions.continuous.test_gaussian import INF, LOG_SLOPES, MAPS, each_bounds

# Two components of one dimension: logits, mu, log-sigma.
PARAMS = np.float32([0.4, -0.3, -1.0, 0.8, -0.9, -0.4])


def mixture(params, bounds=(-INF, INF), components=2):
    return tpd.MixtureGaussian.from_params(params, components, True, *bounds)


def exact_log_prob(bounds, *point):
    """For two components of two dimensions: 10 parameters, then the raw value."""
    logits, mu, log_sigma, raw = point[:2], point[2:6], point[6:10], point[10:]
    with mp.extradps(60):
        densities = [mp.npdf(raw[i % 2], mu[i], mp.exp(log_sigma[i])) for i in range(4)]
        total = sum(mp.exp(logits[k]) * densities[2 * k] * densities[2 * k + 1] for k in range(2))
        slopes = mp.fprod(mp.diff(MAPS[bounds], x) for x in raw)
        return mp.log(total / sum(map(mp.exp, logits)) / slopes)


def raw_density(params, raw):
    weights, normals = special.softmax(params[:2]), stats.norm(params[2:4], np.exp(params[4:]))
    return normals.pdf(raw[:, None]) @ weights


POINTS = np.float32(
    [
        [0.4, -0.3, -1, 0.5, 0.8, 0, -0.9, 0, -0.4, 0.3, 0.1, 0.2],
        [0, 1, 12, -20, 11, -21, 0, 0, 0.5, 0.5, 11.5, -20.5],  # Where tanh saturates.
        [0, 1, -1, 0, 1, 0, -9, -9, -8, -8, 5, 5],  # 10^4 sigmas from both.
        [0, 1, 1, 0, 1, 0, -9, -9, -9, -9, 5, 5],  # As far, from equal components.
        [0, 1, 0, 0, 1, 1, -20, -20, -20, -20, 1e-9, 0],
        [-200, 0, 0, 0, 20, 0, 0, 0, 0, 0, 0, 0],  # A weight of e^-200 explains half.
    ]
)


@each_bounds
def test_raw_log_prob_and_its_gradients(bounds):
    values, gradients = value_and_gradient(
        lambda x: mixture(x[:, :10], bounds).raw_log_prob(x[:, 10:]), POINTS
    )
    for point, value, gradient in zip(POINTS, values, gradients, strict=True):
        exact = exact_value_and_gradient(lambda *x: exact_log_prob(bounds, *x), point)
        assert_close(value, exact[0])
        assert_close(gradient, exact[1])


def test_a_draw_has_the_score_function_gradient(compiled):
    params = POINTS[:2, :10]

    def draw(x):
        drawn = mixture(x, (2.0, 12.0)).draw(seed=[1, 2])
        gradient = value_and_gradient(
            lambda x: mixture(x, (2.0, 12.0)).draw(seed=[1, 2]).log_prob, x
        )
        return drawn.raw_sample, *gradient

    for own, raw, value, gradient in zip(params, *compiled(draw)(params), strict=True):
        exact = exact_value_and_gradient(lambda *x: exact_log_prob((2.0, 12.0), *x), [*own, *raw])
        assert_close(value, exact[0])
        assert_close(gradient, exact[1][:10])


def test_a_narrow_component_far_away_leaves_the_gradient_alone():
    params = np.float32([0, 0, 1e5, 0, -100, 0])
    value, gradient = value_and_gradient(lambda x: mixture(x).log_prob([3.0]), params)
    assert_close(value, stats.norm.logpdf(3) - math.log(2))
    assert_close(gradient, [-0.5, 0.5, 0, 3, 0, 8])


@pytest.mark.parametrize("log_sigma", [-20, -100])
def test_a_draw_is_scored_from_its_noise_where_it_rounds_to_the_mean(log_sigma, compiled):
    def draw(params):
        return mixture(params).draw(20_000, seed=0)

    drawn = compiled(draw)(np.float32([0, 1, 5, 5, log_sigma, log_sigma]))
    assert np.all(drawn.sample == 5)
    squared_noise = -2 * (drawn.log_prob.numpy() + log_sigma) - math.log(2 * math.pi)
    assert_follows(squared_noise, stats.chi2(1).cdf)


@each_bounds
def test_density_integrates_to_one_and_gives_the_moments(bounds):
    dist = mixture(PARAMS, bounds)
    actions = np.linspace(*np.clip(bounds, -15, 15), 60_001)
    density = np.exp(dist.log_prob(actions[:, None]))
    mean = integrate.simpson(density * actions, x=actions)
    assert_close(integrate.simpson(density, x=actions), 1)
    assert_close(dist.mean(), [mean])
    assert_close(dist.variance(), [integrate.simpson(density * (actions - mean) ** 2, x=actions)])


def test_one_component_is_chosen_for_the_whole_action():
    weights, mu = [0.2, 0.0, 0.5, 0.3], np.float32([[-20, 20], [9, 9], [0, 0], [20, -20]])
    with np.errstate(divide="ignore"):
        dist = tpd.MixtureGaussian(np.log(weights), mu, np.log([[1, 2], [1, 1], [0.5, 1], [2, 1]]))
    samples = dist.sample(20_000, seed=0).numpy()
    nearest = np.linalg.norm(samples[:, None] - mu, axis=-1).argmin(1)
    assert_frequencies(nearest, weights)
    noise = (samples - mu[nearest]) / np.exp(dist.log_sigma.numpy())[nearest]
    assert_follows(noise, stats.norm.cdf)
    assert abs(np.corrcoef(noise.T)[0, 1]) < 4 / math.sqrt(len(noise))


def test_the_greedy_action_is_the_mean_of_the_heaviest_component():
    logits = [[0.0, 1.0, 0.5], [1.0, 0.0, 1.0], [-INF, 2.0, 2.0]]
    mu = np.tile(np.float32([[-2], [0.5], [3]]), [3, 1, 1])
    # The last component has by far the highest peak, which must not matter.
    dist = tpd.MixtureGaussian(logits, mu, [[[0.0], [0.0], [-9.0]]], True, 0.0, 10.0)
    assert_close(dist.deterministic_sample()[:, 0], 5 + 5 * np.tanh([0.5, -2, 0.5]))


def test_a_logit_of_minus_infinity_turns_its_component_off():
    params = np.float32([-INF, 0, 3, 0, -5, 0])
    value, gradient = value_and_gradient(lambda x: mixture(x).log_prob([3.0]), params)
    assert_close(value, stats.norm.logpdf(3))
    assert_close(gradient, [0, 0, 0, 3, 0, 8])
    assert mixture(params).valid


def test_a_fixed_dimension_adds_nothing():
    params = np.float32([0.4, -0.3, -1, 50, 0.8, 7, -0.9, -20, -0.4, 1])
    bounds = ([-INF, 0.1], [INF, 0.1])
    value, gradient = value_and_gradient(lambda x: mixture(x, bounds).log_prob([0.3, 0.1]), params)
    assert_close(value, np.log(raw_density(PARAMS, np.array([0.3]))[0]))
    assert not gradient.numpy()[3::2].any()
    assert np.all(mixture(params, bounds).sample(9)[:, 1] == np.float32(0.1))
    assert mixture(params, bounds).log_prob([0.3, 0.2]) == np.float32(-1e30)


def test_actions_on_and_past_a_bound(compiled):
    params = np.tile(POINTS[0, :10], [7, 1])
    actions = np.float32([[12, 5], [12.001, 5], [1, 13], [np.nan, 5], [5, INF], [5, -INF], [2, 2]])

    def score(x):
        return value_and_gradient(lambda x: mixture(x, (2.0, 12.0)).log_prob(actions), x)

    values, gradients = compiled(score)(params)
    raw = [math.atanh(1 - 2**-24), math.atanh(-0.4)]
    assert_close(values[0], float(exact_log_prob((2.0, 12.0), *map(float, params[0]), *raw)))
    assert np.all(values[1:6] == np.float32(-1e30))
    assert not np.any(gradients[1:6])
    assert np.isfinite(gradients).all()
    assert_close(mixture(params[0], (2.0, 12.0)).off_bounds([12, 5]), [11.95, 5])


def test_a_density_below_the_smallest_log_prob_is_impossible():
    value, gradient = value_and_gradient(lambda x: mixture(x, (-1, 1)).raw_log_prob([1e30]), PARAMS)
    assert value == np.float32(-1e30)
    assert not np.any(gradient)


def test_invalid_rows(compiled):
    params = np.tile(PARAMS, [6, 1])
    params[1, 0], params[2, 3], params[3, 5], params[4, 2] = np.nan, np.nan, np.nan, INF
    params[5, :2] = -INF

    def run(x):
        dist = mixture(x, (2.0, 12.0))
        return dist.valid, dist.draw(seed=0), dist.deterministic_draw(), dist.score([3.0])

    valid, *draws = compiled(run)(params)
    assert valid.numpy().tolist() == [True] + [False] * 5
    for draw in draws:
        assert np.array_equal(np.isfinite(draw.log_prob), valid)
        assert np.all((draw.sample >= 2) & (draw.sample <= 12))
    with pytest.raises(tf.errors.InvalidArgumentError, match="row 1"):
        tpd.MixtureGaussian.from_params(params, 2, validate_args=True)


@pytest.mark.parametrize("quantity", ["entropy", "kl"])
def test_estimates_and_their_gradients_are_right_in_expectation(quantity):
    bounds, raw, rows = (2.0, 12.0), np.linspace(-12, 12, 4001), 100_000
    point = np.append(PARAMS, [0, 0.2, -0.5, 1, 0, -0.2])

    def exact(x):
        p, q = raw_density(x[:6], raw), raw_density(x[6:], raw)
        values = np.log(p / q) if quantity == "kl" else LOG_SLOPES[bounds](raw) - np.log(p)
        return integrate.simpson(p * values, x=raw)

    def estimate(x):
        p, q = mixture(x[:, :6], bounds), mixture(x[:, 6:], bounds)
        return p.estimate_kl(q, seed=0) if quantity == "kl" else p.estimate_entropy(seed=0)

    found = np.column_stack(value_and_gradient(estimate, np.tile(point, [rows, 1])))
    slopes = [(exact(point + h) - exact(point - h)) / 2e-5 for h in 1e-5 * np.eye(12)]
    errors = np.abs(found.mean(0) - [exact(point), *slopes])
    assert np.all(errors <= 4 * found.std(0) / math.sqrt(rows))


def test_what_has_no_closed_form_is_refused():
    dist = mixture(PARAMS)
    assert not dist.has_exact_entropy
    with pytest.raises(NotImplementedError, match="estimate_entropy"):
        dist.entropy()
    with pytest.raises(NotImplementedError, match="estimate_kl"):
        dist.kl(dist)
    with pytest.raises(ValueError, match="no reparameterised draw"):
        dist.draw(reparameterize=True)
    with pytest.raises(ValueError, match="same bounds"):
        dist.estimate_kl(mixture(PARAMS, (-1, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [(-INF, INF), (2.0, 12.0)])
def test_to_tfp(bounds):
    dist, actions = mixture(np.tile(POINTS[0, :10], [2, 1]), bounds), np.float32([[3, 4], [9, 6]])
    assert_close(dist.to_tfp().log_prob(actions), dist.log_prob(actions))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tpd.MixtureGaussian([0.0, 0.0], [0.0, 1.0], 0.0), r"`mu` \[..., C, A\]"),
        (lambda: tpd.MixtureGaussian([0.0], [[0.0], [1.0]], 0.0), "C components"),
        (lambda: tpd.MixtureGaussian([0.0], [[0.0]], 0.0, low=0, high=1), "tanh_squash=True"),
        (lambda: mixture(np.zeros(7)), r"C \+ 2CA"),
        (lambda: mixture(PARAMS).log_prob([0.0, 0.0]), "`action` must have width 1"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
