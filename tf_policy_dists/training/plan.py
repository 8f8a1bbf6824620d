"""What the user asked of a run, and what that means for each of the environment's behaviours."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tf_policy_dists.training.callbacks.callback import Callback
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.envs.environment import Environment
from tf_policy_dists.training.interrupts import StopRequest
from tf_policy_dists.training.run_folder import RunFolder
from tf_policy_dists.training.run_record import RunRecord
from tf_policy_dists.training.settings import schema
from tf_policy_dists.training.settings.behavior import BehaviorSettings, Evaluation


class BehaviorPlan(NamedTuple):
    """How one of the environment's behaviours is trained.

    Attributes:
        name: Its name in the environment.
        policy_name: The name of its folder and its export. Under self-play the teams share a
            policy, so this leaves out the "?team=N".
        is_only: Whether the run has no other policy.
    """

    name: str
    policy_name: str
    settings: BehaviorSettings
    is_only: bool


@dataclasses.dataclass(frozen=True)
class RunPlan:
    """What the user asked of a run. See `train`.

    Attributes:
        custom: The user's model or head, or a dict of them by behaviour name.
        export_folder: Where this run's exports go, or None for no export.
        resources: Closes what is opened for the run, when it ends.
    """

    settings: schema.Settings
    environment: Environment
    eval_environment: Environment | None
    custom: Any
    folder: RunFolder
    record: RunRecord
    resume: bool
    force: bool
    export_folder: Path | None
    callbacks: Sequence[Callback]
    shows_progress: bool
    cluster: Cluster
    stop: StopRequest
    resources: contextlib.ExitStack

    @property
    def learns(self) -> bool:
        return not self.settings.checkpoint_settings.inference

    def for_behavior(self, name: str) -> BehaviorPlan:
        """The plan for a behaviour, given the others that the environment has so far."""
        names, all_settings = self.environment.behaviors, self.settings
        entries = [all_settings.default_settings, *all_settings.behaviors.values()]
        may_share = any(entry and entry.self_play for entry in entries)
        count = len(set(map(schema.without_team, names)) if may_share else names)
        # If behaviours may appear later, default settings suggest that an entry is meant for one.
        is_only = count == 1 and (
            self.environment.has_fixed_behaviors or all_settings.default_settings is None
        )
        settings = all_settings.for_behavior(name, is_only)
        if self.eval_environment is not None and settings.evaluation is None:
            settings = settings.model_copy(update={"evaluation": Evaluation()})
        if settings.self_play is None:
            return BehaviorPlan(name, name, settings, is_only and len(names) == 1)
        return BehaviorPlan(name, schema.without_team(name), settings, is_only)
