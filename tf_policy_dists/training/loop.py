"""The training loop, which also starts each behaviour when its first agent appears."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_policy_dists.storage import PathLike, local_path
from tf_policy_dists.training import workers
from tf_policy_dists.training.behavior_run import BehaviorPlan, BehaviorRun, first_masks
from tf_policy_dists.training.callbacks.callback import Callback, CallbackList, UserCallbacks
from tf_policy_dists.training.callbacks.checkpointing import Checkpointing
from tf_policy_dists.training.callbacks.curriculum import Curriculum
from tf_policy_dists.training.callbacks.evaluation import Evaluation, Evaluator
from tf_policy_dists.training.callbacks.export import Export
from tf_policy_dists.training.callbacks.progress import Progress
from tf_policy_dists.training.callbacks.summaries import Summaries
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.envs.environment import (
    Environment,
    EnvironmentDiedError,
    Statistic,
    Steps,
)
from tf_policy_dists.training.interrupts import StopRequest
from tf_policy_dists.training.resuming import EarlierRuns
from tf_policy_dists.training.run_folder import RunFolder
from tf_policy_dists.training.run_record import RunRecord
from tf_policy_dists.training.self_play.teams import SelfPlay, check_teams
from tf_policy_dists.training.settings.file import settings_as_yaml
from tf_policy_dists.training.settings.schema import Settings

_RUN_NUMBERS = itertools.count()


class Job(NamedTuple):
    """What `train` has settled and opened. Only the chief has an `eval_environment`."""

    settings: Settings
    environment: Environment
    eval_environment: Environment | None
    folder: RunFolder
    record: RunRecord
    resume: bool
    force: bool
    cluster: Cluster


class Loop:
    """Steps the environment, and trains each of its behaviours.

    Args:
        job: The run.
        custom: The user's model or head, or a dict of them by behaviour name.
        callbacks, export_dir, progress: As in `train`.
    """

    def __init__(
        self,
        job: Job,
        custom: Any,
        callbacks: Sequence[Callback],
        export_dir: PathLike | None,
        progress: bool,
    ) -> None:
        self._job, self._custom, self._user_callbacks = job, custom, callbacks
        self._exports = None if export_dir is None else local_path(export_dir)
        self._shows_progress, self._stop = progress, StopRequest()
        self._learns = not job.settings.checkpoint_settings.inference
        self._writes = self._learns and job.cluster.is_chief
        self._resources = contextlib.ExitStack()
        # These two are by the environment's names. Under self-play, teams may share a run.
        self._plans: dict[str, BehaviorPlan] = {}
        self._runs: dict[str, BehaviorRun] = {}
        # Every run that has started, with its callbacks.
        self._callbacks: dict[BehaviorRun, Callback] = {}

        self._earlier = EarlierRuns(job.folder, job.settings, job.resume, job.force, job.cluster)
        self._curriculum = Curriculum(job.settings, self._earlier.lessons, job.cluster)
        self._curriculum.add_environment(job.environment)
        self._self_play = SelfPlay(self._earlier.turn, job.cluster)
        self._evaluator: Evaluator | None = None
        seed = job.settings.env_settings.seed
        # Every worker, and every resumption, plays different episodes.
        entropy = [seed, job.cluster.rank, self._earlier.times_started]
        self._episode_seed = int(np.random.default_rng(entropy).integers(2**30))
        if next(_RUN_NUMBERS):
            # An earlier run's graphs are reference cycles, which Python seldom collects by itself.
            gc.collect()
        keras.utils.set_random_seed(seed)

    def run(self) -> list[BehaviorRun]:
        """Trains, and returns each policy's run. However that ends, a checkpoint is saved."""
        with self._stop, self._resources:
            try:
                if self._job.environment.has_fixed_behaviors:
                    self._check_behaviors()
                self._train()
                self._save_checkpoints()  # First, since the last evaluation or the export may hang.
                for run, callback in self._callbacks.items():
                    callback.on_end(run)
            except BaseException as error:
                if self._save_checkpoints():
                    error.add_note(f"A checkpoint is saved in {self._job.folder.path}.")
                raise
        return list(self._callbacks)

    def _train(self) -> None:
        """Goes on until every behaviour has had its steps, or the user stops the run."""
        environment, cluster, self_play = self._job.environment, self._job.cluster, self._self_play
        runs, opponents = self._runs, self_play.opponents
        update: Callable[[BehaviorRun], dict[str, float]] = BehaviorRun.update
        all_steps = self._reset()
        if cluster.size > 1 and all_steps is not None:
            all_steps, update = self._start_on_all_workers(all_steps), self._update_on_all_workers
        while all_steps is not None:
            if not all_steps.keys() <= runs.keys():
                self._start(first_masks(all_steps))
            if environment.statistics and self._writes:
                self._add_statistics(environment.statistics)

            # Record the step, update when due, and call back.
            for name, steps in all_steps.items():
                run = runs.get(name)
                if name in opponents:
                    opponents[name].receive(steps)
                elif run and run.is_done:
                    run.play_on(steps)
                elif run:
                    callback = self._callbacks[run]
                    if episodes := run.record(steps):
                        callback.on_episodes_end(run, episodes)
                    if run.is_update_due and (metrics := update(run)):
                        callback.on_update(run, metrics)
                    callback.on_step(run)
            self_play.end_step(all_steps, environment.finished_games)
            if self._is_over():
                return
            if self._curriculum.wants_reset or self_play.wants_reset:
                all_steps = self._reset()
                continue

            # Act, and step the environment.
            actions = {}
            for name in all_steps:
                collector = opponents.get(name) or (runs[name].collector if name in runs else None)
                if collector and (action := collector.act()) is not None:
                    actions[name] = action
            all_steps = self._call(environment.step, actions)
        for stopped in self._callbacks:
            stopped.stop()

    def _add_statistics(self, statistics: Sequence[Statistic]) -> None:
        for run in self._callbacks:
            if not run.is_done:
                run.statistics.add(statistics)

    def _is_over(self) -> bool:
        is_over = True
        for run in self._callbacks:
            if self._stop.is_made:
                run.stop()
            is_over = is_over and run.is_done
        # A resumed run goes on until the behaviours that it had before have appeared again.
        return is_over and (self._stop.is_made or bool(self._runs and not self._earlier.awaited))

    def _reset(self) -> Mapping[str, Steps] | None:
        """Abandons the episodes under way, and starts new ones from a new seed."""
        self._curriculum.wants_reset = False
        self._self_play.abandon_episodes()
        for run in self._callbacks:
            run.collector.abandon_episodes()
        seed = self._episode_seed
        self._episode_seed = int(np.random.default_rng(seed).integers(2**30))
        return self._call(self._job.environment.reset, seed)

    def _call(self, method: Callable[[Any], Any], argument: Any) -> Mapping[str, Steps] | None:
        """The environment's next steps, or None if the user's request to stop has ended it."""
        try:
            return method(argument)
        except KeyboardInterrupt:
            # A second Ctrl-C, for an environment that hangs. No update is under way.
            self._stop.is_made = True
            return None
        except Exception as error:
            if self._stop.is_made:
                return None  # A terminal sends Ctrl-C to an environment's own processes too.
            if isinstance(error, EnvironmentDiedError):
                raise
            raise EnvironmentDiedError(
                f"The environment failed with {type(error).__name__}: {error}"
            ) from error

    def _save_checkpoints(self) -> bool:
        """Saves every behaviour, even if one fails. Returns whether this worker saved any."""
        runs = list(self._callbacks) if self._writes else []
        with self._stop.saving(), contextlib.ExitStack() as each_in_turn:
            for run in runs:
                each_in_turn.callback(run.save_checkpoint)
        return bool(runs)

    def _plan(self, name: str) -> BehaviorPlan:
        """How a behaviour is trained. Raises if that doesn't go with the behaviours before it."""
        if name not in self._plans:
            job, has_eval_env = self._job, self._job.record.eval_env is not None
            plan = BehaviorPlan.of(
                name, job.environment, job.settings, job.folder, self._custom, has_eval_env
            )
            if plan.settings.self_play and self._learns:
                plan.check_self_play(self._plans.values())
            if job.cluster.size > 1:
                workers.check_can_train(plan, self._plans.values())
            self._plans[name] = plan
        return self._plans[name]

    def _check_behaviors(self) -> None:
        """Finds faults before the first step, even those of a behaviour that acts only later."""
        plans = list(map(self._plan, self._job.environment.behaviors))
        self._earlier.await_only(plans)
        if self._learns:
            check_teams({x.name: x.behavior.team for x in plans if x.settings.self_play})

    def _start(self, masks: Mapping[str, Any]) -> None:
        """Starts the new behaviours among `masks`, which has an action mask or None for each."""
        job, new = self._job, dict[BehaviorRun, Callback]()
        names = [name for name in masks if name not in self._runs]
        if names and self._runs and job.cluster.size > 1:
            raise workers.late_behavior(names[0])
        by_run_name = {run.behavior: run for run in self._callbacks}
        for plan in map(self._plan, names):
            # Without learning there are no opponents, and each team plays the saved policy.
            run_name = plan.policy_name if self._learns else plan.name
            if run_name not in by_run_name:
                run = by_run_name[run_name] = self._new_run(run_name, plan, masks[plan.name])
                new[run] = self._callbacks_for(run, plan)
            self._runs[plan.name] = by_run_name[run_name]
        if job.cluster.size > 1:
            job.cluster.exchange(None, "the start")  # Raises if another worker can't start.
        if new and not self._callbacks and self._writes:
            # Only now is it certain that the run can start, and so may replace another.
            job.folder.claim(settings_as_yaml(job.settings), job.record, job.resume, job.force)
        for run, callback in new.items():
            self._callbacks[run] = callback
            callback.on_start(run)
        for name in names:
            if (run := self._runs[name]).window is not None and self._learns:
                self._self_play.add(name, self._plans[name].behavior.team, run, run.window)

    def _start_on_all_workers(self, all_steps: Mapping[str, Steps]) -> Mapping[str, Steps] | None:
        """Starts every behaviour at once, since workers must start them in the same order."""
        job = self._job
        masks, has_played = workers.find_behaviors(
            job.environment, all_steps, self._plan, job.cluster
        )
        self._start(masks)
        self._earlier.awaited.clear()
        return self._reset() if has_played else all_steps

    def _update_on_all_workers(self, run: BehaviorRun) -> dict[str, float]:
        return workers.update_together(run, list(self._callbacks), self._job.cluster)

    def _new_run(self, name: str, plan: BehaviorPlan, mask: Any) -> BehaviorRun:
        """Builds a behaviour's run, from the checkpoint that it starts at. Writes nothing."""
        job, (checkpoint, restore) = self._job, self._earlier.start_of(plan)
        header = workers.header_of_chief(plan.header(checkpoint), job.cluster)
        run = BehaviorRun(name, plan, mask, header, job.cluster)
        if self._learns:
            run.algorithm.require_memory()
        if checkpoint is not None:
            restore(run, checkpoint)
        if job.cluster.size > 1:
            workers.copy_chief(run, job.cluster)
        run.begin(job.settings.env_settings.seed, keeps_steps=self._learns)
        if self._writes:
            run.warn_if_it_may_not_learn()
        return run

    def _callbacks_for(self, run: BehaviorRun, plan: BehaviorPlan) -> Callback:
        """A run's callbacks. Each comes after those whose results it needs."""
        job, callbacks = self._job, CallbackList()
        add, evaluation = callbacks.members.append, run.settings.evaluation
        if job.settings.environment_parameters:
            self._curriculum.add_behavior(run, plan.is_only)
            add(self._curriculum)
        if self._writes and evaluation is not None:
            if self._evaluator is None:
                self._evaluator = Evaluator(
                    job.environment,
                    job.eval_environment,
                    self._runs,
                    job.settings.env_settings.seed,
                    self._stop,
                )
                self._resources.callback(self._evaluator.close)
                self._curriculum.add_environment(self._evaluator.environment)
            self._evaluator.check_spaces(plan.name)
            add(Evaluation(evaluation, self._evaluator, listener=callbacks))
        if self._writes:
            add(Checkpointing())
            add(self._resources.enter_context(contextlib.closing(Summaries())))
        if self._shows_progress and job.cluster.is_chief:
            add(self._resources.enter_context(contextlib.closing(Progress())))
        if self._writes and self._exports is not None:
            folder = self._exports / job.folder.path.name
            custom_model = None if plan.custom is None else run.model
            add(Export(folder, plan.behavior, self._has_several_policies, custom_model))
        if self._user_callbacks:
            add(UserCallbacks(self._user_callbacks))
        return callbacks

    def _has_several_policies(self) -> bool:
        return len(self._callbacks) + len(self._earlier.awaited) > 1
