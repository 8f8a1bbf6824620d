import numpy as np
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.training.toy_tasks import SIGN, sequential
from tf_policy_dists.training.networks.policy_network import PolicyNetwork
from tf_policy_dists.training.rewards.action_features import ActionFeatures

TURN = spaces.Box(10.0, 14.0, (1,))


def features_for(space, pads_one_hots=False):
    policy = PolicyNetwork(sequential(1, tpd.head_for_space(space)), SIGN, None)
    return ActionFeatures(policy, space, pads_one_hots)


def test_discrete_parts_are_one_hot_and_continuous_ones_are_scaled():
    gears = spaces.MultiDiscrete([3, 2], start=[5, 0])
    features = features_for(spaces.Dict(turn=TURN, gears=gears, lamp=spaces.MultiBinary(1)))
    action = {"turn": np.float32([[13]]), "gears": np.array([[7, 0]]), "lamp": np.int8([[1]])}
    assert features(action).numpy().tolist() == [[1, 0, 0, 0, 1, 0, 1, 0.5]]
    # Zero logits are uniform, and a zero is 0.5 from the turn.
    loss = features.prediction_loss(np.zeros((1, features.size), np.float32), action)
    np.testing.assert_allclose(loss, [np.log(3 * 2 * 2) + 0.25], rtol=1e-6)


def test_the_branches_of_a_stored_run_keep_their_padding():
    features = features_for(spaces.MultiDiscrete([3, 2]), pads_one_hots=True)
    assert features(np.array([[2, 0]])).numpy().tolist() == [[0, 0, 1, 1, 0, 0]]


def test_an_alternative_that_was_not_chosen_is_blank():
    features = features_for(spaces.OneOf([TURN, spaces.Discrete(2)]))
    action = (np.array([0, 1]), (np.float32([[14], [14]]), np.array([1, 1])))
    assert features(action).numpy().tolist() == [[1, 0, 1, 0, 0], [0, 1, 0, 0, 1]]
