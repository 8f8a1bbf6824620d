"""The importance-weighted loss."""

import functools

import numpy as np
import pytest

from tests.checks import assert_close
from tests.losses.derivatives import loss_and_gradients
from tf_policy_dists import losses


def test_the_loss_is_minus_the_clipped_weight_times_the_reward(compiled):
    # The weights are 0.5, 2, 8, exp(1000), 0, 0 and 0. Each is its own derivative, unless clipped.
    loss, gradients = loss_and_gradients(
        compiled,
        functools.partial(losses.importance_weighted, max_weight=4),
        log_prob=[*np.log([0.1, 0.4, 0.8]), 0, -1e30, -1e30, -np.inf],
        logged_log_prob=[*np.log([0.2, 0.2, 0.1]), -1000, -1, -1e30, -1],
        rewards=[3, -1, -1, 2, 5, 5, 5],
    )
    assert_close(loss, [-1.5, 2, 4, -8, 0, 0, 0])
    assert list(gradients) == ["log_prob"]
    assert_close(gradients["log_prob"], [-1.5, 2, 0, 0, 0, 0, 0])


def test_without_a_limit_an_overflow_or_a_nan_shows_in_the_loss(compiled):
    loss, gradients = loss_and_gradients(
        compiled,
        losses.importance_weighted,
        log_prob=[0, 0, np.nan],
        logged_log_prob=[-np.log(1000), -1000, 0],
        rewards=[1, 1, 1],
    )
    np.testing.assert_allclose(loss, [-1000, -np.inf, np.nan], 1e-5)
    np.testing.assert_allclose(gradients["log_prob"][:2], [-1000, 0], 1e-5)


def test_a_reward_of_0_gives_0_even_if_its_weight_overflows(compiled):
    loss, gradients = loss_and_gradients(
        compiled, losses.importance_weighted, log_prob=[0.0], logged_log_prob=[-200], rewards=[0]
    )
    assert_close([loss, gradients["log_prob"]], [[0], [0]])


def test_a_negative_limit_is_refused():
    with pytest.raises(ValueError, match="`max_weight` must be at least 0"):
        losses.importance_weighted([0.0], [0.0], [1.0], max_weight=-1)
