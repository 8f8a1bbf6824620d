"""What answers a behaviour's steps with actions: a learner, or in self-play an opponent."""

from __future__ import annotations

from typing import Any

from tf_policy_dists.training.behavior_run import BehaviorRun
from tf_policy_dists.training.callbacks.callback import Callback
from tf_policy_dists.training.data.collector import Collector
from tf_policy_dists.training.envs.environment import Steps
from tf_policy_dists.training.policy_window import PolicyWindow, Rating


class Learner:
    """Acts with a run's policy and trains it, until the run has had its steps."""

    def __init__(self, run: BehaviorRun, callback: Callback) -> None:
        self.run, self.callback = run, callback

    def act(self, steps: Steps) -> Any:
        """The actions of the deciding agents, or None if there are none."""
        run, callback = self.run, self.callback
        if run.is_done:
            run.play_on(steps)
        else:
            if episodes := run.receive(steps):
                callback.on_episodes_end(run, episodes)
            if run.is_update_due and (metrics := run.update()):
                callback.on_update(run, metrics)
            callback.on_step(run)
        return run.collector.act()


class Opponent:
    """Acts with snapshots of a run's policy, and keeps none of their steps.

    Each agent plays a whole episode with one snapshot. Its recurrent state then always comes from
    the network that reads it.

    Attributes:
        window: The run's snapshots.
    """

    def __init__(self, name: str, run: BehaviorRun, window: PolicyWindow) -> None:
        self._run, self.window = run, window
        hold = run.settings.network_settings.seed_hold_steps
        self._collector = Collector(name, run.actor, run.random, seed_hold_steps=hold)
        self._collector.keeps_steps = False
        self.swap()

    def swap(self) -> None:
        """Draws the snapshot that later episodes start with."""
        self._drawn = self._collector.weights = self.window.draw(self._run.steps, self._run.random)

    def act(self, steps: Steps) -> Any:
        """The actions of the deciding agents, or None if there are none."""
        counted = self._collector.step_count
        self._collector.receive(steps)
        self.window.opponent_steps += self._collector.step_count - counted
        return self._collector.act()

    def rating_of(self, id_: int | None) -> Rating:
        """The rating of the snapshot that an agent plays with. For None, that of a new agent."""
        snapshot: Any = self._drawn if id_ is None else self._collector.weights_of(id_)
        return snapshot.rating
