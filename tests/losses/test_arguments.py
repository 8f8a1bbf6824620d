"""Every loss refuses shapes that differ, and hyperparameters out of range."""

import numpy as np
import pytest
import tensorflow as tf

from tf_policy_dists import losses

# For each loss: how many arrays it takes, and a call with them.
CALLS = {
    "approximate_kl": (2, losses.approximate_kl),
    "clipped_surrogate": (3, losses.clipped_surrogate),
    "discounted_returns": (4, lambda *x: losses.discounted_returns(*x, 0.9)),
    "entropy_coefficient_loss": (2, lambda *x: losses.entropy_coefficient_loss(np.float64(0), *x)),
    "generalized_advantages": (5, lambda *x: losses.generalized_advantages(*x, 0.9, 0.9)),
    "importance_weighted": (3, losses.importance_weighted),
    "q_targets": (3, lambda *x: losses.q_targets(*x, 0.9)),
    "sac_critic_loss": (2, losses.sac_critic_loss),
    "sac_policy_loss": (3, lambda *x: losses.sac_policy_loss(x[:2], x[2], 0.1)),
    "soft_value": (3, lambda *x: losses.soft_value(x[:2], x[2], 0.1)),
    "value_loss": (3, lambda *x: losses.value_loss(*x, 0.2)),
}
each_loss = pytest.mark.parametrize(("count", "call"), CALLS.values(), ids=CALLS)


def test_every_loss_of_several_arrays_is_listed():
    assert set(losses.__all__) - set(CALLS) == {"cloning_loss"}


@each_loss
@pytest.mark.parametrize("odd_shape", [(3, 1), (1,)])
def test_nothing_is_broadcast(count, call, odd_shape):
    result = call(*np.ones((count, 3)))
    assert (result.shape, result.dtype) == ([3], tf.float64)
    for odd in range(count):
        with pytest.raises(ValueError, match="must have the same shape"):
            call(*[np.ones(odd_shape if index == odd else 3) for index in range(count)])


@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_sizes_that_are_unknown_when_traced_are_checked_when_run(jit_compile):
    loss = tf.function(losses.sac_critic_loss, [tf.TensorSpec([None])] * 2, jit_compile=jit_compile)
    assert loss([1.0, 3.0], [1.0, 1.0]).numpy().tolist() == [0, 2]
    with pytest.raises(tf.errors.InvalidArgumentError):
        loss([1.0, 3.0], [1.0])


@pytest.mark.parametrize(
    ("gamma", "message"), [(1.5, "from 0 to 1"), (np.nan, "from 0 to 1"), ([0.9], "one number")]
)
def test_a_bad_hyperparameter_is_named(gamma, message):
    with pytest.raises(ValueError, match=f"`gamma` must be {message}"):
        losses.q_targets([1], [1], [0], gamma)


def test_a_coefficient_for_each_part_must_match_the_entropy():
    with pytest.raises(ValueError, match=r"`coefficient` must be a scalar, or \[parts\]"):
        losses.soft_value([[1, 2]], entropy=[1, 2], coefficient=[0.1, 0.2])
