"""Per-decision importance sampling, plain, self-normalised and doubly robust, with intervals.

A row's ratio is the target's probability of the logged action over the logger's, and its weight is
the product of the ratios of its episode so far. Logs without episodes have episodes of one step.
"""

import dataclasses
import math
import statistics

import numpy as np

from tf_policy_dists.logs.rows import Episodes

_Z = statistics.NormalDist().inv_cdf(0.975)
# A log-ratio below minus this counts as -inf. In a running sum it would round the others away.
_LARGEST_LOG_RATIO = 1e4


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A `value`, and its 95% confidence interval from `low` to `high`."""

    value: float
    low: float
    high: float


class _Mean:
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


class _Surprises:
    """How far a typical low and a typical high value lie from 0: sum(d²) / sum(d), on each side.

    Unlike a standard deviation, that isn't small for a rare event: for clicks it is about 1.
    """

    def __init__(self) -> None:
        self._sums = np.zeros((2, 2))

    def add(self, deviations: np.ndarray) -> None:
        sides = np.maximum([-deviations, deviations], 0)
        self._sums += (sides**2).sum(1), sides.sum(1)

    def below_and_above(self) -> np.ndarray:
        squares, sizes = self._sums
        return np.divide(squares, sizes, out=np.zeros(2), where=sizes > 0)


def _estimate(value: float, error: float, surprises: _Surprises, leverage: float) -> Estimate:
    """A normal interval that allows for one more row with a low, or a high, reward.

    The plain interval is too narrow when rewards are rare or few rows have weight, and has no
    width if those rows earned nothing. `leverage` is the share of the estimate that one row holds.
    """
    if not math.isfinite(value + error + leverage):
        return Estimate(float(value), -math.inf, math.inf)
    shifts = leverage * surprises.below_and_above()
    below, above = shifts + _Z * np.hypot(error, shifts)
    return Estimate(float(value), float(value - below), float(value + above))


class ImportanceSampling:
    """Gathers batches of episodes, and then gives the estimates. It keeps one float for each row.

    Args:
        reward: [rows], of the whole log.
        longest: The number of steps of the longest episode.
    """

    def __init__(self, reward: np.ndarray, gamma: float, longest: int) -> None:
        self._reward, self._mean_reward = reward, reward.mean(dtype=np.float64)
        self._gamma, self._discounts = gamma, gamma ** np.arange(longest)
        self._batches: list[tuple[Episodes, np.ndarray]] = []
        self._ratio, self._logged, self._ips, self._robust = (_Mean() for _ in range(4))
        self._rewards, self._residuals = _Surprises(), _Surprises()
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
        self._rewards.add(reward - self._mean_reward)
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
        return float(self._sizes_by_step()[-1])

    def logged(self) -> Estimate:
        """The mean return of the logger itself."""
        leverage = self._leverage(self._row_counts[:1])
        return _estimate(*self._logged.with_error(), self._rewards, leverage)

    def ips(self) -> Estimate:
        """The mean over episodes of sum(gamma^t * weight * reward)."""
        leverage = self._leverage(self._sizes_by_step())
        return _estimate(*self._ips.with_error(), self._rewards, leverage)

    def doubly_robust(self) -> Estimate:
        """The reward model's value of the target, corrected by its weighted errors in the logs."""
        leverage = self._leverage(self._sizes_by_step())
        return _estimate(*self._robust.with_error(), self._residuals, leverage)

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

        # The delta method: each episode's influence is how its weights move the means. After its
        # end it still pulls each later mean towards 0. Sums that may overflow are kept as logs.
        terms = self._discounts * means
        log_terms = np.log(np.maximum([terms, -terms], 0)) - log_totals
        log_later = np.logaddexp.accumulate(log_terms[:, ::-1], axis=1)[:, ::-1]
        log_later = np.pad(log_later, [(0, 0), (0, 1)], constant_values=-np.inf)
        influence, count = _Mean(), self._row_counts[0]
        for episodes, log_weight in self._batches:
            steps, starts, lengths = episodes.steps, episodes.starts, episodes.lengths
            shares = self._discounts[steps] * np.exp(log_weight - log_totals[steps])
            during = np.add.reduceat(shares * (self._reward[episodes.rows] - means[steps]), starts)
            gains, losses = np.exp(log_weight[starts + lengths - 1] + log_later[:, lengths])
            influence.add(count * (during - gains + losses))
        leverage = self._leverage(self._sizes_by_step())
        return _estimate(terms.sum(), influence.with_error()[1], self._rewards, leverage)

    def _log_totals(self) -> np.ndarray:
        """[2, steps]: the logs of sum(w) and sum(w²). An ended episode keeps its last weight."""
        totals = self._log_sums.copy()
        ended = np.logaddexp.accumulate(self._log_sums_at_end, axis=1)
        totals[:, 1:] = np.logaddexp(totals[:, 1:], ended[:, :-1])
        return totals

    def _sizes_by_step(self) -> np.ndarray:
        log_sums, log_squares = self._log_totals()
        return np.where(log_sums > -np.inf, np.exp(2 * log_sums - log_squares), 0)

    def _leverage(self, sizes: np.ndarray) -> float:
        """How far one row of each step moves an estimate: 1 / size, if episodes have one step."""
        squares = self._row_counts / self._row_counts[0] * (self._discounts / sizes) ** 2
        return math.sqrt(squares[self._discounts > 0].sum())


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
