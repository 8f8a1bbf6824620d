"""Checks a distribution against a table of every joint action's probability."""

import mpmath
import numpy as np
import tensorflow as tf

from tests.checks import (
    assert_close,
    assert_frequencies,
    exact_value_and_gradient,
    value_and_gradient,
)


def exact_entropy(law):
    return -sum(p * mpmath.log(p) for p in law.values())


def exact_kl(law, other):
    return sum(p * mpmath.log(p / other[action]) for action, p in law.items())


def assert_draws_follow(dist, law, sizes):
    """`law` maps each possible action of the unbatched `dist` to its probability."""
    actions = list(np.ndindex(*sizes))
    probs = np.array([float(law.get(action, 0)) for action in actions])
    scored = np.exp(dist.log_prob(np.array(actions)))
    assert_close(scored, probs)
    assert_close(scored.sum(), 1)
    assert not scored[probs == 0].any()
    sample, log_prob = dist.sample_and_log_prob(20_000, seed=1)
    drawn = np.ravel_multi_index(sample.numpy().T, sizes)
    assert_frequencies(drawn, probs)
    assert_close(log_prob, np.log(probs[drawn]))


def assert_matches_enumeration(make, law_of, point, other):
    """Log-prob, entropy and KL both ways, in value and gradient. Both functions take parameters."""
    point, other = np.float32(point), np.float32(other)
    other_law = law_of(*other.tolist())
    action = max(other_law)
    for ours, exact in [
        (lambda dist: dist.log_prob(action), lambda law: mpmath.log(law[action])),
        (lambda dist: dist.entropy(), exact_entropy),
        (lambda dist: dist.kl(make(other)), lambda law: exact_kl(law, other_law)),
        (lambda dist: make(other).kl(dist), lambda law: exact_kl(other_law, law)),
    ]:
        value, gradient = value_and_gradient(lambda x, f=ours: f(make(x)), point)
        expected, slopes = exact_value_and_gradient(lambda *x, f=exact: f(law_of(*x)), point)
        assert_close(value, expected)
        assert_close(gradient, slopes)


def assert_estimates_are_unbiased(make, law_of, point, other):
    """The means of both estimators, and of their gradients, within 4.5 standard errors."""
    rows = tf.tile(tf.constant([point]), [20_000, 1])
    other_law = law_of(*other)
    for estimate, exact in [
        (lambda dist: dist.estimate_entropy(seed=2), exact_entropy),
        (lambda dist: dist.estimate_kl(make(other), seed=3), lambda law: exact_kl(law, other_law)),
    ]:
        values, gradients = value_and_gradient(lambda x, f=estimate: f(make(x)), rows)
        expected, slopes = exact_value_and_gradient(lambda *x, f=exact: f(law_of(*x)), point)
        draws = np.column_stack([values, gradients]).astype(np.float64)
        error = np.abs(draws.mean(0) - [expected, *slopes])
        assert (error <= 4.5 * draws.std(0) / np.sqrt(len(draws)) + 1e-6).all()
