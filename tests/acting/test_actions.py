"""Outputs become members of the Gymnasium space that the export describes."""

import keras
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import tf_policy_dists as tpd


def acting_on_parameters(space, **options):
    head = tpd.head_for_space(space, project=False, **options)
    return tpd.PolicyModel(keras.Sequential([keras.Input((head.projection_size,)), head]))


def test_a_float64_bound_is_kept_although_the_model_rounds_it():
    space = spaces.Box(0, 0.1, (1,), np.float64)
    assert float(np.float32(0.1)) > 0.1
    action = acting_on_parameters(space).act([50, 0], deterministic=True)
    assert space.contains(action)
    assert action[0] > 0.1 - 1e-8


def test_a_one_of_gives_the_chosen_alternative():
    space = spaces.OneOf([spaces.Discrete(3), spaces.Box(0, 1, ())])
    policy = acting_on_parameters(space)
    # The choice's logits, the Discrete's logits, and the Box's mean and log-sigma.
    rows = [[0, 9, 9, 0, 0, 0, 0], [9, 0, 0, 0, 9, 1, 0]]
    assert space.contains(policy.act(rows[0], deterministic=True))
    batch = policy.act(rows, deterministic=True)
    assert batch_space(space, 2).contains(batch)
    assert batch == ((1, 0.5), (0, 2))
