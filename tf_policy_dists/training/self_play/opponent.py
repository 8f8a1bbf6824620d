"""An opponent: a behaviour that plays with past policies while another team learns."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from tf_policy_dists.training.data.actor import Actor
from tf_policy_dists.training.data.collector import Collector
from tf_policy_dists.training.envs.environment import Steps
from tf_policy_dists.training.recorded_statistics import RecordedStatistics
from tf_policy_dists.training.self_play.window import PolicyWindow


class Run(Protocol):
    """What self-play needs of a `BehaviorRun`."""

    behavior: str
    steps: int
    settings: Any
    actor: Actor
    random: np.random.Generator
    statistics: RecordedStatistics

    @property
    def is_done(self) -> bool: ...


class Opponent:
    """Acts with snapshots of a run's policy, and keeps none of their steps.

    Each agent plays a whole episode with one snapshot, so its recurrent state always comes from the
    network that reads it.

    Args:
        workers: How many workers there are. Each takes an equal share of `swap_steps`.

    Attributes:
        collector: Gives the actions.
        rating: That of the snapshot that new episodes start with.
    """

    def __init__(self, name: str, run: Run, window: PolicyWindow, workers: int) -> None:
        self._run, self.window, self._workers = run, window, workers
        hold = run.settings.network_settings.seed_hold_steps
        self.collector = Collector(name, run.actor, run.random, seed_hold_steps=hold)
        self.collector.keeps_steps = False
        self.swap()

    def swap(self) -> None:
        """Draws the snapshot that later episodes start with."""
        self.collector.weights, self.rating = self.window.draw(self._run.steps, self._run.random)

    def record(self, steps: Steps) -> None:
        counted = self.collector.step_count
        self.collector.receive(steps)
        self.window.opponent_steps += (self.collector.step_count - counted) * self._workers
