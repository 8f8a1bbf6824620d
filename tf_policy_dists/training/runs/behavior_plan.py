"""Which settings, model and folder each of the environment's behaviours gets."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras

from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.training.checkpoints.architecture import (
    shaping_settings,
    shaping_signal_settings,
)
from tf_policy_dists.training.checkpoints.files import (
    Checkpoint,
)
from tf_policy_dists.training.checkpoints.state import Header
from tf_policy_dists.training.envs.environment import Behavior, Environment
from tf_policy_dists.training.networks.design import NetworkDesign
from tf_policy_dists.training.networks.user_model import choose_normalizers
from tf_policy_dists.training.runs.run_folder import RunFolder
from tf_policy_dists.training.settings.behavior import (
    NO_EVALUATION,
    BehaviorSettings,
    EvaluationSettings,
)
from tf_policy_dists.training.settings.schema import Settings, without_team


class BehaviorPlan(NamedTuple):
    """What the user's settings and arguments mean for one of the environment's behaviours.

    Attributes:
        name: Its name in the environment.
        policy_name: The name of its folder and its export. Under self-play the teams share a
            policy, so this leaves out the "?team=N".
        custom: The user's model or head for it, if any.
        is_only: Whether the run has no other policy.
    """

    name: str
    policy_name: str
    folder: Path
    behavior: Behavior
    settings: BehaviorSettings
    custom: keras.Model | PolicyHead | None
    is_only: bool
    is_unity: bool

    @classmethod
    def of(
        cls,
        name: str,
        environment: Environment,
        run_settings: Settings,
        run_folder: RunFolder,
        custom: Any,
        has_eval_env: bool,
    ) -> BehaviorPlan:
        """The plan for a behaviour, given the others that the environment has so far."""
        names, default = list(environment.behaviors), run_settings.default_settings
        may_share = any(x and x.self_play for x in (default, *run_settings.behaviors.values()))
        is_only = len(set(map(without_team, names)) if may_share else names) == 1
        # A lone entry may name a behaviour that hasn't appeared yet, so don't apply it to this
        # behaviour if `default_settings` exists.
        is_only &= environment.has_fixed_behaviors or default is None
        settings = run_settings.for_behavior(name, is_only)
        if has_eval_env and settings.evaluation is None:
            settings = settings.model_copy(update={"evaluation": EvaluationSettings()})
        policy_name = without_team(name) if settings.self_play else name
        policies = set(map(without_team, names) if settings.self_play else names)
        if isinstance(custom, Mapping):
            custom = _entry_for(policy_name, custom, names)
        elif custom is not None and len(policies) > 1:
            raise ValueError(
                f"With the behaviours {names}, `model` or `head` must be a dict by name."
            )
        is_only &= len(policies) == 1
        folder, behavior = run_folder.behavior_folder(policy_name), environment.behaviors[name]
        is_unity = environment.is_unity
        return cls(name, policy_name, folder, behavior, settings, custom, is_only, is_unity)

    def check_self_play(self, others: Iterable[BehaviorPlan]) -> None:
        """Raises unless this behaviour can share its policy with the same one on other teams."""
        if self.settings.evaluation is not None:  # The settings alone were checked on loading.
            raise ValueError(f"`eval_env` {NO_EVALUATION}.")
        for other in (x for x in others if x.policy_name == self.policy_name):
            shared = f"Under `self_play`, {other.name!r} and {self.name!r} share one policy"
            if other.settings != self.settings:
                raise ValueError(
                    f"{shared}, but their settings differ. Give them one entry, "
                    f"{self.policy_name!r}."
                )
            for part in ("observation_space", "action_space", "sensor_types"):
                first, second = getattr(other.behavior, part), getattr(self.behavior, part)
                if first != second:
                    raise ValueError(
                        f"{shared}, but their {part} differs: {first} and {second}. Give the teams "
                        "different behaviour names."
                    )

    def header(self, source: Checkpoint | None = None, resumes: bool = False) -> Header:
        """How the networks are built: as in `source`, if given. A resume also keeps its steps."""
        is_unity = self.is_unity
        if source is None:
            design, normalizers = NetworkDesign(for_unity=is_unity), choose_normalizers(self.custom)
        else:
            design, normalizers = source.header.design, source.header.model_normalizers
        return Header(
            trainer_type=self.settings.trainer_type,
            steps=source.header.steps if source and resumes else 0,
            network_settings=shaping_settings(self.settings.network_settings),
            reward_signals=shaping_signal_settings(self.settings.reward_signals),
            design=design,
            model_normalizers=normalizers,
            is_unity=is_unity,
            is_evaluated=self.settings.evaluation is not None,
        )


def _entry_for(policy_name: str, custom: Mapping[str, Any], behaviors: list[str]) -> Any:
    for name in (policy_name, without_team(policy_name)):
        if name in custom:
            return custom[name]
    if unknown := sorted(custom.keys() - {*behaviors, *map(without_team, behaviors)}, key=str):
        raise ValueError(
            f"`model` or `head` has no entry for {policy_name!r}, but has {unknown}, which the "
            "environment hasn't shown. Correct the name or, for the standard network, add "
            f"{{{policy_name!r}: None}}."
        )
    return None
