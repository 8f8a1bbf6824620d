"""The workloads, with the same weights and inputs for every library."""

import dataclasses

import numpy as np

FEATURES = 128
ENTROPY_BONUS = 0.01
# Branch sizes, or the size of a squashed Gaussian.
WORKLOADS = {
    "32 ragged branches": [2 + i % 15 for i in range(32)],
    "branches 3, 3, 2": [3, 3, 2],
    "1000, then fifteen of 2": [1000] + [2] * 15,
    "squashed Gaussian, 17": 17,
}


@dataclasses.dataclass
class Problem:
    """`branches` and `mask` are None for the Gaussian, whose `stored` values are pre-tanh."""

    features: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    stored: np.ndarray
    branches: list[int] | None = None
    mask: np.ndarray | None = None


def make_problem(workload, batch):
    rng = np.random.default_rng(0)
    width = 2 * workload if isinstance(workload, int) else sum(workload)

    def normal(scale, *shape):
        return scale * rng.standard_normal(shape, np.float32)

    dense = normal(1, batch, FEATURES), normal(0.03, FEATURES, width), normal(0.03, width)
    if isinstance(workload, int):
        return Problem(*dense, normal(0.7, batch, workload))
    stored = rng.integers(workload, size=(batch, len(workload)))
    mask = rng.random((batch, width), np.float32) < 0.7
    np.put_along_axis(mask, stored + np.cumsum(workload) - workload, True, 1)
    return Problem(*dense, stored, workload, mask)
