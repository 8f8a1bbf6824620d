"""`act`, in each format and with input as Gymnasium gives it."""

import gymnasium as gym
import keras
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.serving import models

OBSERVATIONS = gym.spaces.Dict(
    image=gym.spaces.Box(0, 255, (6, 6, 3), np.uint8),
    vector=gym.spaces.Box(-1, 1, (3,), np.float64),
)
ACTIONS = gym.spaces.Dict(move=gym.spaces.MultiDiscrete([3, 2]), aim=gym.spaces.Box(0, 10, (2,)))
ALL = np.ones(5, bool)


@pytest.fixture(params=list(models.EXPORTERS), ids=["saved_model", "litert", "onnx"])
def policy(request, agent_policy):
    return agent_policy(request.param)


@pytest.fixture
def lite(agent_policy):
    return agent_policy(".tflite")


def observation_of(rows=None):
    space = OBSERVATIONS if rows is None else gym.vector.utils.batch_space(OBSERVATIONS, rows)
    space.seed(0)
    return space.sample()


def test_actions_are_members_of_the_space(policy):
    action = policy.act(observation_of(), np.int8([0, 0, 1, 1, 0]))
    assert ACTIONS.contains(action)
    assert action["move"].tolist() == [2, 0]
    policy.reset()
    assert gym.vector.utils.batch_space(ACTIONS, 3).contains(policy.act(observation_of(3), ALL))


def test_state_is_carried_between_steps_and_reset_by_row(policy, agent):
    state = np.zeros((2, models.MEMORY), np.float32)
    for step in range(4):
        if step == 2:
            policy.reset(np.array([True, False]))
            state = state * np.float32([[0], [1]])
        inputs = models.nested(models.agent_inputs(2, seed=step)) | {"state": state}
        live = models.live_outputs(agent, inputs, deterministic=True)
        action = policy.act(inputs["observation"], inputs["action_mask"], deterministic=True)
        np.testing.assert_allclose(action["aim"], live["aim/sample"], atol=1e-4)
        np.testing.assert_array_equal(action["move"], live["move/sample"])
        state = live["next_state"]
    np.testing.assert_allclose(policy.state["state"], state, atol=1e-4)


def test_greedy_and_sampled_rows_share_a_batch(policy):
    greedy = policy.act(observation_of(2), ALL, deterministic=True)["aim"]
    policy.reset()
    mixed = policy.act(observation_of(2), ALL, deterministic=[True, False])["aim"]
    np.testing.assert_allclose(mixed[0], greedy[0], atol=1e-5)
    assert (mixed[1] != greedy[1]).all()


def test_an_invalid_row_raises_and_leaves_the_state(policy):
    policy.act(observation_of(2), ALL)
    state = policy.state["state"].copy()
    mask = [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]
    with pytest.raises(ValueError, match=r"rows \[1\] \('move/valid' is false\)"):
        policy.act(observation_of(2), mask)
    spoiled = observation_of(2)
    spoiled["vector"][0, 1] = np.nan
    with pytest.raises(ValueError, match=r"'observation/vector' holds NaN in the rows \[0\]"):
        policy.act(spoiled, ALL)
    np.testing.assert_array_equal(policy.state["state"], state)
    assert policy.run(observation_of(2), mask)["move/valid"].tolist() == [True, False]


def test_two_loads_draw_different_actions(policy, agent_export, request):
    path = agent_export(request.node.callspec.params["policy"])
    first, second = (tpd.load_policy(path).act(observation_of(), ALL)["aim"] for _ in range(2))
    assert (first != second).all()


