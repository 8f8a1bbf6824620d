"""Per-decision importance sampling, plain, self-normalised and doubly robust, with intervals.

A row's ratio is the target's probability of the logged action over the logger's, and its weight is
the product of the ratios of its episode so far. Logs without episodes have episodes of one step.
"""

import dataclasses
import math
import statistics
from typing import Any

import numpy as np

from tf_policy_dists.logs.rows import Episodes

_Z = statistics.NormalDist().inv_cdf(0.975)
# A larger log-ratio would round the others away in a running sum. Below minus this, it is -inf.
_LARGEST_LOG_RATIO = 1e4
# Below this effective sample size, a step's standard error says little.
_LEAST_SIZE = 30


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A `value`, and its 95% confidence interval from `low` to `high`."""

    value: float
    low: float
    high: float


class RunningMean:
    """The mean of numbers that arrive in batches, and its standard error."""

    def __init__(self) -> None:
        self._batches: list[tuple[int, float, float]] = []

    def add(self, values: np.ndarray) -> None:
        self._batches.append((len(values), values.mean(), values.var()))

    def with_error(self) -> tuple[float, float]:
        counts, means, variances = np.array(self._batches).T
        mean = np.average(means, weights=counts)
        variance = np.average(variances + (means - mean) ** 2, weights=counts)
        return mean, np.sqrt(variance / (counts.sum() - 1))


class _TypicalDeviations:
    """How far a typical low and high value lie from `centre`: sum(d²) / sum(d), on each side.

    Unlike a standard deviation, that isn't small for a rare event: for clicks it is about 1.
    """

    def __init__(self, centre: float) -> None:
        self.centre, self._sums = centre, np.zeros((2, 2))

    def add(self, values: np.ndarray) -> None:
        sides = _by_sign(values - self.centre)
        self._sums += (sides**2).sum(1), sides.sum(1)

    def below_and_above(self) -> np.ndarray:
        squares, sizes = self._sums
        return np.divide(squares, sizes, out=np.zeros(2), where=sizes > 0)


class ImportanceSampling:
    """Gathers batches of episodes, and then gives the estimates. It keeps one float for each row.

    Args:
        reward: [rows], of the whole log.
        longest: The number of steps of the longest episode.
    """

    def __init__(self, reward: np.ndarray, gamma: float, longest: int) -> None:
        self._reward = reward
        self._gamma, self._discounts = gamma, gamma ** np.arange(longest)
        self._batches: list[tuple[Episodes, np.ndarray]] = []
        self._ratio, self._logged, self._ips, self._robust = (RunningMean() for _ in range(4))
        self._rewards = _TypicalDeviations(reward.mean(dtype=np.float64))
        self._residuals = _TypicalDeviations(0.0)
        # By step, the number of rows; and the logs of the sums of the weights and of their squares,
        # over those rows and over the episodes that end there.
        self._row_counts = np.zeros(longest)
        self._log_sums, self._log_sums_at_end = np.full((2, 2, longest), -np.inf)

    def add(
        self, episodes: Episodes, log_ratio: np.ndarray, predicted: np.ndarray, expected: np.ndarray
    ) -> None:
        """Adds a batch. For `predicted` and `expected`, which are Q and V, see `Scores`."""
        steps, starts, lengths = episodes.steps, episodes.starts, episodes.lengths
        ends, reward = starts + lengths - 1, self._reward[episodes.rows].astype(np.float64)
        log_weight = _running_sums(log_ratio, episodes)
        self._batches.append((episodes, log_weight))

        longest = lengths.max()
        self._row_counts[:longest] += np.bincount(steps)
        for sums, rows in ((self._log_sums, slice(None)), (self._log_sums_at_end, ends)):
            added = [_log_sums(power * log_weight[rows], steps[rows], longest) for power in (1, 2)]
            sums[:, :longest] = np.logaddexp(sums[:, :longest], added)

        discounts = self._discounts[steps]
        weights = discounts * np.exp(log_weight)
        self._ratio.add(np.exp(log_ratio))
        self._logged.add(np.add.reduceat(discounts * reward, starts))
        self._ips.add(np.add.reduceat(weights * reward, starts))
        self._rewards.add(reward)
        # Jiang and Li's estimator, regrouped: V(first) + sum of weight * (r + gamma V(next) - Q).
        ahead = np.roll(expected, -1)
        ahead[ends] = 0
        residuals = reward + self._gamma * ahead - predicted
        self._robust.add(expected[starts] + np.add.reduceat(weights * residuals, starts))
        self._residuals.add(residuals[log_ratio > -np.inf])

    def mean_ratio(self) -> tuple[float, float]:
        """The mean of the rows' ratios, and its standard error."""
        return self._ratio.with_error()

    def effective_sample_size(self) -> float:
        """sum(w)² / sum(w²), over the weights of whole episodes."""
        return float(_effective_sizes(self._log_totals())[-1])

    def by_step(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each step: its rows, their effective sample size, and their part in a mean return."""
        parts = self._discounts * self._row_counts / self._row_counts[0]
        return self._row_counts, _effective_sizes(self._log_sums), parts

    def logged(self) -> Estimate:
        """The mean return of the logger itself."""
        return self._estimate(*self._logged.with_error(), self._rewards, self._row_counts)

    def ips(self) -> Estimate:
        """The mean over episodes of sum(gamma^t * weight * reward)."""
        return self._estimate(*self._ips.with_error(), self._rewards)

    def doubly_robust(self) -> Estimate:
        """The reward model's value of the target, corrected by its weighted errors in the logs."""
        return self._estimate(*self._robust.with_error(), self._residuals)

    def snips(self) -> Estimate:
        """The sum over steps of gamma^t * sum(weight * reward) / sum(weight)."""
        log_totals = self._log_totals()[0]
        if log_totals[0] == -np.inf:
            return Estimate(math.nan, -math.inf, math.inf)
        log_totals[log_totals == -np.inf] = 0  # No row has weight there, so the step adds 0.
        means = np.zeros(len(log_totals))
        for episodes, log_weight in self._batches:
            shares = np.exp(log_weight - log_totals[episodes.steps])
            earned = np.bincount(episodes.steps, shares * self._reward[episodes.rows])
            means[: len(earned)] += earned
        error = self._snips_error(means, log_totals)
        return self._estimate(float(self._discounts @ means), error, self._rewards)

    def _snips_error(self, means: np.ndarray, log_totals: np.ndarray) -> float:
        """The standard error by the delta method, given each step's weighted mean and total weight.

        An episode's influence is the sum over all steps of gamma^t * weight / total * (r - mean).
        After the episode's end, r is 0 and the weight is its last.
        """
        # The sum of gamma^t * mean / total from each step on. It may overflow, so its negative and
        # its positive terms are summed as logs.
        log_terms = np.log(_by_sign(self._discounts * means)) - log_totals
        log_later = np.logaddexp.accumulate(log_terms[:, ::-1], axis=1)[:, ::-1]
        log_later = np.pad(log_later, [(0, 0), (0, 1)], constant_values=-np.inf)
        influence = RunningMean()
        for episodes, log_weight in self._batches:
            steps, starts, lengths = episodes.steps, episodes.starts, episodes.lengths
            shares = self._discounts[steps] * np.exp(log_weight - log_totals[steps])
            during = np.add.reduceat(shares * (self._reward[episodes.rows] - means[steps]), starts)
            negative, positive = np.exp(log_weight[starts + lengths - 1] + log_later[:, lengths])
            influence.add(self._row_counts[0] * (during - (positive - negative)))
        return influence.with_error()[1]

    def _estimate(
        self, value: float, error: float, typical: _TypicalDeviations, sizes: Any = None
    ) -> Estimate:
        """A normal interval, widened for what the logs may have missed.

        The plain interval is too narrow when rewards are rare or few rows have weight, and has no
        width if those rows earned nothing. So it allows for one more row with a low, or a high,
        reward. `sizes` replaces the effective sample size of each step.
        """
        counts, own_sizes, parts = self.by_step()
        sizes = own_sizes if sizes is None else sizes
        if not (sizes[0] and math.isfinite(value + error)):
            return Estimate(float(value), -math.inf, math.inf)
        deviations, of_one_row = typical.below_and_above(), 1 / np.maximum(sizes, 1)
        shifts = deviations * np.linalg.norm(parts * of_one_row)
        # Once few episodes have weight left, one more would bring its rewards at every later step.
        unseen = np.where(sizes > 0, of_one_row - 1 / counts, 1) * (sizes < _LEAST_SIZE)
        missed = (deviations + _by_sign(typical.centre)) * (parts[1:] @ unseen[1:])
        below, above = missed + shifts + _Z * np.hypot(error, shifts)
        return Estimate(float(value), float(value - below), float(value + above))

    def _log_totals(self) -> np.ndarray:
        """[2, steps]: the logs of sum(w) and sum(w²). An ended episode keeps its last weight."""
        totals = self._log_sums.copy()
        ended = np.logaddexp.accumulate(self._log_sums_at_end, axis=1)
        totals[:, 1:] = np.logaddexp(totals[:, 1:], ended[:, :-1])
        return totals


def _by_sign(values: Any) -> np.ndarray:
    """[2, ...]: the sizes of the negative values, and of the positive ones, with 0 elsewhere."""
    return np.maximum([-values, values], 0)


def _effective_sizes(log_sums: np.ndarray) -> np.ndarray:
    """sum(w)² / sum(w²), from the logs of those two sums."""
    return np.where(log_sums[0] > -np.inf, np.exp(2 * log_sums[0] - log_sums[1]), 0)


def _running_sums(log_ratio: np.ndarray, episodes: Episodes) -> np.ndarray:
    """The cumulative sums of `log_ratio`, restarted for each episode."""
    if len(episodes.lengths) == len(log_ratio):
        return log_ratio
    is_zero = log_ratio < -_LARGEST_LOG_RATIO
    terms = np.stack([np.where(is_zero, 0, log_ratio.clip(max=_LARGEST_LOG_RATIO)), is_zero])
    sums = terms.cumsum(axis=1)
    sums -= np.repeat((sums - terms)[:, episodes.starts], episodes.lengths, axis=1)
    return np.where(sums[1] > 0, -np.inf, sums[0])


def _log_sums(logs: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """log(sum(exp(logs))) for each of `count` groups, without overflow or underflow."""
    largest = np.full(count, np.finfo(np.float64).min)
    np.maximum.at(largest, groups, logs)
    return largest + np.log(np.bincount(groups, np.exp(logs - largest[groups]), count))
