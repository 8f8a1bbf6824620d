"""Starts each behaviour when its first agent appears: its networks, checkpoint and callbacks."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tf_policy_dists.training.callbacks.callback import Callback, CallbackList, UserCallbacks
from tf_policy_dists.training.callbacks.curriculum import Curriculum
from tf_policy_dists.training.callbacks.evaluation import Evaluation, Evaluator
from tf_policy_dists.training.callbacks.progress import Progress
from tf_policy_dists.training.callbacks.saving import Checkpointing, Export
from tf_policy_dists.training.callbacks.summaries import Summaries
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.data.collector import Collector
from tf_policy_dists.training.envs.environment import Environment
from tf_policy_dists.training.run_record import RunRecord
from tf_policy_dists.training.runs import workers
from tf_policy_dists.training.runs.behavior_plan import BehaviorPlan
from tf_policy_dists.training.runs.behavior_run import BehaviorRun
from tf_policy_dists.training.runs.interrupts import StopRequest
from tf_policy_dists.training.runs.resuming import EarlierRuns
from tf_policy_dists.training.runs.run_folder import RunFolder
from tf_policy_dists.training.self_play.teams import SelfPlay, check_teams
from tf_policy_dists.training.settings.file import settings_as_yaml
from tf_policy_dists.training.settings.schema import Settings

logger = logging.getLogger(__name__)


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

    @property
    def learns(self) -> bool:
        return not self.settings.checkpoint_settings.inference

    @property
    def writes(self) -> bool:
        return self.learns and self.cluster.is_chief


class Options(NamedTuple):
    """The arguments of `train` for each behaviour. `custom` is its `model` or else its `head`."""

    custom: Any
    callbacks: Sequence[Callback]
    export_dir: Path | None
    progress: bool


class Behaviors:
    """The behaviours that have started, and all that they share.

    Args:
        job, options: The run.
        stop: The user's request to stop.
        resources: Closes what is opened here.

    Attributes:
        runs: The run of each policy.
        by_name: Those runs, by the names of the environment's behaviours. Under self-play, the
            teams of a symmetric game have different names but the same run.
        collectors: The collectors of the runs, by the same names.
        callbacks: The callbacks of each run.
        earlier: What a resumed run takes over.
    """

    def __init__(
        self, job: Job, options: Options, stop: StopRequest, resources: contextlib.ExitStack
    ) -> None:
        self._job, self._options, self._stop, self._resources = job, options, stop, resources
        self.runs: list[BehaviorRun] = []
        self.by_name: dict[str, BehaviorRun] = {}
        self.collectors: dict[str, Collector] = {}
        self.callbacks: dict[BehaviorRun, Callback] = {}
        self.earlier = EarlierRuns(job.folder, job.settings, job.resume, job.force, job.cluster)
        self.curriculum = Curriculum(job.settings, self.earlier.lessons, job.cluster)
        self.curriculum.add_environment(job.environment)
        self.self_play = SelfPlay(self.earlier.turn, job.cluster)
        self._plans: dict[str, BehaviorPlan] = {}
        self._evaluator: Evaluator | None = None

    def check_all(self) -> None:
        """Finds faults before the first step, even those of a behaviour that acts only later."""
        self.earlier.await_only(list(map(self._plan, self._job.environment.behaviors)))
        if self._job.learns:
            check_teams(self.teams())

    def teams(self) -> dict[str, int]:
        """The team of each behaviour with `self_play` that the environment has so far."""
        plans = map(self._plan, self._job.environment.behaviors)
        return {plan.name: plan.behavior.team for plan in plans if plan.settings.self_play}

    def start(self, masks: Mapping[str, Any]) -> None:
        """Starts the new behaviours among `masks`, which has an action mask or None for each."""
        job, by_run_name = self._job, {run.behavior: run for run in self.runs}
        plans = (self._plan(name) for name in masks if name not in self.by_name)
        new_runs, new_plans = [], []
        for plan in plans:
            if self.runs and job.cluster.size > 1:
                raise workers.late_behavior(plan.name)
            # Without learning there are no opponents, and each team plays the saved policy.
            run_name = plan.policy_name if job.learns else plan.name
            if (run := by_run_name.get(run_name)) is None:
                run = by_run_name[run_name] = self._new_run(run_name, plan, masks[plan.name])
                self.callbacks[run] = self._callbacks_for(run, plan)
                new_runs.append(run)
            self.by_name[plan.name], self.collectors[plan.name] = run, run.collector
            new_plans.append(plan)
        if new_runs and not self.runs:
            job.cluster.exchange(None, "the start")  # Raises if another worker can't start.
            if job.writes:
                # Only now is it certain that the run can start, and so may replace another.
                job.folder.claim(settings_as_yaml(job.settings), job.record, job.resume, job.force)
        for run in new_runs:
            self.runs.append(run)
            self.callbacks[run].on_start(run)
        for plan in new_plans:
            if (run := self.by_name[plan.name]).window is not None and job.learns:
                self.self_play.add(plan.name, plan.behavior.team, run, run.window)

    def start_together(self, masks: Mapping[str, Any]) -> bool:
        """Starts every behaviour, in one order on all workers. False if `masks` still lacks one."""
        by_policy = {self._plan(name).policy_name: mask for name, mask in masks.items()}
        plans, teams = list(map(self._plan, self._job.environment.behaviors)), self.teams()
        if not masks or len(teams) == 1 or any(x.policy_name not in by_policy for x in plans):
            return False
        topic = f"self-play among {sorted(teams)}" if teams else "one behaviour"
        self._job.cluster.exchange(None, topic)
        plans.sort(key=lambda plan: plan.behavior.team)  # The lowest team learns first.
        self.start({plan.name: by_policy[plan.policy_name] for plan in plans})
        self.earlier.awaited.clear()
        return True

    def stand_in(self, name: str, mask: Any) -> Collector:
        """What acts, with untrained weights, for a behaviour that can't start yet."""
        plan, cluster = self._plan(name), self._job.cluster
        return BehaviorRun(name, plan, plan.header(), mask, cluster, seed=0, learns=False).collector

    def _plan(self, name: str) -> BehaviorPlan:
        """How a behaviour is trained. Raises if that doesn't go with the behaviours before it."""
        if name not in self._plans:
            job, has_eval_env = self._job, self._job.record.eval_env is not None
            plan = BehaviorPlan.of(
                name, job.environment, job.settings, job.folder, self._options.custom, has_eval_env
            )
            if plan.settings.self_play and job.learns:
                plan.check_self_play(self._plans.values())
            if job.cluster.size > 1:
                workers.check_can_train(plan, self._plans.values())
            self._plans[name] = plan
        return self._plans[name]

    def _new_run(self, name: str, plan: BehaviorPlan, mask: Any) -> BehaviorRun:
        """Builds a behaviour's run, from the checkpoint that it starts at. Writes nothing."""
        job, (checkpoint, resumes) = self._job, self.earlier.start_of(plan)
        header = workers.header_of_chief(plan.header(checkpoint, resumes), job.cluster)
        seed = job.settings.env_settings.seed
        run = BehaviorRun(name, plan, header, mask, job.cluster, seed, job.learns)
        if checkpoint and resumes:
            run.resume_from(checkpoint)
        elif checkpoint:
            run.initialize_from(checkpoint)
        if job.cluster.size > 1:
            workers.copy_chief(run, job.cluster)
        if job.writes:
            _warn_if_it_may_not_learn(run)
        return run

    def _callbacks_for(self, run: BehaviorRun, plan: BehaviorPlan) -> Callback:
        """A run's callbacks. Each comes after those whose results it needs."""
        job, options, callbacks = self._job, self._options, CallbackList()
        add, evaluation = callbacks.members.append, run.settings.evaluation
        if job.settings.environment_parameters:
            self.curriculum.add_behavior(run, plan.is_only)
            add(self.curriculum)
        if job.writes and evaluation is not None:
            if self._evaluator is None:
                self._evaluator = Evaluator(
                    job.environment,
                    job.eval_environment,
                    self.by_name,
                    job.settings.env_settings.seed,
                    self._stop,
                )
                self._resources.callback(self._evaluator.close)
                self.curriculum.add_environment(self._evaluator.environment)
            self._evaluator.check_spaces(plan.name)
            add(Evaluation(evaluation, self._evaluator, listener=callbacks))
        if job.writes:
            add(Checkpointing())
            add(self._resources.enter_context(contextlib.closing(Summaries())))
        if options.progress and job.cluster.is_chief:
            add(self._resources.enter_context(contextlib.closing(Progress())))
        if job.writes and options.export_dir is not None:
            folder = options.export_dir / job.folder.path.name
            custom_model = None if plan.custom is None else run.model
            add(Export(folder, plan.behavior, self._has_several_policies, custom_model))
        if options.callbacks:
            add(UserCallbacks(options.callbacks))
        return callbacks

    def _has_several_policies(self) -> bool:
        return len(self.runs) + len(self.earlier.awaited) > 1


def _warn_if_it_may_not_learn(run: BehaviorRun) -> None:
    settings, name, steps_left = run.settings, run.behavior, run.settings.max_steps - run.steps
    if settings.network_settings.deterministic:
        logger.warning(
            "%s takes only greedy actions, so it won't explore. `deterministic` is meant for "
            "`inference`.",
            name,
        )
    # Padding counts towards an update, so a step may count as a whole sequence.
    needed = run.algorithm.steps_per_update - run.rollout_size
    if steps_left <= 0:
        logger.warning(
            "%s has had its %d steps. To train it further, raise max_steps.",
            *(name, settings.max_steps),
        )
    elif run.algorithm.is_on_policy and steps_left * run.algorithm.sequence_length < needed:
        logger.warning(
            "%s may not learn: its %d steps to go don't fill the buffer_size of %d.",
            *(name, steps_left, settings.hyperparameters.buffer_size),
        )
    if settings.self_play and settings.self_play.team_change_steps >= settings.max_steps:
        logger.warning(
            "%s has all its %d steps before the first team_change, after %d, so its teams "
            "won't take turns to learn. Lower team_change.",
            *(name, settings.max_steps, settings.self_play.team_change_steps),
        )
