"""A whole settings file: ML-Agents' keys and defaults, and a few of our own."""

from __future__ import annotations

import logging

from pydantic import Field

from tf_policy_dists.training.settings.behavior import (
    AnyBehaviorSettings,
    BehaviorSettings,
    PpoSettings,
)
from tf_policy_dists.training.settings.defaults import Defaults
from tf_policy_dists.training.settings.environment import AgentEntries, EngineSettings, EnvSettings
from tf_policy_dists.training.settings.parameters import EnvironmentParameters
from tf_policy_dists.training.settings.section import Section

logger = logging.getLogger(__name__)


def without_team(behavior: str) -> str:
    """A behaviour's name without its "?team=N"."""
    return behavior.partition("?team=")[0]


class CheckpointSettings(Section):
    place = "'checkpoint_settings'"
    # A file must never overwrite a run, so these count only as arguments of `train`.
    ignored = ("force", "resume", "load_model", "train_model")

    run_id: str | None = None
    results_dir: str = "results"
    initialize_from: str | None = None
    inference: bool = False


class Settings(Section):
    """A whole settings file."""

    ignored = ("torch_settings", "debug")

    defaults: Defaults = "mlagents"
    default_settings: AnyBehaviorSettings | None = None
    behaviors: dict[str, AnyBehaviorSettings] = Field(default_factory=dict)
    agents: AgentEntries = Field(default_factory=dict)
    env_settings: EnvSettings = EnvSettings()
    engine_settings: EngineSettings = EngineSettings()
    environment_parameters: EnvironmentParameters = Field(default_factory=dict)
    checkpoint_settings: CheckpointSettings = CheckpointSettings()

    def for_behavior(self, name: str, is_only_behavior: bool) -> BehaviorSettings:
        """Returns a behaviour's settings. With one behaviour and one entry, names may differ."""
        for key in (name, without_team(name)):
            if key in self.behaviors:
                return self.behaviors[key]
        if is_only_behavior and len(self.behaviors) == 1:
            ((key, settings),) = self.behaviors.items()
            logger.info("Training %r with the settings of %r.", name, key)
            return settings
        if self.default_settings is None and self.behaviors:
            raise ValueError(
                f"The settings have no entry for the behaviour {name!r}, only for "
                f"{list(self.behaviors)}. Add one under 'behaviors', or add 'default_settings'."
            )
        return self.default_settings or PpoSettings()
