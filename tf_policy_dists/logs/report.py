"""`LogReport`: what `evaluate_logs` found, as numbers and in words."""

import dataclasses
import math
import textwrap
from collections.abc import Iterator

import numpy as np

from tf_policy_dists.logs.estimators import Estimate, ImportanceSampling

# An effective sample size is small below the first, or below the second and this share of the rows.
_FEW, _FAIRLY_FEW, _SMALL_SHARE = 100, 1000, 0.05
# Steps with a small size matter once they make up this share of the discounted rows.
_LARGE_SHARE = 0.1
_WIDTH = 88


@dataclasses.dataclass(frozen=True, repr=False)
class LogReport:
    """The reward that a policy would have earned for each row or episode of the logs.

    Attributes:
        ips, snips, doubly_robust: The estimates, each with a `value`, and `low` and `high` at 95%.
            `doubly_robust` is None without a reward model.
        logged: What the logger itself earned, in the same form.
        effective_sample_size: sum(w)² / sum(w²) over the importance weights w: how many rows, or
            episodes, of the policy's own the logs are worth.
        mean_weight: The mean importance weight of a row, for one decision. It should be near 1.
        rows: The number of rows.
        episodes: The number of episodes, or None if the logs have none.
        warnings: Each reason to doubt the estimates, in words.
    """

    ips: Estimate
    snips: Estimate
    doubly_robust: Estimate | None
    logged: Estimate
    effective_sample_size: float
    mean_weight: float
    rows: int
    episodes: int | None
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        title, unit = ("Return", "episode") if self.episodes else ("Reward", "row")
        count, size = self.episodes or self.rows, self.effective_sample_size
        return "\n".join(
            [
                f"{title} per {unit}, estimated from {count:,} logged {unit}{'s' * (count > 1)}",
                *self._table(),
                f"Effective sample size: {size:,.0f} ({100 * size / count:.3g}% of the {unit}s). "
                f"Mean weight: {self.mean_weight:.3g}.",
                *(textwrap.fill(f"Warning: {warning}", _WIDTH) for warning in self.warnings),
                "No log can show what an action earns where the logger never took it.",
            ]
        )

    def _table(self) -> list[str]:
        named = {
            "IPS": self.ips,
            "self-normalised IPS": self.snips,
            "doubly robust": self.doubly_robust,
            "the logger's own": self.logged,
        }
        estimates = {name: x for name, x in named.items() if x is not None}
        # Show two digits of the narrowest interval's width, but at most six of the logger's value.
        width = min(x.high - x.low for x in estimates.values())
        step = max(width / 10 if math.isfinite(width) else 0, abs(self.logged.value) / 1e5) or 1
        digits = max(0, -math.floor(math.log10(step)))

        def shown(number: float) -> str:
            return f"{number:z,.{digits}f}" if abs(number) < 1e12 * step else f"{number:.3g}"

        cells = [("", "value", "95% interval")] + [
            (name, shown(x.value), f"{shown(x.low)} to {shown(x.high)}")
            for name, x in estimates.items()
        ]
        right = max(len(value) for _, value, _ in cells)
        return [f"  {name:<21}{value:>{right}}   {interval}" for name, value, interval in cells]


def find_doubts(
    sampling: ImportanceSampling, reward: np.ndarray, units: str, greedy_rows: int
) -> Iterator[str]:
    """Yields the warnings of a report on `units`: "rows" or "episodes"."""
    counts, sizes, parts = sampling.by_step()
    is_scarce = sizes < np.clip(_SMALL_SHARE * counts, _FEW, _FAIRLY_FEW)
    share, step = parts[is_scarce].sum() / parts.sum(), is_scarce.argmax()
    if not sizes[0]:
        yield f"the policy would play none of these {units}, so none can judge it."
    elif share > _LARGE_SHARE:
        where = f" by step {step + 1}. Such steps are {share:.0%} of the discounted rows"
        yield (
            f"few {units} carry the estimate, in effect {sizes[step]:,.0f} of {counts[step]:,.0f}"
            f"{where if step else ''}. It is unreliable, and its intervals may be too narrow. Log "
            f"more {units}, or log with a policy that is closer to this one."
        )
    if reward.min() == reward.max():
        yield "all rewards are equal, so the intervals allow for no other reward."

    mean, error = sampling.mean_ratio()
    # Chance alone seldom moves the mean this far. The last term is for logs of a few rows.
    margin = max(4 * error, 0.01, 10 / len(reward))
    if mean > 1 + margin:
        yield (
            "the mean weight is above 1, so the propensities are too small for these actions. Log "
            "`log_propensity` with each action, and keep rows whatever their action."
        )
    elif mean < 1 - margin:
        yield (
            f"the mean weight is below 1. About {1 - mean:.0%} of the policy's probability is on "
            "actions that the logger never or hardly ever took, or else the propensities are "
            "wrong. IPS counts those actions as earning 0."
        )
    if greedy_rows and (mean < 1 - margin or greedy_rows > _SMALL_SHARE * len(reward)):
        yield (
            f"{greedy_rows:,} rows have a propensity of 1 where this policy may act otherwise, and "
            "show nothing of other actions. If they are greedy requests, leave all those out."
        )
