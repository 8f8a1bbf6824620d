"""`LogReport`: what `evaluate_logs` found, as numbers and in words."""

import dataclasses
import math
import textwrap

from tf_policy_dists.logs.estimators import Estimate

# An effective sample size is small below the first, or below the second and this share of the logs.
_FEW, _FAIRLY_FEW, _SMALL_SHARE = 100, 1000, 0.05
_WIDTH = 88


@dataclasses.dataclass(frozen=True, repr=False)
class LogReport:
    """The reward that a policy would have earned for each row or episode of the logs.

    It prints as a table, followed by any reason to doubt it.

    Attributes:
        ips, snips, doubly_robust: The estimates, each with a `value`, and `low` and `high` at 95%.
            `doubly_robust` is None without a reward model.
        logged: What the logger itself earned, in the same form.
        effective_sample_size: sum(w)² / sum(w²) over the importance weights w: how many rows, or
            episodes, of the policy's own the logs are worth.
        mean_weight: The mean importance weight of a row, for one decision. It should be near 1.
        mean_weight_error: Its standard error.
        rows: The number of rows.
        episodes: The number of episodes, or None if the logs have none.
    """

    ips: Estimate
    snips: Estimate
    doubly_robust: Estimate | None
    logged: Estimate
    effective_sample_size: float
    mean_weight: float
    mean_weight_error: float
    rows: int
    episodes: int | None

    def __repr__(self) -> str:
        unit, count = ("episode", self.episodes) if self.episodes else ("row", self.rows)
        title = "Return" if self.episodes else "Reward"
        size = self.effective_sample_size
        notes = [*self._size_note(f"{unit}s", count), *self._weight_note()]
        return "\n".join(
            [
                f"{title} per {unit}, estimated from {count:,} logged {unit}s",
                *self._table(),
                f"Effective sample size: {size:,.0f} {unit}s ({100 * size / count:.3g}%). "
                f"Mean weight: {self.mean_weight:.3g}.",
                *(textwrap.fill(note, _WIDTH) for note in notes),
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
        # Show two digits of the narrowest interval's width, but no more than six of a value.
        width = min(x.high - x.low for x in estimates.values())
        largest = max(abs(x.value) if math.isfinite(x.value) else 0 for x in estimates.values())
        step = max(width / 10 if math.isfinite(width) else 0, largest / 1e5) or 1
        digits = max(0, -math.floor(math.log10(step)))
        cells = [("", "value", "95% interval")] + [
            (name, f"{x.value:,.{digits}f}", f"{x.low:,.{digits}f} to {x.high:,.{digits}f}")
            for name, x in estimates.items()
        ]
        right = max(len(value) for _, value, _ in cells)
        return [f"  {name:<21}{value:>{right}}   {interval}" for name, value, interval in cells]

    def _size_note(self, units: str, count: int) -> list[str]:
        size = self.effective_sample_size
        if not size:
            return [f"Warning: the policy would play none of these {units}, so none can judge it."]
        if size >= max(_FEW, min(_FAIRLY_FEW, _SMALL_SHARE * count)):
            return []
        return [
            f"Warning: few {units} carry the estimate, in effect {size:,.0f} of {count:,}. It is "
            f"unreliable, and its intervals may be too narrow. Log more {units}, or log with a "
            "policy that is closer to this one."
        ]

    def _weight_note(self) -> list[str]:
        # Chance alone seldom moves the mean by more than this.
        if not abs(self.mean_weight - 1) > max(4 * self.mean_weight_error, 0.01):
            return []
        if self.mean_weight > 1:
            return [
                "Warning: the mean weight is above 1, so the propensities are too small for these "
                "actions. Log `log_propensity` with each action, and keep rows whatever the action."
            ]
        return [
            f"Warning: the mean weight is below 1. About {1 - self.mean_weight:.0%} of the "
            "policy's probability is on actions that the logger never or hardly ever took, as "
            "after greedy requests, or else the propensities are wrong. IPS counts those actions "
            "as earning 0."
        ]
