"""The settings under `network_settings`."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from tf_policy_dists.training.settings.section import (
    Count,
    Integer,
    Section,
    StepCount,
    at_most,
    with_booleans,
    with_numbers,
)

MAX_HIDDEN_WEIGHTS = 10**9
_HEAD_FLAGS = (
    *("condition_sigma", "tanh_squash", "tanh_mean", "reparameterize", "learn_features"),
    *("project", "use_bias", "validate_args"),
)


def _checked_words(options: dict[str, Any]) -> dict[str, Any]:
    for key in _HEAD_FLAGS:
        if isinstance(options.get(key), str):
            raise ValueError(f"{key} must be true or false, not {options[key]!r}")
    words = {key: options.get(key) for key in ("family", "log_sigma_clip")}
    return options | {
        key: re.sub("[- ]", "_", word.lower())
        for key, word in words.items()
        if isinstance(word, str)
    }


# A head's options have no declared types, and Python would take any word, even "no", as true.
HeadOptions = Annotated[
    dict[str, Any],
    BeforeValidator(lambda given: with_numbers(with_booleans(given or {}))),
    AfterValidator(_checked_words),
]


def _as_keys(given: Any) -> Any:
    """One key may be given without a list."""
    return [given] if isinstance(given, str | int) else given or ()


def _as_one_key(given: Any) -> Any:
    """A key may also be given in a list of one, as for the settings that take several."""
    if isinstance(given, list | tuple) and len(given) > 1:
        raise ValueError(f"must name one observation, not {given!r:.100}")
    return next(iter(given), None) if isinstance(given, list | tuple) else given


# Sorted, so that a resumed run may list them in another order.
ObservationKeys = Annotated[
    tuple[str, ...], BeforeValidator(_as_keys), AfterValidator(lambda keys: tuple(sorted({*keys})))
]


class Memory(Section):
    place = "'network_settings: memory'"

    sequence_length: Count = 64
    memory_size: Annotated[Count, Field(multiple_of=2), at_most(16_384)] = 128


class NetworkSettings(Section):
    place = "'network_settings'"

    normalize: bool = False
    hidden_units: Annotated[Count, at_most(65_536)] = 128
    num_layers: Annotated[Integer, Field(ge=0), at_most(1000)] = 2
    vis_encode_type: Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"] = (
        "simple"
    )
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"
    memory: Memory | None = None
    deterministic: bool = False

    activation: Literal["swish", "tanh", "relu"] = "swish"
    head: HeadOptions = Field(default_factory=dict)
    seed_hold_steps: StepCount = 1
    # Unity says which sensors are goals or vary in length. For other environments, these do.
    goal_observations: ObservationKeys = ()
    variable_length_observations: ObservationKeys = ()
    # The variable-length observation whose entities are the actions.
    points_at: Annotated[str | None, BeforeValidator(_as_one_key)] = None

    @pydantic.model_validator(mode="after")
    def _check_observations(self) -> Self:
        if both := {*self.goal_observations} & {*self.variable_length_observations}:
            raise ValueError(
                f"the observation {min(both)!r} can't be both a goal and of variable length"
            )
        return self

    @pydantic.model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.hidden_units**2 * (self.num_layers - 1) > MAX_HIDDEN_WEIGHTS:
            raise ValueError(
                f"hidden_units ({self.hidden_units}) and num_layers ({self.num_layers}) must give "
                f"at most {MAX_HIDDEN_WEIGHTS:,} weights"
            )
        return self
