"""Spaces as JSON data, in Gymnasium's terms, and the shape, dtype and bounds of their members."""

import functools
import itertools
import math
import operator
import reprlib
from typing import Any

import numpy as np

from tf_policy_dists.specs.nesting import Nesting

# What a head's `describe_actions` returns and an export stores: {"type": "Discrete", "n": 3}.
# A pointer's "nvec" holds None, since each call decides. An array or OneOf with the key "unit_axes"
# is the action of one unit, and the whole action has that many further axes in front.
Space = dict[str, Any]

_DEFAULT_DTYPES = {"Box": "float32", "MultiBinary": "int8"}


def describe_box(low: np.ndarray, high: np.ndarray, dtype: str) -> Space:
    """A Box between `low` and `high`, which share a shape. None stands for an infinite bound."""
    low, high = (np.where(np.isinf(x), np.array(None), x) for x in (low, high))
    return {
        "type": "Box",
        "shape": list(low.shape),
        "dtype": dtype,
        "low": low.tolist(),
        "high": high.tolist(),
    }


def subspaces(space: Space) -> dict[Any, Space]:
    """The parts of a Dict, Tuple or OneOf, by sorted key or by position. Other spaces have none."""
    if "spaces" not in space:
        return {}
    return {key: space["spaces"][key] for key in Nesting.of(space["spaces"], "space").keys}


def per_unit(space: Space, unit_axes: int) -> Space:
    """The space with a member of `space` for each unit. A Dict or Tuple keeps its nesting."""
    if space["type"] == "Dict":
        return {**space, "spaces": {k: per_unit(x, unit_axes) for k, x in space["spaces"].items()}}
    if space["type"] == "Tuple":
        return {**space, "spaces": [per_unit(part, unit_axes) for part in space["spaces"]]}
    return {**space, "unit_axes": unit_axes_of(space) + unit_axes}


def unit_axes_of(space: Space) -> int:
    """How many axes of units come before those that an array or OneOf `space` describes."""
    return space.get("unit_axes", 0)


def has_open_sizes(space: Space) -> bool:
    """Whether any part of `space` leaves its number of candidates or units to each call."""
    if parts := subspaces(space):
        return bool(unit_axes_of(space)) or any(map(has_open_sizes, parts.values()))
    return bool(unit_axes_of(space)) or ArraySpace(space).is_pointer


def is_discrete(space: Space) -> bool:
    """Whether every part of `space` holds integers."""
    if parts := subspaces(space):
        return all(map(is_discrete, parts.values()))
    return not ArraySpace(space).is_continuous


