import keras
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import tf_policy_dists as tpd
from tests.checks import assert_close

POSE, ROOM = spaces.Box(-1, 1, (2,)), spaces.Discrete(3, start=2)


def test_a_model_takes_batches_of_members():
    pair = spaces.Tuple([spaces.Discrete(5, start=2), spaces.MultiBinary([2, 2])])
    # The last three keys would give one name twice, and a name that Keras refuses.
    space = spaces.Dict(
        {
            "image": spaces.Box(0, 255, (2, 2, 3), np.uint8),
            "pair": pair,
            "pair_0": spaces.Box(-1, 1, (), np.float64),
            "a/b c": spaces.MultiDiscrete([3, 4]),
        }
    )
    inputs = tpd.inputs_for_space(space)
    dtypes = keras.tree.map_structure(lambda tensor: tensor.dtype, inputs)
    assert dtypes == {
        "image": "uint8",
        "pair": ("int64", "int8"),
        "pair_0": "float32",
        "a/b c": "int64",
    }
    outputs = [keras.ops.cast(tensor, "float32") * 2 for tensor in keras.tree.flatten(inputs)]
    batch = batch_space(space, 3).sample()
    doubled = keras.Model(inputs, outputs).predict(batch, verbose=0)
    for actual, given in zip(doubled, keras.tree.flatten(batch), strict=True):
        assert_close(actual, 2.0 * given)


def test_a_single_input_has_the_given_name():
    assert tpd.inputs_for_space(spaces.Discrete(2)).name == "observation"
    assert tpd.inputs_for_space(spaces.Discrete(2), "goal").name == "goal"


@pytest.mark.parametrize("part", [spaces.Text(4), spaces.OneOf([spaces.Discrete(2)])])
def test_spaces_without_a_fixed_shape_are_refused(part):
    with pytest.raises(TypeError, match=rf"space\['mission'\]` is a {type(part).__name__}"):
        tpd.inputs_for_space(spaces.Dict(mission=part))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "space",
    [
        spaces.Dict({"dense": POSE, "a/b c": ROOM}),
        spaces.Dict(pose=POSE, more=spaces.Dict(pose=POSE, pair=spaces.Tuple([ROOM, POSE]))),
        spaces.Tuple([ROOM, spaces.Dict(pose=POSE)]),
    ],
)
def test_keras_has_no_warning_when_a_model_is_built_called_or_loaded(space, tmp_path):
    inputs = tpd.inputs_for_space(space)
    floats = [keras.ops.cast(tensor, "float32") for tensor in keras.tree.flatten(inputs)]
    joined = keras.layers.Concatenate()([keras.layers.Flatten()(x) for x in floats])
    model = keras.Model(inputs, keras.layers.Dense(1, name="dense")(joined))
    batch = batch_space(space, 2).sample()
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(batch), model(batch))


def test_the_name_of_a_part_adds_its_keys():
    inputs = tpd.inputs_for_space(spaces.Dict(pose=POSE, room=ROOM), "goal")
    model = keras.Model(list(inputs.values()), [inputs["pose"] * 2, inputs["room"] + 1])
    assert [str(tensor.name) for tensor in model.inputs] == ["goal_pose", "goal_room"]
    pose, room = model({"goal_pose": np.ones([1, 2]), "goal_room": np.array([2])})
    assert_close(pose, [[2, 2]])
    assert_close(room, [3])


def test_the_bounds_of_indices_survive_saving(tmp_path):
    space = spaces.MultiDiscrete([3, 2], start=[2, -1])
    keras.Sequential([tpd.inputs_for_space(space), tpd.GaussianHead(1)]).save(tmp_path / "a.keras")
    entry = tpd.load_policy(tmp_path / "a.keras").description["inputs"]["observation"]
    assert entry["bounds"] == {"low": [2, -1], "high": [4, 0]}
    box = tpd.inputs_for_space(spaces.Box(0, 9, (2,), int))
    assert tpd.PolicyModel(keras.Sequential([box, tpd.GaussianHead(1)])).act([10, -1]).shape == (1,)
