"""The manual's recipes, for every head."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.layers.cases import FEATURES, Case
from tests.layers.shared.suite import CASES, ROWS, SEEDS, call, each_case, features, mask_for


def nested_clipped_heads():
    clipped = [tpd.ClippedGaussianHead(2, low=0.0, high=high) for high in (1.0, np.inf)]
    choice = tpd.ParameterizedHead([clipped[0], tpd.BernoulliHead(2)])
    return tpd.CompositeHead({"choice": choice, "speed": clipped[1]})


def nested_dependent_head():
    return tpd.CompositeHead((tpd.GaussianHead(1), tpd.DependentCategoricalHead([2, 3, 2])))


NESTED = [Case("nested_clipped", nested_clipped_heads), Case("nested", nested_dependent_head)]
with_nested_heads = pytest.mark.parametrize("case", CASES + NESTED, ids=lambda case: case.name)


def set_weights(head, seed, bias=0.0):
    random = np.random.default_rng(seed)
    for weight in head.trainable_weights:
        shift = bias if weight.name in ("bias", "log_sigma") else 0
        weight.assign(shift + random.normal(scale=0.2, size=weight.shape))


@pytest.mark.slow
@with_nested_heads
def test_unchanged_weights_give_a_ratio_of_one(case):
    observation, head = keras.Input((FEATURES,)), case.make()
    policy = tpd.PolicyModel(keras.Model(observation, call(case, head, observation)))
    observations = features(200)
    # A bias of 2 is a sigma of 7.4, and 12 is a mean at which tanh rounds to 1.
    for bias in (0.0, 2.0, 12.0):
        set_weights(head, 0, bias)
        old = policy(observations)
        stored = tf.nest.map_structure(np.array, old["raw_sample"])
        with tf.GradientTape() as tape:
            log_prob = policy.distribution(observations).raw_log_prob(stored)
            losses = tpd.losses.clipped_surrogate(
                log_prob, old["total_log_probs"][:, 0], np.ones(200)
            )
        assert_close(-losses, 1, 1e-3)
        for gradient in tape.gradient(losses, head.trainable_weights):
            assert gradient is None or np.isfinite(gradient).all()


@with_nested_heads
def test_stored_params_outlast_a_change_of_weights(case):
    head = case.make()
    call(case, head, features(1))
    mask, outputs = mask_for(head, ROWS), []
    for seed in range(2):
        set_weights(head, seed)
        outputs.append(call(case, head, features(ROWS), action_mask=mask, seed=SEEDS))
    set_weights(head, 2)

    # One buffer holds rows from both sets of weights.
    is_early = np.arange(ROWS) % 2 == 0
    stored = tf.nest.map_structure(
        lambda a, b: np.where(is_early, a.numpy().T, b.numpy().T).T, *outputs
    )
    dist = head.distribution(stored["params"], mask)
    assert_close(dist.raw_log_prob(stored["raw_sample"]), stored["total_log_probs"][:, 0])
    if dist.has_exact_entropy:
        assert_close(dist.entropy(), stored["entropy"])


@each_case
def test_one_value_per_sequence_is_not_read_along_time(case):
    head = case.make()
    action = call(case, head, features(3))["sample"]
    with pytest.raises(ValueError, match=r"x\[:, None\]"):
        call(case, head, features(3, 3), given_action=action)
    if any(keras.tree.flatten(head.mask_size)):
        with pytest.raises(ValueError, match=r"x\[:, None\]"):
            call(case, head, features(3, 3), action_mask=mask_for(head, 3))
