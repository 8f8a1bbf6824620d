"""Masks in each of Gymnasium's layouts reach each layout of mask inputs."""

import numpy as np
import pytest
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.acting.echo import echoes, echoing

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict"),
]

BRANCHES = spaces.MultiDiscrete([3, 2])
PARTS = spaces.Dict(move=BRANCHES, aim=spaces.Box(-1, 1, (2,)), fire=spaces.Discrete(2))
POLICIES = {}


def read(space, widths, mask, rows=1):
    """What a model is fed, if it has a mask input of each width for those parts of `space`."""
    shapes = {f"action_mask/{part}".rstrip("/"): (width,) for part, width in widths.items()}
    if (key := repr((space, widths))) not in POLICIES:
        POLICIES[key] = echoing({"observation": (4,), **shapes}, tpd.head_for_space(space))
    fed = echoes(POLICIES[key].run(np.zeros((rows, 4)), mask))
    return [fed[name] for name in shapes]


@pytest.mark.parametrize(
    "mask",
    [
        [1, 0, 1, 1, 1],
        np.array([[True, False, True, True, True]]),
        (np.int8([1, 0, 1]), np.int8([1, 1])),
        [[1, 0, 1], [1, 1]],
        ([1, 0, 1], None),
    ],
)
def test_flat_and_per_branch_masks_agree(mask):
    assert read(BRANCHES, {"": 5}, mask) == [[[1, 0, 1, 1, 1]]]
    assert read(BRANCHES, {"0": 3, "1": 2}, mask) == [[[1, 0, 1]], [[1, 1]]]


@pytest.mark.parametrize(
    "mask",
    [
        [[1, 0, 1, 0, 1], [0, 1, 0, 0, 1]],
        (np.int8([1, 0, 1, 0, 1]), np.int8([0, 1, 0, 0, 1])),
        (np.int8([[1, 0, 1], [0, 1, 0]]), np.int8([0, 1])),
    ],
)
def test_a_batch_with_as_many_rows_as_branches_is_still_a_batch(mask):
    assert read(BRANCHES, {"": 5}, mask, rows=2) == [[[1, 0, 1, 0, 1], [0, 1, 0, 0, 1]]]
    per_branch = [[[1, 0, 1], [0, 1, 0]], [[0, 1], [0, 1]]]
    assert read(BRANCHES, {"0": 3, "1": 2}, mask, rows=2) == per_branch


def test_a_dict_mask_is_read_by_key():
    mask = {"aim": None, "fire": np.int8([0, 1]), "move": (np.int8([1, 0, 0]), np.int8([1, 0]))}
    assert read(PARTS, {"fire": 2, "move": 5}, mask) == [[[0, 1]], [[1, 0, 0, 1, 0]]]


@pytest.mark.parametrize("mask", [[0, 1], np.int8([0, 1]), {"fire": [0, 1], "aim": None}])
def test_the_only_mask_input_also_takes_a_plain_array(mask):
    assert read(PARTS, {"fire": 2}, mask) == [[[0, 1]]]


def test_a_grid_of_branches_takes_gymnasiums_nested_tuples():
    grid = spaces.MultiDiscrete([[2, 1], [2, 3]])
    mask = (([0, 1], [1]), ([1, 0], [0, 0, 1]))
    assert read(grid, {"": 8}, mask) == [[[0, 1, 1, 1, 0, 0, 0, 1]]]


def test_the_rows_of_a_rankings_mask_are_not_taken_for_its_places():
    slate = spaces.MultiDiscrete([3, 3])
    assert read(slate, {"": 3}, [[1, 1, 0], [0, 1, 1]], rows=2) == [[[1, 1, 0], [0, 1, 1]]]


def test_gymnasiums_bit_mask_forces_or_frees_each_bit():
    bits = spaces.MultiBinary(3)
    assert read(bits, {"": 6}, np.int8([0, 1, 2])) == [[[1, 0, 0, 1, 1, 1]]]
    # In a float input, a 1 leaves its bit free.
    assert read(bits, {"": 3}, np.int8([0, 2, 2])) == [[[0, 1, 1]]]
    with pytest.raises(ValueError, match="forbids a bit to be 0"):
        read(bits, {"": 3}, np.int8([0, 1, 2]))
    assert read(bits, {"": 6}, np.array([True, False, True])) == [[[1, 1, 1, 0, 1, 1]]]


