"""The workloads, with the same weights and inputs for every library."""

import dataclasses

import numpy as np

FEATURES = 128
ENTROPY_BONUS = 0.01
# The mode in which one compiled call runs many steps. Each input of a step depends on `NUDGE` times
# the sum of the last step's results, and training moves the weights by that share of the gradient.
# So the compiler can neither skip work nor do it once.
LOOP, NUDGE = "loop", 1e-20
# Branch sizes, or the size of a squashed Gaussian.
WORKLOADS = {
    "32 ragged branches": [2 + i % 15 for i in range(32)],
    "branches 3, 3, 2": [3, 3, 2],
    "1000, then fifteen of 2": [1000] + [2] * 15,
    "squashed Gaussian, 17": 17,
}
# Only TFP is timed beside these. Each has its batch sizes.
SET_WORKLOADS = {
    "pointer, 10 candidates": ({"candidates": 10}, [4096, 256, 1]),
    "pointer, 300 candidates": ({"candidates": 300}, [256, 1]),
    "pointer, 10,000 candidates": ({"candidates": 10_000}, [16, 1]),
    "16x16 grid": ({"side": 16}, [256, 16, 1]),
}
# The width of a candidate or a cell, microRTS's branches, and the share of cells that hold a unit.
ITEM_FEATURES, CELL_BRANCHES, SHARE_OCCUPIED = 32, [6, 4, 4, 4, 4, 7, 49], 0.1


@dataclasses.dataclass
class Problem:
    """`branches` and `mask` are None for the Gaussian, whose `stored` values are pre-tanh.

    A grid's features are [B, H, W, F]. A pointer has `candidates`, and its features are the query.
    """

    features: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    stored: np.ndarray
    branches: list[int] | None = None
    mask: np.ndarray | None = None
    candidates: np.ndarray | None = None

    @property
    def inputs(self):
        """What the head is called on."""
        return self.features if self.candidates is None else [self.features, self.candidates]

    @property
    def is_grid(self):
        return self.features.ndim == 4


def actions_and_mask(rng, branches, rows):
    """Random actions, and a mask that allows them and 70% of the others. A grid is mostly empty."""
    actions = rng.integers(branches, size=(*rows, len(branches)))
    mask = rng.random((*rows, sum(branches)), np.float32) < 0.7
    np.put_along_axis(mask, actions + np.cumsum(branches) - branches, True, -1)
    if len(rows) == 1:
        return actions, mask
    has_unit = rng.random((*rows, 1)) < SHARE_OCCUPIED
    return actions * has_unit, mask & has_unit


def make_problem(workload, batch):
    rng = np.random.default_rng(0)

    def normal(scale, *shape):
        return scale * rng.standard_normal(shape, np.float32)

    def dense(rows, features, width):
        return normal(1, *rows, features), normal(0.03, features, width), normal(0.03, width)

    def discrete(weights, branches, candidates=None):
        stored, mask = actions_and_mask(rng, branches, weights[0].shape[:-1])
        return Problem(*weights, stored, branches, mask, candidates)

    match workload:
        case int(size):
            return Problem(*dense([batch], FEATURES, 2 * size), normal(0.7, batch, size))
        case {"candidates": count}:
            weights = dense([batch], FEATURES, ITEM_FEATURES)
            return discrete(weights, [count], normal(1, batch, count, ITEM_FEATURES))
        case {"side": side}:
            weights = dense([batch, side, side], ITEM_FEATURES, sum(CELL_BRANCHES))
            return discrete(weights, CELL_BRANCHES)
    return discrete(dense([batch], FEATURES, sum(workload)), workload)
