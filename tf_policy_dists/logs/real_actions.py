"""Refuses real actions that would get wrong weights: off a bin's centre, or rounded to a bound."""

from typing import Any, NamedTuple

import numpy as np

from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.acting.scoring import LoggedActions
from tf_policy_dists.logs.estimators import RunningMean
from tf_policy_dists.logs.rows import refuse_rows
from tf_policy_dists.specs.action_spaces import ArraySpace, Space, subspaces

# A log may have rounded a bin's centre by this share of the bin's width.
_CENTRE_SLACK = 0.01
# Rounding has lost a draw if it changes the draw's density by more than this share.
_LOST = 0.5
# Rounding may bias the mean weight by the first, and lose the second as a share of the draws.
_MOST_BIAS, _MOST_LOST = 0.01, 0.2
# Logs lie on a grid if this share of their entries recur, beyond those of the policy's own draws.
_GRID_REPEATS = 0.5


class RealPart(NamedTuple):
    """A part of the action that holds floats, and the names of its outputs."""

    space: ArraySpace
    sample: str
    raw_sample: str

    def read(self, outputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """The sample and the raw sample, each [entries, A]: an entry for each row, step or unit."""
        shape = (-1, self.space.size)
        return outputs[self.sample].reshape(shape), outputs[self.raw_sample].reshape(shape)

    def by_row(self, flags: np.ndarray, given: LoggedActions) -> np.ndarray:
        """`flags` [entries, A] as [B, the rest], and false where a OneOf chose another part."""
        return (flags & given.is_given[self.sample].reshape(-1, 1)).reshape(given.leading[0], -1)


def real_spaces(space: Space, names: Any) -> dict[str, ArraySpace]:
    """The parts of `space` that hold floats, by output name. `names` is nested like it."""
    if parts := subspaces(space):
        names = names[1] if space["type"] == "OneOf" else names
        return {k: x for key in parts for k, x in real_spaces(parts[key], names[key]).items()}
    return {names: members} if (members := ArraySpace(space)).is_continuous else {}


def refuse_off_centre(
    part: RealPart, given: LoggedActions, logged: Arrays, own: Arrays, at_high: Arrays
) -> None:
    """Raises if a logged action was scored by a bin of which it isn't the centre.

    Args:
        logged, own, at_high: The outputs for the logged action, for one that the policy chose, and
            for the upper bound. Their raw samples are the bins' indices, or -1 outside the bounds.
    """
    (action, index), (own_action, own_index) = part.read(logged), part.read(own)
    space, rounding = part.space, max(1e-6, float(np.finfo(part.space.dtype).eps))
    with np.errstate(all="ignore"):
        # An export doesn't describe its bins, but the last one's index tells their number.
        count = part.read(at_high)[1].max(0, initial=-1) + 1
        width = (space.high - space.low) / count
        centre, own_centre = (space.low + (x + 0.5) * width for x in (index, own_index))
        # The policy's own actions must bear that out, since a head may have narrower bounds than
        # its space, or be a user's with other levels. Most grids share the middle, so skip it.
        # No log has rounded these actions, so they get no slack.
        magnitude = np.maximum(np.abs(space.low), np.abs(space.high))
        agrees = np.isclose(own_action, own_centre, 0, rounding * magnitude)
        is_grid = (agrees & (2 * own_index + 1 != count)).any(0)
        # Failing that, a centre is known only in the rows where the policy chose the same bin.
        centre = np.where(is_grid, centre, np.where(index == own_index, own_action, action))
        slack = _CENTRE_SLACK * np.where(np.isfinite(width), width, 0)
        is_off = ~np.isclose(action, centre, rounding, slack) & (index >= 0)
    if not (is_off := part.by_row(is_off, given)).any():
        return
    first = np.arange(len(is_off)), is_off.argmax(1)
    refuse_rows(
        is_off[first],
        "A logged action must be the centre of one of the policy's bins, since its "
        f"{part.sample!r} takes no other value",
        action.reshape(is_off.shape)[first],
        "Give the policy the logger's `bins`, `low` and `high`, and log actions unrounded. To "
        "judge from logs of a density, such as a Gaussian's, use a head that has one.",
    )


def on_open_bound(parts: list[RealPart], given: LoggedActions, scored: Arrays) -> np.ndarray:
    """Bool [B]: whether the `given` action lies on a bound that the policy only approaches."""
    found = np.zeros(given.leading[0], bool)
    for part in (x for x in parts if x.sample in given.parts):
        action, raw = part.read(scored)
        low, high = (x.astype(action.dtype) for x in (part.space.low, part.space.high))
        # Where nothing is squashed, as in a clipped Gaussian, a given action is its own raw sample.
        is_on = ((action == low) | (action == high)) & (low < high) & ~np.isclose(raw, action)
        found |= part.by_row(is_on, given).any(1)
    return found


def repeated_share(parts: list[RealPart], given: LoggedActions, scored: Arrays) -> np.ndarray:
    """[B]: in the part where it is largest, the share of the `given` entries that recur."""
    found = np.zeros(given.leading[0])
    for part in (x for x in parts if x.sample in given.parts):
        action, _ = part.read(scored)
        _, places, counts = np.unique(action, return_inverse=True, return_counts=True)
        recurs = part.by_row(counts[places].reshape(action.shape) > 1, given)
        found = np.maximum(found, recurs.sum(1) / max(recurs.shape[1], 1))
    return found


class RoundingCheck:
    """Measures, batch by batch, how far the rounding of continuous actions biases the weights.

    Near its bound, a squash rounds a wide range of draws to one action, which is then scored as
    only one of them. The bias depends on how often the judged policy acts there, not the logger.
    So it shows in that policy's own draws, whose weights should all be 1.
    """

    def __init__(self) -> None:
        self._error, self._lost, self._excess, self._repeats = (RunningMean() for _ in range(4))

    def add(
        self,
        weight: np.ndarray,
        own_weight: np.ndarray,
        is_own_on_bound: np.ndarray,
        is_on_bound: np.ndarray,
        more_repeats: np.ndarray,
    ) -> None:
        """Adds the `weight` of each logged row, and its `Scores` of these names."""
        self._error.add(own_weight - 1)
        self._lost.add(np.abs(own_weight - 1) > _LOST)
        # Weighted, the logs should be on a bound as often as the policy's own draws are.
        self._excess.add(np.where(is_on_bound, weight, 0) - is_own_on_bound)
        self._repeats.add(more_repeats)

    def check(self, mean_weight: float, weight_error: float) -> None:
        """Raises ValueError if the bias is beyond its limit, by more than chance explains.

        Args:
            mean_weight, weight_error: The mean weight of the logged rows, and its standard error.
        """
        bias, bias_error = self._error.with_error()
        is_biased = _exceeds(abs(bias), bias_error, _MOST_BIAS)
        if is_biased or _exceeds(*self._lost.with_error(), _MOST_LOST):
            raise ValueError(
                "This policy's actions too often round onto or next to a bound, or otherwise so "
                "far that they no longer say which draw made them. On its own logs the weights "
                f"would average {1 + bias:.3g} and not 1, and "
                f"{self._lost.with_error()[0]:.1%} would be far off. Judge a policy that saturates "
                "less; or log and judge with a ClippedGaussianHead, whose bounds have a true mass."
            )
        if _exceeds(*self._excess.with_error(), _MOST_BIAS):
            raise ValueError(
                "The logs have more actions exactly on a bound than this policy's squash explains, "
                f"which adds {self._excess.with_error()[0]:.3g} to the mean weight. Log actions "
                "unrounded. If the logger clips its actions, judge a ClippedGaussianHead."
            )
        # A fine grid alone, as from rounding to a few decimals, leaves the weights right.
        is_on_grid = _exceeds(*self._repeats.with_error(), _GRID_REPEATS)
        if is_on_grid and _exceeds(abs(mean_weight - 1), weight_error, _MOST_BIAS):
            raise ValueError(
                "The logged actions keep to a few values, and their weights average "
                f"{mean_weight:.3g} and not 1. This policy's density can't "
                "be weighed against the mass of a bin. Judge a BinnedHead with the logger's bins; "
                "or, if the logger has a density, log its actions unrounded."
            )


def _exceeds(mean: float, error: float, limit: float) -> bool:
    return mean > limit + 3 * error
