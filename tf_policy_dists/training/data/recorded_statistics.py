"""Gathers the statistics that an environment reports, until the next summary."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from tf_policy_dists.training.envs.environment import Aggregation, Statistic

logger = logging.getLogger(__name__)

# Tags that keep changing would otherwise add columns to progress.csv without end.
MAX_TAGS = 1000


class RecordedStatistics:
    """One behaviour's statistics since its last summary.

    Attributes:
        standing: Values by tag that every summary has, such as the number of a lesson.
    """

    def __init__(self) -> None:
        self.standing: dict[str, float] = {}
        self._aggregations: dict[str, Aggregation] = {}
        self._values: dict[str, list[float]] = {}

    def add(self, statistics: Iterable[Statistic]) -> None:
        for tag, value, aggregation in statistics:
            if tag not in self._aggregations:
                if len(self._aggregations) == MAX_TAGS:
                    continue
                if len(self._aggregations) == MAX_TAGS - 1:
                    logger.warning("Only the first %d statistics are summarised.", MAX_TAGS)
            self._aggregations[tag] = aggregation
            self._values.setdefault(tag, []).append(value)

    def take(self) -> tuple[dict[str, float], dict[str, list[float]]]:
        """Returns one number for each tag, and the values of each histogram. Then starts anew."""
        numbers, histograms = dict(self.standing), {}
        for tag, values in self._values.items():
            aggregation = self._aggregations[tag]
            if aggregation is Aggregation.MOST_RECENT:
                numbers[tag] = values[-1]
            else:
                numbers[tag] = sum(values) / (1 if aggregation is Aggregation.SUM else len(values))
            if aggregation is Aggregation.HISTOGRAM:
                histograms[tag] = values
        self._values = {}
        return numbers, histograms
