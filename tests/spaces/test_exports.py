"""One model with every kind of space, converted. The shared suite covers the SavedModel."""

from collections import OrderedDict

import keras
import numpy as np
import pytest
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_same_structure
from tests.spaces.members import member

# "b" and "a" have one shape and differ in bounds, so a swap would show.
ACTIONS = spaces.Dict(
    OrderedDict(
        b=spaces.Box(5.1, 5.7, (1, 2), np.float64),
        a=spaces.Box(0, 1, (1, 2)),
        gear=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Discrete(1, start=2)]),
        move=spaces.OneOf([spaces.Box(-np.inf, np.inf, ()), spaces.MultiBinary(2)]),
    )
)
OBSERVATIONS = spaces.Dict(z=spaces.Box(-1, 1, (2,)), pair=spaces.Tuple([spaces.Discrete(3)] * 2))
OBSERVATION = {"z": np.float32([0.5, -0.25]), "pair": (2, 0)}
BATCH = keras.tree.map_structure(lambda part: np.stack([part] * 60), OBSERVATION)
UNMASKED = {"gear": None, "move": None}


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    inputs = tpd.inputs_for_space(OBSERVATIONS)
    features = keras.ops.concatenate([inputs["z"], keras.ops.one_hot(inputs["pair"][0], 3)], -1)
    features += keras.ops.one_hot(inputs["pair"][1], 5)
    masks = {
        "gear": (keras.Input((3,)), None),
        "move": (None, keras.Input((4,)), keras.Input((2,))),
    }
    small = keras.initializers.RandomNormal(stddev=0.2)
    head = tpd.head_for_space(ACTIONS, {"a": "uniform", "b": "uniform"}, kernel_initializer=small)
    named = {"gear_mask": masks["gear"][0], "bits": masks["move"][1], "choice": masks["move"][2]}
    return keras.Model({"observation": inputs, **named}, head(features, action_mask=masks))


@pytest.fixture(scope="module", params=["litert", "onnx"])
def policy(request, model, tmp_path_factory):
    name = {"litert": "policy.tflite", "onnx": "policy.onnx"}
    export = getattr(tpd, f"export_{request.param}")
    return tpd.load_policy(export(model, tmp_path_factory.mktemp("export") / name[request.param]))


@pytest.mark.slow
def test_act_returns_members(policy):
    actions = [policy.act(OBSERVATION, UNMASKED) for _ in range(60)]
    assert all(ACTIONS.contains(action) for action in actions)
    assert {action["move"][0] for action in actions} == {0, 1}


@pytest.mark.slow
def test_gymnasium_masks_steer_act(policy):
    mask = {"gear": (np.int8([1, 0, 0]), None), "move": (None, np.int8([1, 0]))}
    actions = policy.act(BATCH, mask)
    assert [set(part) for part in actions["gear"]] == [{-1}, {2}]
    assert {index for index, _ in actions["move"]} == {0, 1}
    assert {tuple(bits) for index, bits in actions["move"] if index == 1} == {(1, 0)}
    only_first = policy.act(BATCH, {"gear": None, "move": [1, 0]})["move"]
    assert {index for index, _ in only_first} == {0}


@pytest.mark.slow
def test_the_greedy_action_is_the_live_models(policy, model):
    masks = {"gear_mask": np.ones([60, 3]), "bits": np.ones([60, 4]), "choice": np.ones([60, 2])}
    params = model({"observation": BATCH, **masks})["params"]
    draw = model.layers[-1].distribution(params).deterministic_draw()
    action = policy.act(OBSERVATION, UNMASKED, deterministic=True)
    assert_same_structure(action, member(ACTIONS, draw.sample, 0))
    assert_close(
        policy.run(OBSERVATION, UNMASKED, deterministic=True)["total_log_probs"], draw.log_prob[:1]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "free"), [("int8", 2), ("float32", 1)])
@pytest.mark.parametrize("suffix", ["tflite", "onnx"])
def test_a_mask_with_one_entry_for_each_bit_converts(dtype, free, suffix, tmp_path):
    logits, mask = keras.Input((3,)), keras.Input((3,), dtype=dtype)
    head = tpd.head_for_space(spaces.MultiBinary(3), project=False)
    model = keras.Model([logits, mask], head(logits, action_mask=mask))
    export = tpd.export_litert if suffix == "tflite" else tpd.export_onnx
    policy = tpd.load_policy(export(model, tmp_path / f"policy.{suffix}"))
    for given in (np.array([free, free, 0], dtype), np.array([True, True, False])):
        assert policy.act([-1, 1, 1], given, deterministic=True).tolist() == [0, 1, 0]
