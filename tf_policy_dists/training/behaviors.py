"""The behaviours of a run: each is set up, with its callbacks, when its first agent appears."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from tf_policy_dists.training.behavior_run import BehaviorRun
from tf_policy_dists.training.callbacks.curriculum import Curriculum
from tf_policy_dists.training.checkpoints.files import furthest_checkpoint
from tf_policy_dists.training.checkpoints.header import Header
from tf_policy_dists.training.envs.environment import Statistic, Steps
from tf_policy_dists.training.plan import BehaviorPlan, RunPlan
from tf_policy_dists.training.players import Learner
from tf_policy_dists.training.preparation import Preparation
from tf_policy_dists.training.self_play import SelfPlay, check_teams
from tf_policy_dists.training.settings.behavior import NO_EVALUATION
from tf_policy_dists.training.settings.file import settings_as_yaml
from tf_policy_dists.training.settings.schema import without_team


class Behaviors:
    """Starts each behaviour, and knows when all of them are done.

    Attributes:
        runs: The runs that have started, by name. Under self-play, "X?team=0" and "X?team=1" have
            one run, "X".
        learners: For each of the environment's behaviours that has started, what trains its run.
        self_play: Has the opponents that stand in for some of the learners.
    """

    def __init__(self, plan: RunPlan) -> None:
        self._plan, self._cluster = plan, plan.cluster
        self.runs: dict[str, BehaviorRun] = {}
        self.learners: dict[str, Learner] = {}
        self._learners_by_run: dict[str, Learner] = {}
        self._runs_by_behavior: dict[str, BehaviorRun] = {}
        self._plans: dict[str, BehaviorPlan] = {}
        self._is_stopped, self._writes = False, plan.cluster.is_chief and plan.learns
        # A resumed run goes on until the behaviours that it had before have appeared again.
        is_resumed_alone = plan.resume and plan.cluster.size == 1
        self._awaited = set(plan.folder.behavior_folders() if is_resumed_alone else ())

        headers = self._saved_headers()
        self._curriculum = Curriculum(plan.settings, _furthest_lessons(headers), plan.cluster)
        self._curriculum.add_environment(plan.environment)
        states = [header.self_play for header in headers if header.self_play]
        newest = max(states, key=lambda state: state.team_changes, default=None)
        self.self_play = SelfPlay(newest, plan.environment.has_fixed_behaviors)
        self._preparation = Preparation(
            plan, self._curriculum, self._runs_by_behavior, self._has_several_policies
        )
        if plan.environment.has_fixed_behaviors:
            self._check_fixed_behaviors()

    @property
    def wants_reset(self) -> bool:
        """Whether a new lesson or a team change asks for a reset."""
        return self._curriculum.wants_reset or self.self_play.wants_reset

    def start_new(self, all_steps: Mapping[str, Steps]) -> None:
        """Starts the behaviours whose agents decide for the first time in `all_steps`."""
        if all_steps.keys() <= self.learners.keys():
            return
        plan, run_names, new = self._plan, {}, dict[str, Learner]()
        for name, (deciding, _) in all_steps.items():
            if name not in self.learners and deciding and len(deciding.ids):
                own = self._plan_for(name)
                # Without learning there are no opponents, and each team plays the saved policy.
                run_name = run_names[name] = own.policy_name if plan.learns else name
                if run_name not in self.runs and run_name not in new:
                    self._stop_awaiting(own)
                    new[run_name] = self._preparation.learner(run_name, own, deciding.action_mask)
        if new and not self.runs and self._writes:
            # Only now is it certain that the run can start, and so may replace another.
            plan.folder.claim(settings_as_yaml(plan.settings), plan.record, plan.resume, plan.force)
        for run_name, learner in new.items():
            self.runs[run_name], self._learners_by_run[run_name] = learner.run, learner
            learner.callback.on_start(learner.run)
        for name, run_name in run_names.items():
            self.learners[name] = self._learners_by_run[run_name]
            run = self._runs_by_behavior[name] = self.runs[run_name]
            if run.window is not None and plan.learns:
                self.self_play.add(name, plan.environment.behaviors[name].team, run, run.window)

    def record(self, statistics: Sequence[Statistic]) -> None:
        """Adds the environment's statistics to each behaviour's next summary."""
        for run in self.runs.values():
            if self._writes and not run.is_done:
                run.statistics.add(statistics)

    def abandon_episodes(self) -> None:
        """Prepares for the reset that `wants_reset` asks for."""
        self._curriculum.wants_reset = False
        self.self_play.abandon_episodes()
        for run in self.runs.values():
            run.collector.abandon_episodes()

    def are_done(self) -> bool:
        for run in self.runs.values():
            if not run.is_done:
                return False
        return self._is_stopped or (bool(self.runs) and not self._awaited)

    def stop(self) -> None:
        """Stops every behaviour, and waits for no other to appear."""
        self._is_stopped = True
        for run in self.runs.values():
            run.stop()

    def end(self) -> None:
        for learner in self._learners_by_run.values():
            learner.callback.on_end(learner.run)

    def save_checkpoints(self) -> bool:
        """Saves every behaviour, even if one fails. Returns whether this worker saved any."""
        runs = list(self.runs.values()) if self._writes else []
        with self._plan.stop.saving(), contextlib.ExitStack() as each_in_turn:
            for run in runs:
                each_in_turn.callback(run.save_checkpoint)
        return bool(runs)

    def _saved_headers(self) -> list[Header]:
        """The header that each behaviour of a resumed run goes on from."""
        plan = self._plan
        folders = plan.folder.behavior_folders() if plan.resume and self._cluster.is_chief else ()
        checkpoints = (furthest_checkpoint(folder) for folder in folders)
        return [checkpoint.header for checkpoint in checkpoints if checkpoint]

    def _check_fixed_behaviors(self) -> None:
        """Finds faults before the first step, even those of a behaviour that acts only later."""
        behaviors = self._plan.environment.behaviors
        plans = list(map(self._plan_for, behaviors))
        if self._plan.learns:
            check_teams({x.name: behaviors[x.name].team for x in plans if x.settings.self_play})

    def _plan_for(self, name: str) -> BehaviorPlan:
        if name not in self._plans:
            own, behaviors = self._plan.for_behavior(name), self._plan.environment.behaviors
            if own.settings.self_play and self._plan.learns:
                self._check_self_play(own)
            if len(behaviors) > 1 and self._cluster.size > 1:
                raise ValueError(
                    f"Several workers can train only one behaviour, not {list(behaviors)}."
                )
            self._plans[name] = own
        return self._plans[name]

    def _check_self_play(self, own: BehaviorPlan) -> None:
        if self._cluster.size > 1:
            raise ValueError("`self_play` runs on one worker. Unset TF_CONFIG, and raise num_envs.")
        if own.settings.evaluation is not None:  # The settings alone were checked on loading.
            raise ValueError(f"`eval_env` {NO_EVALUATION}.")
        behaviors = self._plan.environment.behaviors
        for other in self._plans.values():
            if other.policy_name != own.policy_name:
                continue
            shared = f"Under `self_play`, {other.name!r} and {own.name!r} share one policy"
            if other.settings != own.settings:
                raise ValueError(
                    f"{shared}, but their settings differ. Give them one entry, "
                    f"{own.policy_name!r}."
                )
            for part in ("observation_space", "action_space", "sensor_types"):
                first, second = (getattr(behaviors[x.name], part) for x in (other, own))
                if first != second:
                    raise ValueError(
                        f"{shared}, but their {part} differs: {first} and {second}. Give the teams "
                        "different behaviour names."
                    )

    def _stop_awaiting(self, own: BehaviorPlan) -> None:
        run_folder, has_self_play = self._plan.folder, own.settings.self_play is not None
        folder = run_folder.behavior_folder(own.policy_name)
        if self._awaited and folder not in self._awaited:
            other_name = own.name if has_self_play else without_team(own.name)
            if run_folder.behavior_folder(other_name) in self._awaited:
                raise ValueError(
                    f"The run {run_folder.path} trained {other_name!r} "
                    f"{'without' if has_self_play else 'with'} `self_play`. To change that, start "
                    "a new run with `initialize_from`."
                )
            if own.is_only:
                raise ValueError(
                    f"The run {run_folder.path} was not trained on {own.policy_name!r}. Resume it "
                    "with the environment that it started with."
                )
        self._awaited.discard(folder)
        if self._plan.environment.has_fixed_behaviors:
            # Any other folder is a user's copy, and waiting for its behaviour would never end.
            names = (each.policy_name for each in self._plans.values())
            self._awaited &= set(map(run_folder.behavior_folder, names))

    def _has_several_policies(self) -> bool:
        return len(self.runs) + len(self._awaited) > 1


def _furthest_lessons(headers: Sequence[Header]) -> dict[str, int]:
    """The lessons of a resumed run. The behaviour that saved last has the furthest ones."""
    lessons = dict[str, int]()
    for header in headers:
        for name, number in header.lessons.items():
            lessons[name] = max(number, lessons.get(name, 0))
    return lessons
