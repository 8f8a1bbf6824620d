"""Finds the checkpoint to start from, by `resume`, `initialize_from` or `init_path`."""

from __future__ import annotations

from collections.abc import Sequence

import keras

from tf_policy_dists.storage import local_path
from tf_policy_dists.training.checkpoints.files import (
    Checkpoint,
    final_checkpoint,
    find_checkpoint,
    furthest_checkpoint,
)
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.runs.behavior_plan import BehaviorPlan
from tf_policy_dists.training.runs.run_folder import RunFolder
from tf_policy_dists.training.settings.schema import Settings, without_team


class EarlierRuns:
    """Finds what a run starts from. Only the chief reads the disk.

    Attributes:
        awaited: The folders of a resumed run's behaviours that have yet to appear again.
        lessons: The lesson that each parameter of the curriculum had reached.
        turn: Self-play's learning team, or None, and how often that had changed.
        times_started: A count that grows with each resume.
    """

    def __init__(
        self, folder: RunFolder, settings: Settings, resume: bool, force: bool, cluster: Cluster
    ) -> None:
        self._folder, self._settings = folder, settings.checkpoint_settings
        self._resume, self._force, self._is_chief = resume, force, cluster.is_chief
        folders = folder.behavior_folders() if resume and cluster.is_chief else []
        self.awaited = set(folders)
        headers = [x.header for x in map(furthest_checkpoint, folders) if x]
        # Behaviours save at different times, and the furthest lesson and turn are the latest.
        self.lessons: dict[str, int] = {}
        for name, number in (lesson for header in headers for lesson in header.lessons.items()):
            self.lessons[name] = max(number, self.lessons.get(name, 0))
        turns = [
            (x.self_play.learning_team, x.self_play.team_changes) for x in headers if x.self_play
        ]
        turn = max(turns, key=lambda turn: turn[1], default=(None, 0))
        self.turn, self.times_started = cluster.from_chief(
            [turn, folder.times_started() if folders else 0], "the state of the run"
        )

    def await_only(self, plans: Sequence[BehaviorPlan]) -> None:
        """Call it with every behaviour that the environment has, so that no other is waited for.

        A user may have copied a behaviour's folder, and the copy looks like another behaviour.
        """
        for plan in plans:
            self._check_was_trained(plan)
        self.awaited &= {plan.folder for plan in plans}

    def start_of(self, plan: BehaviorPlan) -> tuple[Checkpoint | None, bool]:
        """The checkpoint that a behaviour starts from, if any, and whether it resumes there."""
        self._check_was_trained(plan)
        folder, learns = plan.folder, not self._settings.inference
        self.awaited.discard(folder)
        if not self._is_chief:
            return None, False
        if self._resume and learns and (checkpoint := furthest_checkpoint(folder)):
            return checkpoint, True
        checkpoint = (final_checkpoint(folder) if self._resume else None) or self._initial(plan)
        if not learns and checkpoint is None and not isinstance(plan.custom, keras.Model):
            remedy = "Add --resume or --initialize-from, or give `model`."
            if self._resume:
                remedy = f"{folder} has no checkpoint yet."
            raise ValueError(f"`inference` has no trained weights for {plan.name}. {remedy}")
        own_path = self._folder.path.resolve()
        if self._force and checkpoint and checkpoint.path.resolve().is_relative_to(own_path):
            raise ValueError(
                f"`force` would delete {checkpoint.path}, which this run starts from. Choose "
                "another run id."
            )
        return checkpoint, False

    def _check_was_trained(self, plan: BehaviorPlan) -> None:
        """Raises if the resumed run was trained on another environment, or `self_play` changed."""
        run, has_self_play = self._folder, plan.settings.self_play is not None
        if self.awaited and plan.folder not in self.awaited:
            other_name = plan.name if has_self_play else without_team(plan.name)
            if run.behavior_folder(other_name) in self.awaited:
                raise ValueError(
                    f"The run {run.path} trained {other_name!r} "
                    f"{'without' if has_self_play else 'with'} `self_play`. To change that, start "
                    "a new run with `initialize_from`."
                )
            if plan.is_only:
                raise ValueError(
                    f"The run {run.path} was not trained on {plan.policy_name!r}. Resume it with "
                    "the environment that it started with."
                )

    def _initial(self, plan: BehaviorPlan) -> Checkpoint | None:
        """The checkpoint that `init_path`, or else the run of `initialize_from`, has for `plan`."""
        if plan.settings.init_path is not None:
            if not (path := local_path(plan.settings.init_path)).is_dir():
                raise ValueError(
                    "`init_path` must be the folder of a run, a behaviour or a checkpoint of this "
                    f"trainer, such as results/RUN_ID. Received: {path}. ML-Agents' .pt files "
                    "can't be read; give a .keras file's model as `model`."
                )
            return find_checkpoint(path)
        if self._settings.initialize_from is None:
            return None
        other = RunFolder(self._folder.path.parent, self._settings.initialize_from)
        # The other run may have had self-play where this one hasn't, or the other way round.
        for name in (plan.policy_name, plan.name, without_team(plan.name)):
            if checkpoint := final_checkpoint(other.behavior_folder(name)):
                return checkpoint
        if plan.is_only and len(folders := other.behavior_folders()) == 1:
            return find_checkpoint(folders[0])
        raise FileNotFoundError(
            f"`initialize_from` names {other.path}, which has no checkpoint of this trainer for "
            f"{plan.policy_name!r}. Give the id of an earlier run in the same results folder, or "
            "set init_path."
        )
