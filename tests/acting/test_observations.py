"""Observations, nested as environments give them, reach the inputs of differently built models."""

import functools

import keras
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.acting.echo import echoes, echoing

pytestmark = pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")


@functools.cache
def policy(*names, shape=(1,), **outputs):
    return echoing(dict.fromkeys(names, shape), tpd.GaussianHead(1), **outputs)


@pytest.mark.parametrize("observation", [7, [7], {"cell": 7}, {"observation": {"cell": [7]}}])
def test_a_single_input_takes_its_value_with_or_without_keys(observation):
    assert echoes(policy("observation/cell").run(observation)) == {"observation/cell": [7]}


def test_a_tuple_of_one_part_is_not_a_batch():
    assert echoes(policy("observation/0", shape=()).run((7,))) == {"observation/0": 7}


def test_tuples_and_dicts_nest():
    names = ("observation/0/a_b", "observation/1/0", "observation/1/1")
    fed = echoes(policy(*names).run(({"a b": [[1]]}, ([[2]], [[3]]))))
    assert fed == dict(zip(names, [[[1]], [[2]], [[3]]], strict=True))


def test_a_part_called_state_is_not_taken_for_the_recurrent_state():
    recurrent = policy("obs/state", "obs/goal", "state", next_state="state")
    fed = echoes(recurrent.run({"state": 1, "goal": 2}))
    assert fed == {"obs/state": [1], "obs/goal": [2], "state": [0]}


def test_a_mask_that_the_network_also_reads_still_masks():
    masked = policy("obs/board", "obs/action_mask", "action_mask")
    fed = echoes(masked.run({"board": 1, "action_mask": [3]}))
    assert fed == {"obs/board": [1], "obs/action_mask": [3], "action_mask": [3]}


def test_a_mask_under_any_key_of_the_observation_is_found():
    inputs = {"board": keras.Input((2,)), "legal": keras.Input((2,))}
    head = tpd.MultiCategoricalHead([2], project=False)
    model = tpd.PolicyModel(keras.Model({"obs": inputs}, head(inputs["board"], inputs["legal"])))
    assert model.act({"board": [50, 0], "legal": [0, 1]}) == [1]


def test_an_unknown_size_takes_any_number_of_steps():
    steps = [[1], [2], [3]]
    assert echoes(policy("history", shape=(None, 1)).run(steps)) == {"history": steps}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("size", [2, 5000])
def test_a_float_is_taken_up_to_the_largest_of_its_dtype_and_no_further(size):
    wide = policy("observation", shape=(size,))
    largest = np.full(size, np.finfo(np.float32).max, np.float64)
    assert echoes(wide.run(largest)) == {"observation": largest.tolist()}
    for value, cause in [(3.5e38, "fit float32"), (-1e300, "fit float32"), (np.nan, "NaN")]:
        with pytest.raises(ValueError, match=cause):
            wide.act(np.r_[np.zeros(size - 1), value])
