"""The settings of what a behaviour learns from: reward signals and demonstrations."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator, Field

from tf_policy_dists.training.settings.networks import NetworkSettings
from tf_policy_dists.training.settings.section import (
    Count,
    Fraction,
    Integer,
    NonNegative,
    Number,
    Section,
    at_most,
    none_if_off,
    with_booleans,
)

logger = logging.getLogger(__name__)

# Keys of `network_settings` that mean something only for a policy.
_POLICY_KEYS = ("memory", "deterministic", "head", "seed_hold_steps")

DemoPath = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda x: str(x) if hasattr(x, "__fspath__") else x)
]
StepCountOrZero = Annotated[Integer, Field(ge=0), at_most(10**18)]


class ExtrinsicReward(Section):
    place = "'reward_signals: extrinsic'"

    gamma: Fraction = 0.99
    strength: Number = 1.0
    # ML-Agents writes this block into its record of a run, but never uses it.
    network_settings: None = Field(default=None, exclude=True)

    @pydantic.field_validator("network_settings", mode="before")
    @classmethod
    def _report_networks(cls, given: Any) -> None:
        defaults = NetworkSettings().model_dump()
        keys = with_booleans(given) if isinstance(given, Mapping) else {}
        if any(value != defaults.get(key) for key, value in keys.items()):
            logger.warning(
                "The extrinsic reward has no networks. Its 'network_settings' are ignored."
            )


class LearnedReward(Section):
    """The keys of every reward signal that has networks."""

    gamma: Fraction = 0.99
    strength: Number = 1.0
    learning_rate: NonNegative = 3e-4
    network_settings: NetworkSettings = NetworkSettings()
    # The older way to set the networks' hidden_units.
    encoding_size: Count | None = Field(default=None, exclude=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _apply_encoding_size(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or given.get("encoding_size") is None:
            return given
        if "network_settings" in given:
            logger.warning("Beside 'network_settings', the setting 'encoding_size' is ignored.")
            return given
        return {**given, "network_settings": {"hidden_units": given["encoding_size"]}}

    @pydantic.model_validator(mode="after")
    def _check_networks(self) -> Self:
        if not self.network_settings.num_layers:
            raise ValueError("a reward signal's network_settings need a num_layers of at least 1")
        for key in self.network_settings.model_dump(exclude_defaults=True).keys() & _POLICY_KEYS:
            logger.warning("In a reward signal's networks, the setting %r is ignored.", key)
        return self


class CuriosityReward(LearnedReward):
    place = "'reward_signals: curiosity'"


class GailReward(LearnedReward):
    place = "'reward_signals: gail'"

    demo_path: DemoPath
    use_actions: bool = False
    use_vail: bool = False


class RndReward(LearnedReward):
    place = "'reward_signals: rnd'"

    learning_rate: NonNegative = 1e-4


class RewardSignals(Section):
    """The signals that a file names, even with an empty block. With none, the extrinsic one.

    `false` in place of a block turns off a signal that would be inherited.
    """

    place = "'reward_signals'"

    extrinsic: ExtrinsicReward | None = None
    curiosity: CuriosityReward | None = None
    gail: GailReward | None = None
    rnd: RndReward | None = None

    @property
    def in_use(self) -> dict[str, Any]:
        """The block of each signal that is on, in the order of the critic's outputs."""
        return {key: block for key, block in self if block is not None}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _turn_on_named_signals(cls, given: Any) -> Any:
        if not isinstance(given, Mapping | None):
            return given
        named = given or {"extrinsic": {}}
        blocks: dict[str, Any] = {
            key: {} if block is None else block for key, block in named.items()
        }
        return {key: none_if_off(block) for key, block in blocks.items()}

    @pydantic.model_validator(mode="after")
    def _check_one_is_on(self) -> Self:
        if not self.in_use:
            raise ValueError("every signal is off, so there is nothing to learn from. Turn one on")
        return self

    @pydantic.model_serializer(mode="wrap")
    def _without_unused_signals(self, serialize: Any) -> dict[str, Any]:
        return {key: block for key, block in serialize(self).items() if block is not None}


class BehavioralCloning(Section):
    place = "'behavioral_cloning'"

    demo_path: DemoPath
    steps: StepCountOrZero = 0
    strength: NonNegative = 1.0
    samples_per_update: StepCountOrZero = 0
    # None, or 0 as in ML-Agents, stands for the algorithm's own.
    num_epoch: Annotated[Integer, Field(ge=0), at_most(10_000)] | None = None
    batch_size: Annotated[Integer, Field(ge=0), at_most(10**7)] | None = None


class RewardKeys(Section):
    """The keys that this module adds to a behaviour's settings."""

    reward_signals: RewardSignals = RewardSignals()
    behavioral_cloning: Annotated[BehavioralCloning | None, BeforeValidator(none_if_off)] = None
