import keras
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import tf_policy_dists as tpd
from tests.checks import assert_close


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