class ArraySpace:
    """A described Box, Discrete, MultiDiscrete or MultiBinary: a space whose members are arrays.

    Attributes:
        shape, dtype: The shape and NumPy dtype of one member.
        size: The number of entries in one member.
        is_pointer: Whether each entry is an index into a list whose length each call decides.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self.is_binary = space["type"] == "MultiBinary"
        self.dtype = np.dtype(space.get("dtype") or _DEFAULT_DTYPES.get(space["type"], "int64"))
        self.is_continuous = self.dtype.kind not in "biu"
        if space["type"] == "Box" or self.is_binary:
            sizes = space["n" if self.is_binary else "shape"]
            self.shape: tuple[int, ...] = tuple(np.atleast_1d(sizes).tolist())
        else:
            self.shape = np.shape(space.get("nvec", 0))
        self.size = math.prod(self.shape)
        self.is_pointer = len(self.shape) == 1 and None in space.get("nvec", ())

    @functools.cached_property
    def low(self) -> np.ndarray:
        """The flat lower bounds, [size]: float64 for a continuous space, else int64."""
        if self._space["type"] == "Box":
            return self._box_bound("low", -np.inf)
        return np.broadcast_to(self._as_int64(self._space.get("start", 0)), self.shape).ravel()

    @functools.cached_property
    def high(self) -> np.ndarray:
        """The flat upper bounds, inclusive, in the dtype of `low`."""
        if self._space["type"] == "Box":
            return self._box_bound("high", np.inf)
        if self.is_pointer:
            return np.full(self.size, np.iinfo(np.int64).max)
        counts: Any = 2 if self.is_binary else self._space.get("nvec", self._space.get("n"))
        return self.low + (np.ravel(counts) - 1)

    @functools.cached_property
    def branches(self) -> list[int]:
        """The number of values that each entry can take. Empty if they are endless or unknown."""
        bounds = [self._space.get(side, 0) for side in ("low", "high")]
        if self.is_continuous or self.is_pointer or np.isnan(np.array(bounds, np.float64)).any():
            return []
        return [int(span) + 1 for span in (self.high - self.low).astype(np.uint64)]

    @functools.cached_property
    def centre_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        """(x - centre) / radius is from -1 to 1. Without two distinct bounds, they are 0 and 1."""
        is_bounded = np.isfinite(self.low) & np.isfinite(self.high) & (self.low < self.high)
        low, high = np.where(is_bounded, self.low, -1.0), np.where(is_bounded, self.high, 1.0)
        return (high + low) / 2, (high - low) / 2

    def _box_bound(self, side: str, infinity: float) -> np.ndarray:
        if not self.is_continuous:
            return self._as_int64(self._space[side]).ravel()
        bound = np.array(self._space[side], np.float64).ravel()  # None becomes NaN.
        return np.where(np.isnan(bound), infinity, bound)

    def _as_int64(self, values: Any) -> np.ndarray:
        # A large uint64 wraps around here, and wraps back when an action is cast to uint64.
        return np.array(values, self.dtype).astype(np.int64)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ArraySpace)
            and (self.shape, self.dtype) == (other.shape, other.dtype)
            and np.array_equal([self.low, self.high], [other.low, other.high])
        )

    def __str__(self) -> str:
        return f"{self.dtype.name} {list(self.shape)} from {self.low} to {self.high}"


def check_action_spaces_match(policy_space: Space, env_space: Space) -> None:
    """Raises ValueError unless a policy's actions, reshaped, are the environment's.

    Both need the same nesting. Integer parts need the same flat bounds, so MultiDiscrete([3])
    matches Discrete(3). Continuous parts need the same size, whatever their bounds. A number
    of candidates or units that the policy leaves open matches any.
    """
    if difference := _first_difference(policy_space, env_space, "action"):
        raise ValueError(
            f"The policy does not act in this environment's action space: {difference}. Use the "
            "environment that it was made for, or build its head with "
            "head_for_space(env.action_space)."
        )


def check_actions_lie_within(policy_space: Space, env_space: Space) -> None:
    """Raises ValueError if a policy's integer actions, reshaped, can be outside the environment's.

    Unlike `check_action_spaces_match`, it allows a policy that leaves some actions out.
    """
    ours, theirs = subspaces(policy_space), subspaces(env_space)
    for key in ours.keys() & theirs.keys():
        check_actions_lie_within(ours[key], theirs[key])
    if ours or theirs:
        return
    policy, env = ArraySpace(policy_space), ArraySpace(env_space)
    if policy.branches and env.branches:
        # Python's integers compare a uint64 with a negative bound exactly.
        (low, high), (env_low, env_high) = (
            np.array([x.low, x.high]).astype(x.dtype).astype(object) for x in (policy, env)
        )
        low, high = np.resize(low, env.size), np.resize(high, env.size)
        if (low < env_low).any() or (high > env_high).any():
            check_action_spaces_match(policy_space, env_space)


@functools.lru_cache(maxsize=256)
def is_regrouping(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether two shapes only join or split each other's axes, so a reshape scrambles no grid.

    (6, 5) regroups (2, 3, 5), and (3, 8) regroups (12, 2). (4, 2) is a transposed (2, 4).
    """
    if math.prod(shape) != math.prod(other):
        return False
    sizes, others = ([size for size in x if size > 1] for x in (shape, other))
    if sizes != others and sorted(sizes) == sorted(others):
        return False
    ends = sorted(end for x in (sizes, others) for end in itertools.accumulate(x, operator.mul))
    return all(later % earlier == 0 for earlier, later in itertools.pairwise(ends))


def _first_difference(policy: Space, env: Space, place: str) -> str | None:
    ours, theirs = subspaces(policy), subspaces(env)
    if ours or theirs:
        if policy["type"] == env["type"] and ours.keys() == theirs.keys():
            found = (_first_difference(ours[k], theirs[k], f"{place}[{k!r}]") for k in ours)
            return next(filter(None, found), None)
    elif _have_same_values(ArraySpace(policy), ArraySpace(env), bool(unit_axes_of(policy))):
        return None
    return f"`{place}` is {_summary(policy)} in the policy, and {_summary(env)} in the environment"


def _have_same_values(policy: ArraySpace, env: ArraySpace, is_per_unit: bool) -> bool:
    units = env.size // policy.size if is_per_unit else 1
    if (units * policy.size, policy.is_continuous) != (env.size, env.is_continuous):
        return False
    if not policy.is_pointer and units * policy.branches != env.branches:
        return False
    return not env.branches or np.array_equal(np.tile(policy.low, units), env.low)


def _summary(space: Space) -> str:
    if parts := subspaces(space):
        return f"a {space['type']} with the parts {list(parts)}"
    is_continuous = ArraySpace(space).is_continuous
    shown = [key for key in space if key not in ("type", *is_continuous * ("low", "high"))]
    return f"{space['type']}({', '.join(f'{key}={reprlib.repr(space[key])}' for key in shown)})"
