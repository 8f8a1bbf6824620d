"""Every gradient that a head should have, in each precision."""

import numpy as np
import pytest
import tensorflow as tf

from tests.checks import assert_close
from tests.layers.shared.suite import (
    ROWS,
    SEEDS,
    built,
    call,
    each_case,
    entropy_of,
    features,
    flat,
    mask_for,
)


def assert_all_present(gradients, head):
    assert head.trainable_weights
    for gradient, weight in zip(gradients, head.trainable_weights, strict=True):
        assert gradient is not None, weight.path
        assert np.isfinite(gradient).all(), weight.path
        assert np.any(gradient), weight.path


def copy_of(case, dtype):
    head = case.make(dtype=dtype)
    head.build_from_config(built(case)[0].get_build_config())
    head.set_weights(built(case)[0].get_weights())
    return head


@pytest.mark.slow
@each_case
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_precision_policies(case, policy):
    head, expected = copy_of(case, policy), built(case)[1]
    with tf.GradientTape() as tape:
        out = call(case, head, features(ROWS), action_mask=mask_for(head, ROWS), seed=SEEDS)
        loss = tf.reduce_sum(out["total_log_probs"]) + tf.reduce_sum(entropy_of(out))
    dtype = tf.float64 if policy == "float64" else tf.float32
    assert out["params"].dtype == out["total_log_probs"].dtype == entropy_of(out).dtype == dtype
    assert_close(out["params"], expected["params"], 1e-4 if policy == "float64" else 3e-2)
    assert np.isfinite(flat(out)).all()
    gradients = tape.gradient(loss, head.trainable_weights)
    if case.has_weights and head.distribution(out["params"]).has_density:
        assert_all_present(gradients, head)
    else:
        assert all(each is None or not np.any(each) for each in gradients)


@each_case
def test_log_prob_and_entropy_have_the_gradients_of_their_values(case):
    """For each weight, along a random direction, against a central difference in float64."""
    head, random, step = copy_of(case, "float64"), np.random.default_rng(2), 1e-6
    mask = mask_for(head, ROWS)
    drawn = call(case, head, features(ROWS), action_mask=mask, seed=SEEDS)

    def totals():
        out = call(case, head, features(ROWS), action_mask=mask, given_action=drawn["sample"])
        return [tf.reduce_sum(out[key]) for key in ("total_log_probs", "entropy") if key in out]

    with tf.GradientTape(persistent=True) as tape:
        values = totals()
    for weight in head.trainable_weights:
        start, direction = weight.numpy(), random.normal(size=weight.shape)
        weight.assign(start + step * direction)
        above = totals()
        weight.assign(start - step * direction)
        differences = np.subtract(above, totals()) / (2 * step)
        weight.assign(start)
        for value, difference in zip(values, differences, strict=True):
            gradient = tape.gradient(value, weight.value, unconnected_gradients="zero")
            assert_close(np.sum(gradient * direction), difference, 1e-5)


@each_case
def test_a_sample_has_a_gradient_only_if_it_is_reparameterised(case):
    head = built(case)[0]
    with tf.GradientTape() as tape:
        raw = call(case, head, features(ROWS), seed=SEEDS)["raw_sample"]
        floats = [each for each in tf.nest.flatten(raw) if each.dtype.is_floating]
        loss = sum((tf.reduce_sum(tf.cast(each, tf.float32) ** 2) for each in floats), tf.zeros([]))
    gradients = tape.gradient(loss, head.trainable_weights)
    if getattr(head, "reparameterize", False):
        assert_all_present(gradients, head)
    else:
        assert all(each is None for each in gradients)
