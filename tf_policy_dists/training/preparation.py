"""Builds a behaviour's run and callbacks from the plan, without writing anything."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

import keras

from tf_policy_dists.training import assembly
from tf_policy_dists.training.behavior_run import BehaviorRun
from tf_policy_dists.training.callbacks.callback import Callback, CallbackList, UserCallbacks
from tf_policy_dists.training.callbacks.checkpointing import Checkpointing
from tf_policy_dists.training.callbacks.curriculum import Curriculum
from tf_policy_dists.training.callbacks.evaluation import (
    Evaluation,
    Evaluator,
    RestoreBest,
    check_same_spaces,
)
from tf_policy_dists.training.callbacks.export import Export
from tf_policy_dists.training.callbacks.progress import Progress
from tf_policy_dists.training.callbacks.summaries import Summaries
from tf_policy_dists.training.checkpoints.files import (
    Checkpoint,
    final_checkpoint,
    furthest_checkpoint,
)
from tf_policy_dists.training.envs.environment import Environment
from tf_policy_dists.training.plan import BehaviorPlan, RunPlan
from tf_policy_dists.training.players import Learner
from tf_policy_dists.training.run_folder import RunFolder
from tf_policy_dists.training.settings.schema import without_team

logger = logging.getLogger(__name__)


class Preparation:
    """Prepares the behaviours of one run.

    Args:
        plan: The run's plan.
        curriculum: The run's curriculum.
        runs: The run of each of the environment's behaviours that has started, for evaluations.
        has_several_policies: Says, at the end, whether each export needs its own folder.
    """

    def __init__(
        self,
        plan: RunPlan,
        curriculum: Curriculum,
        runs: Mapping[str, BehaviorRun],
        has_several_policies: Callable[[], bool],
    ) -> None:
        self._plan, self._curriculum, self._runs = plan, curriculum, runs
        self._has_several_policies = has_several_policies
        self._evaluator: Evaluator | None = None

    def learner(self, run_name: str, own: BehaviorPlan, mask: Any) -> Learner:
        """A run with its callbacks, from the checkpoint that it resumes or starts from, if any."""
        plan, cluster, settings = self._plan, self._plan.cluster, own.settings
        folder = plan.folder.behavior_folder(own.policy_name)
        resumed = initial = None
        if cluster.is_chief:
            resumed = furthest_checkpoint(folder) if plan.resume and plan.learns else None
            if resumed is None:
                played = final_checkpoint(folder) if plan.resume else None
                initial = played or self._initial_checkpoint(own)
        behavior, custom = plan.environment.behaviors[own.name], self._custom_for(own)
        if not plan.learns and initial is None and not isinstance(custom, keras.Model):
            remedy = "Add --resume or --initialize-from, or give `model`."
            if plan.resume:
                remedy = f"{folder} has no checkpoint yet."
            raise ValueError(f"`inference` has no trained weights for {run_name}. {remedy}")
        header = assembly.make_header(behavior, settings, custom, resumed or initial, cluster)
        algorithm = assembly.make_algorithm(behavior, settings, mask, custom, header, cluster)
        if plan.learns:
            algorithm.require_memory()
        run = BehaviorRun(run_name, algorithm, header, folder)
        callbacks = CallbackList()
        if plan.settings.environment_parameters:
            self._curriculum.add_behavior(run, own.is_only)
            callbacks.members.append(self._curriculum)
        if cluster.is_chief:
            callbacks.members += self._standard_callbacks(own, run, callbacks, custom is not None)
        if plan.callbacks:
            callbacks.members.append(UserCallbacks(plan.callbacks))
        if resumed is not None:
            run.resume_from(resumed)
        elif initial is not None:
            run.initialize_from(initial)
        run.begin(plan.settings.env_settings.seed)
        if resumed is not None or initial is not None:
            run.policy.record_training()
        run.collector.keeps_steps = plan.learns
        if plan.learns and cluster.is_chief:
            _warn_if_it_may_not_learn(run)
        return Learner(run, callbacks)

    def _initial_checkpoint(self, own: BehaviorPlan) -> Checkpoint | None:
        plan = self._plan
        run_id = plan.settings.checkpoint_settings.initialize_from
        other_run = None if run_id is None else RunFolder(plan.folder.path.parent, run_id)
        # The other run may have had self-play where this one hasn't, or the other way round.
        names = (own.policy_name, own.name, without_team(own.name))
        initial = assembly.initial_checkpoint(names, own.settings.init_path, other_run, own.is_only)
        if (
            plan.force
            and initial
            and initial.path.resolve().is_relative_to(plan.folder.path.resolve())
        ):
            raise ValueError(
                f"`force` would delete {initial.path}, which this run starts from. Choose another "
                "run id."
            )
        return initial

    def _custom_for(self, own: BehaviorPlan) -> Any:
        custom, names = self._plan.custom, list(self._plan.environment.behaviors)
        if isinstance(custom, Mapping):
            for name in (own.policy_name, without_team(own.policy_name)):
                if name in custom:
                    return custom[name]
            if unknown := sorted(custom.keys() - {*names, *map(without_team, names)}, key=str):
                raise ValueError(
                    f"`model` or `head` has no entry for {own.policy_name!r}, but has {unknown}, "
                    "which the environment hasn't shown. Correct the name or, for the standard "
                    f"network, add {{{own.policy_name!r}: None}}."
                )
            return None
        policies = set(map(without_team, names) if own.settings.self_play else names)
        if custom is not None and len(policies) > 1:
            raise ValueError(
                f"With the behaviours {names}, `model` or `head` must be a dict by name."
            )
        return custom

    def _standard_callbacks(
        self, own: BehaviorPlan, run: BehaviorRun, listener: Callback, is_custom: bool
    ) -> list[Callback]:
        """The chief's callbacks. Each comes after those whose results it needs."""
        plan, evaluation = self._plan, run.settings.evaluation
        progress = [Progress()] if plan.shows_progress else []
        if not plan.learns:
            return [plan.resources.enter_context(contextlib.closing(each)) for each in progress]
        callbacks: list[Callback] = []
        if evaluation is not None:
            callbacks.append(Evaluation(evaluation, self._evaluator_for(run.behavior), listener))
        callbacks.append(Checkpointing())
        callbacks.append(plan.resources.enter_context(contextlib.closing(Summaries())))
        callbacks += [plan.resources.enter_context(contextlib.closing(each)) for each in progress]
        if evaluation is not None:
            callbacks.append(RestoreBest())
        if plan.export_folder is not None:
            behavior = plan.environment.behaviors[own.name]
            custom_model = run.model if is_custom else None
            callbacks.append(
                Export(plan.export_folder, behavior, self._has_several_policies, custom_model)
            )
        return callbacks

    def _evaluator_for(self, name: str) -> Evaluator:
        plan = self._plan
        if plan.eval_environment is not None:
            check_same_spaces(name, plan.environment, plan.eval_environment)
        if self._evaluator is None:
            environment = plan.eval_environment or self._new_copy()
            self._curriculum.add_environment(environment)
            seed = plan.settings.env_settings.seed
            self._evaluator = Evaluator(environment, self._runs, seed, lambda: plan.stop.is_made)
        return self._evaluator

    def _new_copy(self) -> Environment:
        if (copy := self._plan.environment.new_copy()) is None:
            raise ValueError(
                "The setting `evaluation` needs an environment of its own, and `env` can't be "
                "copied. Pass `eval_env`, or give `env` as an id or a function."
            )
        return self._plan.resources.enter_context(contextlib.closing(copy))


def _warn_if_it_may_not_learn(run: BehaviorRun) -> None:
    if run.settings.network_settings.deterministic:
        logger.warning(
            "%s takes only greedy actions, so it won't explore. `deterministic` is meant for "
            "`inference`.",
            run.behavior,
        )
    max_steps, buffer_size = run.settings.max_steps, run.settings.hyperparameters.buffer_size
    fewest_steps = run.steps_until_update / run.algorithm.sequence_length  # Padding counts too.
    if run.steps >= max_steps:
        logger.warning(
            "%s has had its %d steps. To train it further, raise max_steps.",
            run.behavior,
            max_steps,
        )
    elif run.algorithm.is_on_policy and max_steps - run.steps < fewest_steps:
        logger.warning(
            "%s may not learn: its %d steps to go don't fill the buffer_size of %d.",
            *(run.behavior, max_steps - run.steps, buffer_size),
        )
    if (self_play := run.settings.self_play) and self_play.team_change_steps >= max_steps:
        logger.warning(
            "%s has all its %d steps before the first team_change, after %d, so its teams won't "
            "take turns to learn. Lower team_change.",
            *(run.behavior, max_steps, self_play.team_change_steps),
        )
