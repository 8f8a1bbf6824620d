"""Three alternatives: a choice of two, a choice of three, and a normal value."""

import math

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

P = np.float32([0.2, -0.5, 0.9, 1.0, -1.0, 0.3, 0.0, -0.7, 0.4, -0.3])
Q = np.float32([-0.4, 0.6, 0.1, 0.0, 0.5, -1.0, 0.8, 0.2, -0.6, 0.5])
DISCRETE_ACTIONS = [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2)]


def build(params, choice_mask=None):
    def choice(logits):
        return tpd.MultiCategorical(logits, action_mask=choice_mask)

    makers = (choice, (tpd.MultiCategorical, tpd.MultiCategorical, tpd.Gaussian.from_params))
    return tpd.Parameterized.from_params(params, makers, (3, (2, 3, 2)))


def exact_prob(params, index, action):
    def softmax(logits, i):
        return mpmath.exp(logits[i]) / sum(map(mpmath.exp, logits))

    if index == 2:
        return softmax(params[:3], 2) * mpmath.npdf(action, params[8], mpmath.exp(params[9]))
    return softmax(params[:3], index) * softmax([params[3:5], params[5:8]][index], action)


def exact_expectation(params, function):
    """The sum over the discrete actions, and a quadrature that is exact for a quadratic."""
    total = sum(exact_prob(params, *a) * function(*a) for a in DISCRETE_ACTIONS)
    weight = 1 - sum(exact_prob(params, *a) for a in DISCRETE_ACTIONS)
    nodes = (params[8] + sign * mpmath.exp(params[9]) for sign in (-1, 1))
    return total + weight * sum(function(2, x) for x in nodes) / 2


def exact_entropy(*p):
    return exact_expectation(p, lambda *a: -mpmath.log(exact_prob(p, *a)))


def exact_kl(*pq):
    p, q = pq[:10], pq[10:]
    return exact_expectation(p, lambda *a: mpmath.log(exact_prob(p, *a) / exact_prob(q, *a)))


def action_of(index, value):
    """An action whose unused entries are outside their spaces."""
    entries = [[7], [-1], [math.nan]]
    entries[index] = [value]
    return index, tuple(entries)


def test_probabilities_sum_to_one():
    dist, grid = build(P), np.linspace(-8, 8, 801, dtype=np.float32)
    masses = [tf.exp(dist.log_prob(action_of(*action))) for action in DISCRETE_ACTIONS]
    density = tf.exp(dist.log_prob((2, ([0], [0], grid[:, None]))))
    assert_close(sum(masses) + np.trapezoid(density, grid), 1)


@pytest.mark.parametrize("method", ["log_prob", "raw_log_prob"])
@pytest.mark.parametrize("action", [(0, 1), (1, 2), (2, 0.75)])
def test_only_the_chosen_alternative_counts(action, method):
    index, entries = action_of(*action)
    given = (index if method == "log_prob" else [index]), entries
    actual = value_and_gradient(lambda params: getattr(build(params), method)(given), P)
    expected = exact_value_and_gradient(lambda *p: mpmath.log(exact_prob(p, *action)), P)
    assert_close(actual[0], expected[0])
    assert_close(actual[1], expected[1])


def test_nan_or_a_vast_value_in_an_unused_entry_is_harmless_when_compiled(compiled):
    def gradient(params, value):
        return value_and_gradient(lambda p: build(p).log_prob((0, ([1], [0], value))), params)[1]

    expected = exact_value_and_gradient(lambda *p: mpmath.log(exact_prob(p, 0, 1)), P)[1]
    gradient = compiled(gradient)
    for filler in np.nan, 3e38:
        assert_close(gradient(P, np.float32([filler])), expected)


def test_frequencies():
    draw = build(P).draw(40_000, seed=0)
    index, (two, three, value) = tf.nest.map_structure(np.asarray, draw.sample)
    outcome = np.choose(index, [two[:, 0], 2 + three[:, 0], 5])
    probs = [float(exact_prob(P.tolist(), *action)) for action in DISCRETE_ACTIONS]
    assert_frequencies(outcome, [*probs, 1 - sum(probs)])
    assert_follows(value[index == 2], stats.norm(P[8], np.exp(P[9])).cdf)
    assert_close(draw.log_prob[outcome < 5], np.log(probs)[outcome[outcome < 5]])


def test_entropy_and_kl_with_gradients():
    def both(params, pair):
        entropy = value_and_gradient(lambda p: build(p).entropy(), params)
        return *entropy, *value_and_gradient(lambda x: build(x[:10]).kl(build(x[10:])), pair)

    pair = np.concatenate([P, Q])
    expected = (
        *exact_value_and_gradient(exact_entropy, P),
        *exact_value_and_gradient(exact_kl, pair),
    )
    for actual, value in zip(both(P, pair), expected, strict=True):
        assert_close(actual, value)


