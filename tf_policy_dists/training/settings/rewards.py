"""The settings of what a behaviour learns from: reward signals and demonstrations."""

from __future__ import annotations

import difflib
import functools
import logging
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import BeforeValidator, Field, SerializeAsAny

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
_POLICY_KEYS = ("memory", "deterministic", "head", "seed_hold_steps", "points_at")

DemoPath = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda x: str(x) if hasattr(x, "__fspath__") else x)
]
StepCountOrZero = Annotated[Integer, Field(ge=0), at_most(10**18)]


class SignalSettings(Section):
    """The keys of every reward signal's block. A subclass adds keys, as for `Hyperparameters`."""

    # The block's key under `reward_signals`.
    signal_name: ClassVar[str]

    gamma: Fraction = 0.99
    strength: Number = 1.0


class ExtrinsicSettings(SignalSettings):
    signal_name, place = "extrinsic", "'reward_signals: extrinsic'"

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


class LearnedSignalSettings(SignalSettings):
    """The keys of every reward signal that has networks."""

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


class CuriositySettings(LearnedSignalSettings):
    signal_name, place = "curiosity", "'reward_signals: curiosity'"


class GailSettings(LearnedSignalSettings):
    signal_name, place = "gail", "'reward_signals: gail'"

    demo_path: DemoPath
    use_actions: bool = False
    use_vail: bool = False


class RndSettings(LearnedSignalSettings):
    signal_name, place = "rnd", "'reward_signals: rnd'"

    learning_rate: NonNegative = 1e-4


class RewardSignals(Section):
    """The signals that a file names, even with an empty block. With none, the extrinsic one.

    `false` in place of a block turns off a signal that would be inherited.
    """

    place = "'reward_signals'"

    extrinsic: ExtrinsicSettings | None = None
    curiosity: CuriositySettings | None = None
    gail: GailSettings | None = None
    rnd: RndSettings | None = None

    @property
    def in_use(self) -> dict[str, Any]:
        """The block of each signal that is on, in the order of the critic's outputs."""
        return {key: block for key, block in self if block is not None}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _turn_on_named_signals(cls, given: Any) -> Any:
        if not isinstance(given, Mapping | None):
            return given
        named, known = given or {"extrinsic": {}}, list(cls.model_fields)
        for key, block in named.items():
            # A misspelt or misplaced key gets the usual suggestion instead.
            is_block = isinstance(block, Mapping | None) and key != "network_settings"
            if is_block and not difflib.get_close_matches(str(key).lower(), map(str.lower, known)):
                names = ", ".join(cls.model_fields | ADDED_SIGNALS)
                raise ValueError(
                    f"unknown key {key!r:.100}. The signals are {names}. For one of your own, "
                    "first run the code that calls `register_reward_signal`"
                )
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


# The blocks of signals from outside the package.
ADDED_SIGNALS: dict[str, type[SignalSettings]] = {}


def register_signal_block(name: str, settings: type[SignalSettings]) -> None:
    """Lets `reward_signals` hold a block `name`, with the keys of `settings`."""
    if name in RewardSignals.model_fields:
        return
    if hasattr(RewardSignals, name):
        raise ValueError(f"The settings reserve the name {name!r}. Choose another.")
    ADDED_SIGNALS[name] = type(settings.__name__, (settings,), {"signal_name": name})


def _with_added_signals(given: Any) -> Any:
    names = sorted(ADDED_SIGNALS.keys() & given.keys()) if isinstance(given, Mapping) else []
    return _section_with(*map(ADDED_SIGNALS.get, names)).model_validate(given) if names else given


@functools.cache
def _section_with(*blocks: type[SignalSettings]) -> type[RewardSignals]:
    fields: Any = {block.signal_name: (block | None, None) for block in blocks}
    return pydantic.create_model("RewardSignals", __base__=RewardSignals, **fields)


AnyRewardSignals = Annotated[SerializeAsAny[RewardSignals], BeforeValidator(_with_added_signals)]


class CloningSettings(Section):
    place = "'behavioral_cloning'"

    demo_path: DemoPath
    steps: StepCountOrZero = 0
    strength: NonNegative = 1.0
    samples_per_update: StepCountOrZero = 0
    # None, or 0 as in ML-Agents, stands for the algorithm's own.
    num_epoch: Annotated[Integer, Field(ge=0), at_most(10_000)] | None = None
    batch_size: Annotated[Integer, Field(ge=0), at_most(10**7)] | None = None