def test_a_plain_array_masks_the_choice_of_a_one_of():
    one_of = spaces.OneOf([PARTS["aim"], BRANCHES])
    widths = {"1": 5, "2": 2}
    assert read(one_of, widths, np.int8([0, 1])) == [[[1] * 5], [[0, 1]]]
    assert read(one_of, widths, (None, ([1, 0, 0], [0, 1]))) == [[[1, 0, 0, 0, 1]], [[1, 1]]]


def test_a_tuple_may_mask_only_some_parts():
    parts = spaces.Tuple([BRANCHES, PARTS])
    assert read(parts, {"0": 5}, (np.int8([1, 0, 0, 0, 1]), {"aim": None})) == [[[1, 0, 0, 0, 1]]]


def test_a_part_that_is_none_is_allowed():
    assert read(BRANCHES, {"": 5}, (None, None), rows=2) == [[[1] * 5] * 2]
    mask = {"fire": [0, 1], "move": None}
    assert read(PARTS, {"fire": 2, "move": 5}, mask) == [[[0, 1]], [[1] * 5]]


@pytest.mark.parametrize(
    ("space", "widths", "mask", "message"),
    [
        (BRANCHES, {"": 5}, [1, 1, 1, 1], r"width 5.*Received shape \(4,\)"),
        (BRANCHES, {"": 5}, np.ones(1), r"shape \(5,\)"),
        (BRANCHES, {"": 5}, ([1, 1], [1, 1, 1]), r"action_mask\[0\]` must have width 3"),
        (BRANCHES, {"": 5}, np.ones((3, 5)), "one row for each of the 1 observations"),
        (BRANCHES, {"0": 3, "1": 2}, [1, 1, 1, 1], "must have width 5"),
        (PARTS, {"": 7}, {"fire": [1, 1]}, "must be one array.*Received one dict"),
        (PARTS, {"fire": 2}, {"move": [1] * 5}, "Received the part 'move'"),
        (PARTS, {"fire": 2, "move": 5}, np.ones(7), "must have the parts {'fire'"),
    ],
)
def test_a_wrong_mask_is_never_broadcast(space, widths, mask, message):
    with pytest.raises(ValueError, match=message):
        read(space, widths, mask)


def test_a_tuple_that_skips_its_continuous_parts_is_read_as_a_head_reads_it():
    space = spaces.Tuple([PARTS["aim"], PARTS["fire"], PARTS["fire"]])
    for widths in ({"1": 2, "2": 2}, {"0": 2, "1": 2}):  # The model's tuple may skip them too.
        assert read(space, widths, (None, [0, 1])) == [[[1, 1]], [[0, 1]]]


def test_the_tables_of_dependent_branches_fill_a_flat_input():
    tables = ([1, 0, 1], [[1, 0], [0, 0], [0, 1]])
    assert read(BRANCHES, {"": 9}, tables) == [[[1, 0, 1, 1, 0, 0, 0, 0, 1]]]


@pytest.mark.parametrize("mask", [[0, 1, 1, 1, 0, 1], (([0, 1], [1]), ([1, 0], [1]))])
def test_a_grid_fills_inputs_by_branch_or_by_row(mask):
    grid = spaces.MultiDiscrete([[2, 1], [2, 1]])
    for paths in (["0/0", "0/1", "1/0", "1/1"], "0123"):
        widths = dict(zip(paths, [2, 1, 2, 1], strict=True))
        assert read(grid, widths, mask) == [[[0, 1]], [[1]], [[1, 0]], [[1]]]
    assert read(grid, {"0": 3, "1": 3}, mask) == [[[0, 1, 1]], [[1, 0, 1]]]
    assert read(grid, {"0": 3, "1": 3}, (None, [1, 0, 1])) == [[[1, 1, 1]], [[1, 0, 1]]]
