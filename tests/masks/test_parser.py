"""The parser gives one result for NumPy arrays and for tensors, and agrees with Gymnasium."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.checks import assert_close
from tf_policy_dists.masks import parser
from tf_policy_dists.masks.inputs import MaskReader
from tf_policy_dists.masks.layouts import mask_layout
from tf_policy_dists.masks.tensors import TENSORS
from tf_policy_dists.spaces.description import describe_space

BOX, TWO, BITS = spaces.Box(-1, 1, (2,)), spaces.Discrete(2), spaces.MultiBinary(2)
ROWS = np.array([[1, 0], [0, 0], [0, 1]])

both_ops = pytest.mark.parametrize("ops", [parser.NUMPY, TENSORS], ids=["numpy", "tensors"])


def allowed(mask):
    return (np.asarray(mask) > 0).astype(int).tolist()


@both_ops
@pytest.mark.parametrize(
    ("parse", "mask", "layout", "expected"),
    [
        (parser.flatten_branches, [2, -1, 0.5], [2, 1], [1, 0, 1]),
        (parser.flatten_branches, (ROWS[:2], None), [2, 1], [[1, 0, 1], [0, 0, 1]]),
        (parser.flatten_branches, [[1, 0, 1], [0, 1, 1]], [2, 1], [[1, 0, 1], [0, 1, 1]]),
        (parser.flatten_tables, [None, [[1, 0], [0, 1]]], [[2], [2, 2]], [1, 1, 1, 0, 0, 1]),
        (parser.flatten_bits, np.int8([[0], [1], [2]]), (3, 1), [1, 0, 0, 1, 1, 1]),
        (parser.flatten_bits, np.array([True, False]), (2,), [1, 1, 1, 0]),
        (parser.flatten_bits, np.float32([[1, 0]]), (2,), [[1, 1, 1, 0]]),
        (parser.flatten_bits, np.int64([2, 0]), (2,), [1, 1, 1, 0]),
        (parser.flatten_bits, [[0, 1], None], (2,), [0, 1, 1, 1]),
        (parser.flatten_bits, np.int8([0, 1, 1, 1]), (2,), [0, 1, 1, 1]),
    ],
)
def test_every_layout_becomes_flat(ops, parse, mask, layout, expected):
    assert allowed(parse(mask, layout, ops)) == expected


@both_ops
def test_gymnasiums_codes_in_another_dtype_are_refused(ops):
    with pytest.raises(ValueError, match="only in int8 does a 1 force"):
        parser.flatten_bits(np.int64([0, 1, 2]), (3,), ops)


def test_int8_pairs_allow_exactly_what_gymnasium_samples():
    space, codes = spaces.MultiBinary(3, seed=0), np.int8([2, 0, 1])
    drawn = np.array([space.sample(codes) for _ in range(64)])
    seen = np.stack([(drawn == 0).any(0), (drawn == 1).any(0)], -1).ravel()
    assert parser.flatten_bits(codes, (3,)).tolist() == seen.tolist()


@pytest.mark.parametrize("dtype", [tf.bool, tf.float32, tf.int32])
def test_a_traced_head_forces_no_bit_on_for_a_mask_of_ones(dtype):
    head = tpd.head_for_space(spaces.MultiBinary([1, 3]))

    @tf.function(input_signature=[tf.TensorSpec([None, 1, 3], dtype)], autograph=False)
    def mean(mask):
        return head.distribution(tf.zeros([1, 3]), mask).mean()

    assert_close(mean(tf.cast([[[1, 1, 0]]], dtype)), [[[0.5, 0.5, 0]]])


def test_a_flat_bool_mask_is_not_touched():
    mask = tf.constant([[True, False, True]])
    assert parser.flatten_branches(mask, [2, 1], TENSORS) is mask


def test_only_the_masks_of_bits_become_pairs():
    layout = mask_layout(describe_space(spaces.Dict(a=TWO, b=spaces.Tuple([BOX, BITS]))))
    mask = layout.with_bit_pairs({"a": ROWS, "b": (np.int8([[1, 2]]),)})
    assert mask["a"] is ROWS
    assert mask["b"][0] is None
    assert allowed(mask["b"][1]) == [[0, 1, 1, 1]]
    assert layout.with_bit_pairs(None) is None


def read_where_no_mask_is_required(space, widths, mask):
    """As the trainer reads a mask, for inputs described as in the first releases' exports."""
    inputs = {
        f"legal {part}": {"role": "mask", "part": part, "dtype": "float32", "shape": [None, width]}
        for part, width in widths.items()
    }
    reader = MaskReader({"action_space": describe_space(space), "inputs": inputs})
    return [array[0].tolist() for array in reader.read(mask, {}, {"x": np.zeros((1, 4))}).values()]


@pytest.mark.parametrize(
    ("space", "widths", "mask", "expected"),
    [
        (TWO, {"": 2}, None, [[1, 1]]),
        (spaces.Dict(a=TWO, b=TWO), {"a": 2, "b": 2}, {"a": [0, 1]}, [[0, 1], [1, 1]]),
        # Such an export doesn't say how its head reads a float input. A 2 is free in any reading.
        (BITS, {"": 2}, np.int8([0, 2]), [[0, 2]]),
        (BITS, {"": 2}, None, [[2, 2]]),
    ],
)
def test_what_is_left_out_or_free_is_allowed(space, widths, mask, expected):
    assert read_where_no_mask_is_required(space, widths, mask) == expected


def test_a_bit_is_not_forced_on_through_an_input_of_unknown_meaning():
    with pytest.raises(ValueError, match="forbids a bit to be 0"):
        read_where_no_mask_is_required(BITS, {"": 2}, np.int8([1, 2]))
