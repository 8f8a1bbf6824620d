"""The training loop: act, step, record, update when due, call back."""

from __future__ import annotations

import contextlib
import gc
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tf_policy_dists.training.data.collector import Collector
from tf_policy_dists.training.envs.environment import EnvironmentDiedError, Statistic, Steps
from tf_policy_dists.training.runs import workers
from tf_policy_dists.training.runs.behavior_run import BehaviorRun
from tf_policy_dists.training.runs.interrupts import StopRequest
from tf_policy_dists.training.self_play.teams import STEPS_TO_APPEAR, check_teams
from tf_policy_dists.training.starting import Behaviors, Job, Options

logger = logging.getLogger(__name__)

_RUN_NUMBERS = itertools.count()


class _EnvironmentStoppedError(Exception):
    """The user's request to stop has ended the environment, so it has no more steps to give."""


class Loop:
    """Steps the environment of a `job`, and trains each of its behaviours."""

    def __init__(self, job: Job, options: Options) -> None:
        self._job, self._stop, self._resources = job, StopRequest(), contextlib.ExitStack()
        self._behaviors = Behaviors(job, options, self._stop, self._resources)
        seed = job.settings.env_settings.seed
        # Every worker, and every resumption, plays different episodes.
        entropy = [seed, job.cluster.rank, self._behaviors.earlier.times_started]
        self._episode_seed = int(np.random.default_rng(entropy).integers(2**30))
        if next(_RUN_NUMBERS):
            # An earlier run's graphs are reference cycles, which Python seldom collects by itself.
            gc.collect()
        keras.utils.set_random_seed(seed)

    def run(self) -> list[BehaviorRun]:
        """Trains, and returns each policy's run. However that ends, a checkpoint is saved."""
        behaviors = self._behaviors
        with self._stop, self._resources:
            try:
                if self._job.environment.has_fixed_behaviors:
                    behaviors.check_all()
                try:
                    self._train()
                except _EnvironmentStoppedError:
                    self._stop_runs()
                self._save_checkpoints()  # First, since the last evaluation or the export may hang.
                for run in behaviors.runs:
                    behaviors.callbacks[run].on_end(run)
            except BaseException as error:
                if self._save_checkpoints():
                    error.add_note(f"A checkpoint is saved in {self._job.folder.path}.")
                raise
        return behaviors.runs

    def _train(self) -> None:
        """Goes on until every behaviour has had its steps, or the user stops the run."""
        environment, behaviors = self._job.environment, self._behaviors
        curriculum, self_play = behaviors.curriculum, behaviors.self_play
        all_steps: Mapping[str, Steps] | None = None
        while not self._is_over():
            # Act, and step the environment.
            if all_steps is None:
                all_steps = self._first_steps()
            elif curriculum.wants_reset or self_play.wants_reset:
                all_steps = self._reset()
            else:
                actions = _act(all_steps, behaviors.collectors | self_play.opponents)
                all_steps = self._call(environment.step, actions)
            if not all_steps.keys() <= behaviors.by_name.keys():
                behaviors.start(_masks(all_steps))
            if environment.statistics:
                self._add_statistics(environment.statistics)

            # Record, update when due, and call back.
            for name, steps in all_steps.items():
                run = behaviors.by_name.get(name)
                if run is None or run.is_done or name in self_play.opponents:
                    self._follow(name, steps)
                    continue
                callbacks = behaviors.callbacks[run]
                if episodes := run.record(steps):
                    callbacks.on_episodes_end(run, episodes)
                if run.is_update_due and (metrics := self._update(run)):
                    callbacks.on_update(run, metrics)
                callbacks.on_step(run)
            self_play.end_step(all_steps, environment.finished_games)
            if self._stop.is_made:
                self._stop_runs()

    def _is_over(self) -> bool:
        behaviors = self._behaviors
        for run in behaviors.runs:
            if not run.is_done:
                return False
        # A resumed run goes on until the behaviours that it had before have appeared again.
        return self._stop.is_made or bool(behaviors.runs and not behaviors.earlier.awaited)

    def _follow(self, name: str, steps: Steps) -> None:
        """Opponents and finished behaviours still act, but their steps aren't stored."""
        if opponent := self._behaviors.self_play.opponents.get(name):
            opponent.receive(steps)
        elif run := self._behaviors.by_name.get(name):
            run.play_on(steps)

    def _update(self, run: BehaviorRun) -> dict[str, float]:
        if self._job.cluster.size == 1:
            return run.update()
        return workers.update_together(run, self._behaviors.runs, self._job.cluster)

    def _add_statistics(self, statistics: Sequence[Statistic]) -> None:
        for run in self._behaviors.runs:
            if self._job.writes and not run.is_done:
                run.statistics.add(statistics)

    def _stop_runs(self) -> None:
        for run in self._behaviors.runs:
            run.stop()

    def _first_steps(self) -> Mapping[str, Steps]:
        """Resets the environment. Several workers then start all its behaviours at once.

        A network is built for its behaviour's first mask, and in a turn-based game only one team
        has shown one so far. Stand-ins then play until the other teams have appeared.
        """
        environment, behaviors, all_steps = self._job.environment, self._behaviors, self._reset()
        if self._job.cluster.size == 1:
            return all_steps
        masks, stand_ins = dict[str, Any](), dict[str, Collector]()
        for time in range(STEPS_TO_APPEAR):
            masks |= _masks(all_steps)
            if behaviors.start_together(masks):
                return self._reset() if time else all_steps
            for name in filter(masks.__contains__, all_steps):
                if name not in stand_ins:
                    stand_ins[name] = behaviors.stand_in(name, masks[name])
                stand_ins[name].receive(all_steps[name])
            all_steps = self._call(environment.step, _act(all_steps, stand_ins))
        check_teams(behaviors.teams())
        raise workers.absent_behaviors(environment.behaviors, masks, STEPS_TO_APPEAR)

    def _reset(self) -> Mapping[str, Steps]:
        """Abandons the episodes under way, and starts new ones from a new seed."""
        self._behaviors.curriculum.wants_reset = False
        self._behaviors.self_play.abandon_episodes()
        for run in self._behaviors.runs:
            run.collector.abandon_episodes()
        seed = self._episode_seed
        self._episode_seed = int(np.random.default_rng(seed).integers(2**30))
        return self._call(self._job.environment.reset, seed)

    def _call(self, method: Callable[[Any], Any], argument: Any) -> Mapping[str, Steps]:
        """Calls the environment's `reset` or `step`, and says what a failure of it means."""
        try:
            return method(argument)
        except KeyboardInterrupt as error:
            # A second Ctrl-C, for an environment that hangs. No update is under way.
            self._stop.is_made = True
            raise _EnvironmentStoppedError from error
        except Exception as error:
            if self._stop.is_made:  # A terminal sends Ctrl-C to an environment's processes too.
                logger.info("While the run was stopping, the environment ended with %r.", error)
                raise _EnvironmentStoppedError from error
            if isinstance(error, EnvironmentDiedError):
                raise
            raise EnvironmentDiedError(
                f"The environment failed with {type(error).__name__}: {error}"
            ) from error

    def _save_checkpoints(self) -> bool:
        """Saves every behaviour, even if one fails. Returns whether this worker saved any."""
        runs = self._behaviors.runs if self._job.writes else []
        with self._stop.saving(), contextlib.ExitStack() as each_in_turn:
            for run in runs:
                each_in_turn.callback(run.save_checkpoint)
        return bool(runs)


def _act(all_steps: Mapping[str, Steps], collectors: Mapping[str, Collector]) -> dict[str, Any]:
    """The actions of each behaviour whose agents have just asked for some."""
    actions = {}
    for name in all_steps:
        if name in collectors and (action := collectors[name].act()) is not None:
            actions[name] = action
    return actions


def _masks(all_steps: Mapping[str, Steps]) -> dict[str, Any]:
    """The action mask, or None, of each behaviour that has a deciding agent."""
    return {name: x.action_mask for name, (x, _) in all_steps.items() if x and len(x.ids)}
