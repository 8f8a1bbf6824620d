"""One behaviour's settings, and the table of trainer types."""

from __future__ import annotations

import logging
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, SerializeAsAny

from tf_policy_dists.training.settings.hyperparameters import (
    Hyperparameters,
    PocaHyperparameters,
    PpoHyperparameters,
    SacHyperparameters,
)
from tf_policy_dists.training.settings.networks import NetworkSettings
from tf_policy_dists.training.settings.rewards import (
    AnyRewardSignals,
    CloningSettings,
    RewardSignals,
)
from tf_policy_dists.training.settings.section import (
    Count,
    Fraction,
    Integer,
    Number,
    Section,
    StepCount,
    at_most,
    listed_spelling,
    none_if_off,
)

logger = logging.getLogger(__name__)

NO_EVALUATION = (
    "can't be combined with `self_play`: a return against itself doesn't show which policy is "
    "best. Remove it, and run `tf-policy-dists evaluate` on the export"
)


class SelfPlaySettings(Section):
    place = "'self_play'"

    save_steps: StepCount = 20_000
    team_change: StepCount | None = None
    swap_steps: StepCount = 2000
    window: StepCount = 10
    play_against_latest_model_ratio: Fraction = 0.5
    initial_elo: Number = 1200.0

    @property
    def team_change_steps(self) -> int:
        """`team_change`, which by default is five times `save_steps`."""
        return self.team_change or 5 * self.save_steps


class EvaluationSettings(Section):
    place = "'evaluation'"

    interval: StepCount = 10_000
    episodes: Annotated[Count, at_most(100_000)] = 10
    stop_at_return: Number | None = None


class BehaviorSettings(Section):
    """How to train one behaviour. Each trainer type has a subclass, with its hyperparameters."""

    place = "'default_settings' or a behaviour in 'behaviors'"
    ignored = ("threaded", "framework")

    trainer_type: str
    hyperparameters: Hyperparameters
    network_settings: NetworkSettings = NetworkSettings()
    reward_signals: AnyRewardSignals = RewardSignals()
    behavioral_cloning: Annotated[CloningSettings | None, BeforeValidator(none_if_off)] = None
    max_steps: StepCount = 500000
    time_horizon: StepCount = 64
    summary_freq: StepCount = 50000
    checkpoint_interval: StepCount = 500000
    keep_checkpoints: Annotated[Integer, at_most(10**18)] = 5  # 0 or less keeps them all.
    even_checkpoints: bool = False
    init_path: str | None = None
    self_play: Annotated[SelfPlaySettings | None, BeforeValidator(none_if_off)] = None

    evaluation: EvaluationSettings | None = None
    jit_compile: bool = True

    @classmethod
    def hyperparameters_class(cls) -> type[Hyperparameters]:
        """The class of this trainer type's `hyperparameters`."""
        return cls.model_fields["hyperparameters"].annotation  # type: ignore[return-value]

    def implied_values(self) -> dict[str, Any]:
        """The values that follow from other keys, in the layout of a file.

        ML-Agents works these out for `default_settings` before a behaviour inherits from it.
        """
        signals: dict[str, Any] = {name: {} for name in self.reward_signals.in_use}
        for name, signal in self.reward_signals.in_use.items():
            if getattr(signal, "encoding_size", None):
                width = {"hidden_units": signal.network_settings.hidden_units}
                signals[name] = {"encoding_size": None, "network_settings": width}
        values = {
            "reward_signals": signals,
            "hyperparameters": self.hyperparameters.implied_values(),
        }
        if self.self_play:
            values["self_play"] = {"team_change": self.self_play.team_change_steps}
        return values

    @pydantic.model_validator(mode="after")
    def _check_sizes(self) -> Self:
        batch_size, buffer_size = self.hyperparameters.batch_size, self.hyperparameters.buffer_size
        if batch_size > buffer_size:
            raise ValueError(
                f"batch_size ({batch_size}) must not exceed buffer_size ({buffer_size}), or "
                "there is never a whole batch to learn from"
            )
        if self.even_checkpoints and self.keep_checkpoints < 1:
            raise ValueError("even_checkpoints needs keep_checkpoints to be at least 1")
        if self.self_play and self.evaluation:
            raise ValueError(f"`evaluation` {NO_EVALUATION}")
        memory = self.network_settings.memory
        if memory and memory.sequence_length > batch_size:
            raise ValueError(
                f"sequence_length ({memory.sequence_length}) must not exceed "
                f"batch_size ({batch_size})"
            )
        return self


class PpoSettings(BehaviorSettings):
    trainer_type: Literal["ppo"] = "ppo"
    hyperparameters: PpoHyperparameters = PpoHyperparameters()


class SacSettings(BehaviorSettings):
    trainer_type: Literal["sac"] = "sac"
    hyperparameters: SacHyperparameters = SacHyperparameters()

    @pydantic.model_validator(mode="after")
    def _report_time_horizon(self) -> Self:
        # A run's record of its settings has every key, so the default gets no notice.
        if self.time_horizon != BehaviorSettings.model_fields["time_horizon"].default:
            logger.warning(
                "The setting 'time_horizon' has no effect on SAC, which stores each step at once."
            )
        return self


class PocaSettings(BehaviorSettings):
    trainer_type: Literal["poca"] = "poca"
    hyperparameters: PocaHyperparameters = PocaHyperparameters()


TRAINER_TYPES: dict[str, type[BehaviorSettings]] = {
    "ppo": PpoSettings,
    "sac": SacSettings,
    "poca": PocaSettings,
}


def register_trainer_type(name: str, hyperparameters: type[Hyperparameters]) -> None:
    """Lets settings say `trainer_type: name`, with these keys under `hyperparameters`."""
    TRAINER_TYPES[name] = pydantic.create_model(
        f"{name.title()}Settings",
        __base__=BehaviorSettings,
        trainer_type=(Literal[name], name),  # type: ignore[arg-type]
        hyperparameters=(hyperparameters, Field(default_factory=dict, validate_default=True)),
    )


def settings_class(given: Any) -> type[BehaviorSettings]:
    """The class for the `trainer_type` that a behaviour's block of keys names."""
    trainer_type = given.get("trainer_type", "ppo") if isinstance(given, Mapping) else "ppo"
    trainer_type = listed_spelling(trainer_type, TRAINER_TYPES)
    if isinstance(trainer_type, str) and trainer_type in TRAINER_TYPES:
        return TRAINER_TYPES[trainer_type]
    known = " or ".join(map(repr, TRAINER_TYPES))
    raise ValueError(
        f"trainer_type must be {known}, not {reprlib.repr(trainer_type)}. For an algorithm of "
        "your own, first run the code that calls `register_algorithm`"
    )


def _validate_by_trainer_type(given: Any) -> Any:
    is_validated = isinstance(given, BehaviorSettings)
    return given if is_validated else settings_class(given).model_validate(given)


AnyBehaviorSettings = Annotated[
    SerializeAsAny[BehaviorSettings], BeforeValidator(_validate_by_trainer_type)
]