def test_estimated_kl_and_its_gradient_are_right_on_average():
    params = np.tile(P, [20_000, 1])
    estimates = value_and_gradient(lambda p: build(p).estimate_kl(build(Q), seed=0), params)
    expected = exact_value_and_gradient(lambda *p: exact_kl(*p, *Q.tolist()), P)
    for values, mean in zip(estimates, expected, strict=True):
        assert np.all(np.abs(np.mean(values, 0) - mean) < 4.5 * stats.sem(values))


def test_shares_sum_to_the_totals():
    dist = build(np.stack([P, Q]))
    draw = dist.draw(seed=1)
    entries = dist.head_outputs(draw)
    assert_close(sum(tf.nest.flatten(entries["part_log_probs"])), draw.log_prob)
    assert_close(sum(tf.nest.flatten(entries["part_entropies"])), dist.entropy())
    assert len(dist.leaves()) == len(tf.nest.flatten(draw.raw_sample)) == 4


def test_greedy_action():
    draw = build(P).deterministic_draw()
    assert draw.sample[0] == 2
    assert_close(draw.sample[1][2], P[8:9])
    assert_close(draw.log_prob, float(mpmath.log(exact_prob(P.tolist(), 2, float(P[8])))))


def test_the_deterministic_form_ignores_unused_entries_too():
    dist = tpd.Composite({"move": build(P)}).to_deterministic()
    assert dist.sample()["move"][0] == 2
    assert dist.log_prob({"move": action_of(2, P[8])}) == dist.entropy() == 0
    for action in action_of(2, 0.0), action_of(0, 0):
        assert tf.exp(dist.log_prob({"move": action})) == 0


def test_impossible_actions():
    dist = build(P, choice_mask=[1, 0, 1])
    for action in action_of(1, 0), action_of(0, 2), action_of(2, math.nan), (3, ([0], [0], [0.0])):
        assert tf.exp(dist.log_prob(action)) == 0


def two_ways(logits, mask):
    first = tpd.MultiCategorical([0.0, 0.0], action_mask=mask)
    return tpd.Parameterized(tpd.MultiCategorical(logits), [first, tpd.Gaussian([0.0], 0.0)])


def test_kl_is_infinite_only_if_the_alternative_that_lacks_support_can_be_chosen():
    def kl(logits):
        return two_ways(logits, [1, 1]).kl(two_ways([0.0, 0.0], [1, 0]))

    value, gradient = value_and_gradient(kl, [-math.inf, 0.0])
    assert_close(value, math.log(2))
    assert_close(gradient, 0)
    assert kl([-200.0, 0.0]) == math.inf


def test_an_invalid_alternative_matters_only_if_it_can_be_chosen():
    assert not two_ways([0.0, 0.0], [0, 0]).valid
    assert two_ways([-math.inf, 0.0], [0, 0]).valid


def test_a_wholly_masked_choice_adds_nothing():
    def outputs(params):
        dist = build(params, choice_mask=[0, 0, 0])
        draw = dist.draw(seed=0)
        assert draw.sample[0] == 0
        assert not dist.valid
        return tf.stack([draw.log_prob, dist.entropy(), dist.kl(build(Q)), build(Q).kl(dist)])

    for zeros in value_and_gradient(outputs, P):
        assert_close(zeros, 0)


def test_nested_choices_multiply():
    inner = tpd.Parameterized(tpd.MultiCategorical([0.0, 1.0]), [tpd.Gaussian([0.0], 0.0)] * 2)
    dist = tpd.Parameterized(tpd.EpsilonGreedy([1.0, 0.0], epsilon=0.2), [{"x": inner}, inner])
    nan = [math.nan]
    action = 1, ({"x": (0, (nan, nan))}, (1, (nan, [0.5])))
    assert_close(dist.log_prob(action), math.log(0.1 * special.expit(1) * stats.norm.pdf(0.5)))
    assert not dist.has_density


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda d: tpd.Parameterized(d.choice, d.alternatives[:2]), ValueError, r"branches \[2\]"),
        (lambda d: tpd.Parameterized(d.alternatives[2], [d]), ValueError, "Received Gaussian"),
        (lambda d: tpd.Parameterized(d.choice, {"a": d}), TypeError, "must be a list"),
        (lambda d: d.log_prob((2, [0.5])), ValueError, "each of the 3 alternatives"),
        (lambda d: d.kl(two_ways([0.0, 0.0], None)), ValueError, "3 alternatives, and 2"),
        (lambda d: d.kl(tpd.Composite(d.parts)), TypeError, "Parameterized and Composite"),
        (lambda d: d.mean(), NotImplementedError, "no mean"),
        (lambda d: d.to_tfp(), NotImplementedError, "no equivalent"),
    ],
)
def test_bad_arguments(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt(build(P))


def test_nan_in_an_alternative_shows_even_if_another_is_chosen():
    alternatives = [tpd.Gaussian([0.0], 0.0), tpd.Gaussian([np.nan], 0.0)]
    dist = tpd.Parameterized(tpd.MultiCategorical([1.0, 0.0]), alternatives)
    assert not dist.valid
    assert np.isnan(dist.deterministic_draw().log_prob)
