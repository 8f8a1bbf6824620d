import mpmath
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import (
    assert_close,
    assert_follows,
    assert_frequencies,
    exact_value_and_gradient,
    value_and_gradient,
)
from tf_policy_dists.distributions.random.gumbel import gumbel_noise
from tf_policy_dists.distributions.random.noise import SeededNoise

LOGITS, PAYOFFS = [0.3, -1.0, 1.2], [1.0, 5.0, -2.0]


class Scripted(tpd.Noise):
    def __init__(self, *values):
        self.values = list(values)

    def uniform(self, like, width):
        return tf.fill([width], tf.constant(self.values.pop(0), like.dtype))


def test_noise_is_gumbel():
    assert_follows(gumbel_noise(SeededNoise(1), tf.zeros([100, 200])), stats.gumbel_r.cdf)


def test_noise_reaches_past_the_grid_of_float32_uniforms():
    lowest, highest = 2.0**-24, 1 - 2.0**-24
    rare = gumbel_noise(Scripted(2.0**-10, lowest), tf.zeros([70]))
    assert_close(rare, stats.gumbel_r.isf(2.0**-33))
    for extreme in (lowest, highest):
        assert np.isfinite(gumbel_noise(Scripted(extreme, extreme), tf.zeros([70]))).all()


@pytest.mark.parametrize("temperature", [0.01, 50.0])
def test_choice_follows_the_softmax_at_any_temperature(temperature):
    dist = tpd.GumbelSoftmax(
        [1e6, 1e6, 1e6 + 1, 0.0, 1.0], [3, 2], [1, 0, 1, 1, 1], temperature=temperature
    )
    draw = dist.draw(20_000, seed=1)
    low, high = special.softmax([0, 1])
    assert_frequencies(draw.sample.numpy() @ [2, 1], np.outer([low, 0, high], [low, high]).ravel())
    assert not draw.raw_sample.numpy()[:, 1].any()
    assert_close(dist.branch_sums(draw.raw_sample), 1)


def test_relaxed_sample_is_concrete():
    # With two actions, its log-odds are logistic.
    relaxed = tpd.GumbelSoftmax([1.5, 0.0], temperature=2.0).draw(5000, seed=2).raw_sample.numpy()
    assert_follows(np.log(relaxed[:, 0] / relaxed[:, 1]), stats.logistic(0.75, 0.5).cdf)


def relaxed_payoff(payoffs):
    noise = gumbel_noise(SeededNoise(3), tf.zeros(3)).numpy().tolist()

    def payoff(*logits):
        weights = [mpmath.exp((x + g) / 0.5) for x, g in zip(logits, noise, strict=True)]
        return mpmath.fdot(weights, payoffs) / sum(weights)

    return *exact_value_and_gradient(payoff, LOGITS), np.argmax(np.add(LOGITS, noise))


@pytest.mark.parametrize("straight_through", [False, True])
def test_pathwise_gradient(straight_through):
    def payoff(logits):
        dist = tpd.GumbelSoftmax(logits, temperature=0.5)
        relaxed = dist.draw(seed=3).raw_sample
        vector = dist.straight_through(relaxed) if straight_through else relaxed
        return tf.reduce_sum(vector * PAYOFFS)

    value, gradient = value_and_gradient(payoff, LOGITS)
    relaxed_value, slopes, choice = relaxed_payoff(PAYOFFS)
    assert_close(value, PAYOFFS[choice] if straight_through else relaxed_value)
    assert_close(gradient, slopes)


@pytest.mark.parametrize("pathwise", [False, True])
def test_log_prob_gradient(pathwise):
    value, gradient = value_and_gradient(
        lambda x: tpd.GumbelSoftmax(x, None, None, 0.5, pathwise).draw(seed=3).log_prob, LOGITS
    )
    log_probs = special.log_softmax(LOGITS)
    _, through_sample, choice = relaxed_payoff(log_probs)
    assert_close(value, log_probs[choice])
    score = np.eye(3)[choice] - np.exp(log_probs)
    assert_close(gradient, score + pathwise * np.array(through_sample))


def test_log_prob_takes_indices_one_hots_and_relaxed_samples():
    dist = tpd.GumbelSoftmax([*LOGITS, 0.0, 0.0], [3, 2], [1, 1, 1, 0, 1])
    for action in ([2, 1], [0, 0, 1, 0, 1], [0.2, 0.3, 0.5, 0.0, 1.0]):
        scored = dist.score(action)
        assert scored.sample.numpy().tolist() == [2, 1]
        assert_close(scored.log_prob, special.log_softmax(LOGITS)[2])
    for action in ([2, 0], [0, 0, 1, 1, 0], [0, 0, 0, 0, 1]):
        assert dist.log_prob(action) == np.float32(-1e30)
    with pytest.raises(ValueError, match=r"width 2 .* or 5 \(one-hots\)"):
        dist.log_prob([0, 1, 0])


def test_one_action_tells_indices_from_one_hots_by_dtype():
    dist = tpd.GumbelSoftmax([3.0])
    assert dist.log_prob([0]) == dist.log_prob([1.0]) == 0


def test_invalid_rows(compiled):
    @compiled
    def run(logits):
        dist = tpd.GumbelSoftmax(logits, action_mask=[[0, 0, 0], [0, 1, 0]], temperature=0.01)
        with_gradient = value_and_gradient(
            lambda x: tpd.GumbelSoftmax(x, action_mask=[0, 0, 0]).draw(seed=0).raw_sample, logits
        )
        return dist.draw(seed=0), with_gradient[1]

    draw, gradient = run(tf.constant([LOGITS, [np.nan] * 3]))
    assert draw.sample.numpy().tolist() == [[0], [1]]
    assert draw.raw_sample.numpy().tolist() == [[1, 0, 0], [0, 1, 0]]
    np.testing.assert_array_equal(draw.log_prob, [0, np.nan])
    assert not gradient.numpy().any()


def test_temperature_can_be_learned_under_a_mask():
    def first_share(temperature):
        dist = tpd.GumbelSoftmax([1.0, 9.0, 0.0], None, [1, 0, 1], temperature)
        return dist.deterministic_draw().raw_sample[0]

    slopes = exact_value_and_gradient(lambda t: 1 / (1 + mpmath.exp(-1 / t)), [0.5])[1]
    assert_close(value_and_gradient(first_share, 0.5)[1], slopes[0])


def test_estimates_are_exact():
    p, q = tpd.GumbelSoftmax(LOGITS, temperature=9.0), tpd.GumbelSoftmax(PAYOFFS)
    assert_close(p.estimate_entropy(), stats.entropy(special.softmax(LOGITS)))
    assert_close(p.estimate_kl(q), stats.entropy(special.softmax(LOGITS), special.softmax(PAYOFFS)))


def test_from_probs_keeps_the_family():
    dist = tpd.GumbelSoftmax.from_probs([0.25, 0.75], temperature=0.5)
    assert_close(dist.deterministic_draw().raw_sample, [0.1, 0.9])
