import itertools

import numpy as np
import pytest
from gymnasium import spaces

from tests.checks import assert_frequencies
from tf_policy_dists.matches.legal_moves import LegalMoves

GRID, BITS = spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)


@pytest.mark.parametrize(
    ("space", "mask", "legal"),
    [
        (spaces.Discrete(3, start=-1), np.int8([1, 0, 1]), [-1, 1]),
        (spaces.Discrete(2), None, [0, 1]),
        (GRID, np.int8([0, 1, 1, 0, 1]), [[1, 0], [1, 2]]),
        (GRID, (np.int8([1, 1]), np.int8([0, 1, 0])), [[0, 1], [1, 1]]),
        # In Gymnasium's mask for bits, 1 forces a bit on and 2 leaves it free.
        (BITS, np.int8([1, 2]), [[1, 0], [1, 1]]),
    ],
)
def test_legal_actions_are_drawn_evenly_and_no_other_is_allowed(space, mask, legal):
    moves, random = LegalMoves(space), np.random.default_rng(0)
    draws = [moves.sample(mask, random) for _ in range(400)]
    assert all(map(space.contains, draws))
    assert_frequencies(np.array([legal.index(draw.tolist()) for draw in draws]), [0.5, 0.5])
    candidates = (
        map(list, itertools.product(range(-2, 4), repeat=2)) if space.shape else range(-2, 4)
    )
    assert [action for action in candidates if moves.allows(action, mask)] == legal


def test_a_nested_space_is_masked_part_by_part():
    space = spaces.Dict(move=spaces.Discrete(3), rest=spaces.Tuple([spaces.Box(0, 1), GRID]))
    moves, mask = LegalMoves(space), {"move": np.int8([0, 0, 1])}
    action = moves.sample(mask, np.random.default_rng(0))
    assert space.contains(action)
    assert action["move"] == 2
    assert moves.allows(action, mask)
    assert not moves.allows(action | {"move": 1}, mask)


def test_a_branch_out_of_play_may_hold_any_of_its_values():
    moves, mask = LegalMoves(spaces.MultiDiscrete([3, 2])), np.array([0, 1, 0, 0, 0])
    assert [moves.allows(x, mask) for x in ([1, 1], [1, 2], [0, 0])] == [True, False, False]
    assert moves.sample(mask, np.random.default_rng(0)).tolist() == [1, 0]
