"""Steps several copies of a game at the same time, as one environment."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import optree

from tf_policy_dists.training.envs.environment import (
    Agents,
    Aggregation,
    Behavior,
    Environment,
    Steps,
)
from tf_policy_dists.training.settings.parameters import Sampler


class ParallelCopies(Environment):
    """Joins the agents of `copies`, and steps each copy on a thread while its game runs.

    Of n copies, copy i is reset with `seed + i`, and its agent a gets the id `a * n + i`. Groups
    are numbered in the same way. If one copy fails, all are closed.
    """

    def __init__(self, copies: Sequence[Environment]) -> None:
        self._copies, self.name = copies, copies[0].name
        self.behaviors: dict[str, Behavior] = {}
        self._threads = ThreadPoolExecutor(len(copies))
        # For each copy and behaviour, the copy's rows within the joined batch of deciding agents.
        self._rows: list[dict[str, slice]] = []

    def reset(self, seed: int) -> Mapping[str, Steps]:
        return self._advance(lambda index, copy: copy.reset(seed + index))

    def step(self, actions: Mapping[str, Any]) -> Mapping[str, Steps]:
        def step_copy(index: int, copy: Environment) -> Mapping[str, Steps]:
            own_actions = {
                name: optree.tree_map(operator.itemgetter(rows), actions[name])
                for name, rows in self._rows[index].items()
                if name in actions
            }
            return copy.step(own_actions)

        return self._advance(step_copy)

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        for copy in self._copies:
            copy.set_parameters(samplers)

    def close(self) -> None:
        # Not on `_threads`, which may all be waiting for a game that hangs.
        with ThreadPoolExecutor(len(self._copies)) as threads:
            list(threads.map(operator.methodcaller("close"), self._copies))

    def _advance(
        self, call: Callable[[int, Environment], Mapping[str, Steps]]
    ) -> Mapping[str, Steps]:
        futures = [self._threads.submit(call, *pair) for pair in enumerate(self._copies)]
        try:
            wait(futures)
            results = [future.result() for future in futures]
        except BaseException:
            self.close()
            raise
        for copy in self._copies:
            self.behaviors = {**copy.behaviors, **self.behaviors}
        # As in ML-Agents, a "most recent" value is the first copy's, so that it doesn't jump about.
        self.statistics = [
            statistic
            for index, copy in enumerate(self._copies)
            for statistic in copy.statistics
            if index == 0 or statistic.aggregation is not Aggregation.MOST_RECENT
        ]
        self._rows, joined = [{} for _ in results], {}
        for name in dict.fromkeys(itertools.chain(*results)):
            deciding, ended = zip(*(each.get(name, Steps(None)) for each in results), strict=True)
            joined[name], start = Steps(_joined(deciding), _joined(ended)), 0
            for rows, agents in zip(self._rows, deciding, strict=True):
                if agents is not None:
                    rows[name] = slice(start, start := start + len(agents.ids))
        return joined


def _joined(agents_by_copy: Sequence[Agents | None]) -> Agents | None:
    count, parts = len(agents_by_copy), []
    has_group_rewards = any(x and x.group_rewards is not None for x in agents_by_copy)
    for index, agents in enumerate(agents_by_copy):
        if agents is not None:
            if has_group_rewards and agents.group_rewards is None:
                agents = agents._replace(group_rewards=np.zeros_like(agents.rewards))
            ids, groups = (np.asarray(x, np.int64) for x in (agents.ids, agents.groups))
            groups = np.where(groups > 0, groups * count + index, 0)
            parts.append(agents._replace(ids=ids * count + index, groups=groups))
    return optree.tree_map(lambda *x: np.concatenate(x), *parts) if parts else None  # type: ignore[arg-type,return-value]