def test_an_observation_may_hold_the_mask_and_the_state(lite):
    observation = observation_of()
    extras = {"action_mask": (np.int8([0, 1, 0]), np.int8([0, 1])), "state": np.ones(models.MEMORY)}
    flat = lite.run(observation | extras, deterministic=True)
    wrapped = lite.run({"observation": observation} | extras, deterministic=True)
    assert flat["move/sample"].tolist() == [1, 1]
    models.assert_outputs_match(wrapped, flat)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o: {"image": o["image"]}, r"lacks \['observation/vector'\]"),
        (lambda o: o | {"sound": 1}, r"'observation/vector' of shape \(3,\).*key 'sound'"),
        (lambda o: o["vector"], "Received one ndarray"),
        (lambda o: (o["image"], o["vector"]), "must hold exactly 'observation/image'"),
        (lambda o: o | {"vector": [1, 2]}, r"\(3,\), or \('batch', 3\).*Received shape \(2,\)"),
        (lambda o: o | {"vector": [[1, 2, 3], [1]]}, "regular array"),
        (lambda o: o | {"vector": np.zeros((1, 3))}, "all be single, or batches"),
        (lambda o: o | {"image": o["image"] / 255}, "whole numbers"),
        (lambda o: o | {"vector": ["1", "2", "3"]}, "must hold numbers"),
        (lambda o: {key: value[None][:0] for key, value in o.items()}, "at least one row"),
    ],
)
def test_a_wrong_observation_says_what_was_expected(lite, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lite.act(change(observation_of()), ALL)


def test_a_new_batch_size_needs_a_reset_while_state_is_carried(lite):
    lite.act(observation_of(2), ALL)
    with pytest.raises(ValueError, match=r"state for 2 rows.*reset\(\)"):
        lite.act(observation_of(), ALL)


def test_a_seed_is_refused_without_advice_to_use_noise_input(lite):
    with pytest.raises(ValueError, match=r"`seed` needs a SavedModel.*even if .* noise_input=True"):
        lite.act(observation_of(), ALL, seed=1)


def test_an_infinite_observation_is_named(policy):
    spoiled = observation_of(2)
    spoiled["vector"][1, 0] = np.inf
    with pytest.raises(ValueError, match=r"'observation/vector' holds infinity in the rows \[1\]"):
        policy.act(spoiled, ALL)


def discrete_observations():
    space = gym.spaces.Tuple(
        [gym.spaces.Discrete(3), gym.spaces.MultiDiscrete([2, 4], start=[5, 0])]
    )
    room, pair = tpd.inputs_for_space(space)
    features = keras.ops.concatenate(
        [keras.ops.one_hot(room, 3), keras.ops.cast(pair, "float32")], -1
    )
    return keras.Model([room, pair], tpd.BernoulliHead(1)(features))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [*models.EXPORTERS, ".keras"])
def test_a_discrete_observation_outside_its_space_is_refused(suffix, exports, tmp_path):
    if suffix == ".keras":
        exports(discrete_observations).model.save(tmp_path / "policy.keras")
        policy = tpd.load_policy(tmp_path / "policy.keras")
    else:
        policy = exports(discrete_observations).load(suffix)
    assert policy.act(([0, 2], [[5, 0], [6, 3]])).shape == (2, 1)
    for outside in (7, 3, -1):
        with pytest.raises(ValueError, match=f"from 0 to 2.*Received {outside} in row 1"):
            policy.act(([0, outside], [[5, 0], [6, 3]]))
    with pytest.raises(ValueError, match=r"from \[5, 0\] to \[6, 3\].*Received \[4 0\] in row 0"):
        policy.act((0, [4, 0]))
    if "evaluate" in policy.description["signatures"]:
        with pytest.raises(ValueError, match="from 0 to 2"):
            policy.log_prob((7, [5, 0]), [0])


def test_tuple_observations_of_python_ints_play_blackjack(tmp_path):
    env = gym.make("Blackjack-v1")
    inputs = [keras.Input((), dtype="int64") for _ in env.observation_space]
    one_hots = [
        keras.ops.one_hot(x, int(s.n)) for x, s in zip(inputs, env.observation_space, strict=True)
    ]
    features = keras.layers.Concatenate()(one_hots)
    outputs = tpd.head_for_space(env.action_space)(features) | {"features": features}
    policy = tpd.load_policy(tpd.export_litert(keras.Model(inputs, outputs), tmp_path / "p.tflite"))
    observation, _ = env.reset(seed=0)
    seen = policy.run(observation)["features"]
    np.testing.assert_array_equal(seen, gym.spaces.flatten(env.observation_space, observation))
    action = policy.act(observation)
    assert isinstance(action, np.int64)
    env.step(action)
    assert policy.act(([4, 5], [1, 2], [0, 1])).shape == (2,)
    with pytest.raises(ValueError, match="this export has no mask input"):
        policy.act(observation, [1, 0])
