"""The settings of the environment: its copies, its engine and its agents."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from tf_policy_dists.training.settings.section import (
    Count,
    Integer,
    Positive,
    Section,
    at_most,
    with_booleans,
)

MAX_SUBPROCESSES = 512
LAST_PORT = 65_535
LONGEST_TIMEOUT = 7 * 24 * 3600
MAX_TIME_SCALE = 10**6

FrameRate = Annotated[Integer, Field(ge=-1), at_most(10**6)]


class EnvSettings(Section):
    place = "'env_settings'"
    ignored = (
        "env_path",
        "max_lifetime_restarts",
        "restarts_rate_limit_n",
        "restarts_rate_limit_period_s",
    )

    num_envs: Annotated[Count, at_most(16_384)] = 1
    seed: Annotated[Integer, Field(ge=-1, lt=2**32)] = -1
    env_args: Annotated[tuple[str, ...], BeforeValidator(lambda given: given or ())] = ()
    base_port: Annotated[Count, at_most(LAST_PORT)] = 5005
    num_areas: Annotated[Count, at_most(10**6)] = 1
    timeout_wait: Annotated[Positive, at_most(LONGEST_TIMEOUT)] = 60

    subprocesses: bool = False

    @pydantic.model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.subprocesses and self.num_envs > MAX_SUBPROCESSES:
            raise ValueError(
                f"with subprocesses, num_envs must be at most {MAX_SUBPROCESSES}, "
                f"but is {self.num_envs}"
            )
        return self

    def changed_game_keys(self) -> list[str]:
        """The keys that only a Unity game uses, and that differ from their defaults."""
        keys = {"env_args", "base_port", "num_areas", "timeout_wait"}
        return list(self.model_dump(include=keys, exclude_defaults=True))


class EngineSettings(Section):
    place = "'engine_settings'"

    width: Annotated[Count, at_most(16_384)] = 84
    height: Annotated[Count, at_most(16_384)] = 84
    quality_level: Annotated[Integer, Field(ge=0), at_most(1000)] = 5
    time_scale: Annotated[Positive, at_most(MAX_TIME_SCALE)] = 20
    target_frame_rate: FrameRate = -1
    capture_frame_rate: FrameRate = 60
    no_graphics: bool = False
    no_graphics_monitor: bool = False

    def changed_game_keys(self) -> list[str]:
        """The keys that differ from their defaults."""
        return list(self.model_dump(exclude_defaults=True))


def _plain_name(name: str) -> str:
    if not name or "?team=" in name:
        raise ValueError(f"must be a plain name, but is {name!r}. Give a team as `team`")
    return name


def _false_if_off(given: Any) -> Any:
    return False if with_booleans(given) is False else given


class AgentEntry(Section):
    """Where some of a game's agents belong. None keeps the default, and `group: false` is none."""

    place = "an agent in 'agents'"

    behavior: Annotated[str, AfterValidator(_plain_name)] | None = None
    team: Annotated[Integer, Field(ge=0), at_most(10**6)] | None = None
    group: Annotated[str | Literal[False] | None, BeforeValidator(_false_if_off)] = None


# By an agent's name, or by a pattern such as "red_*".
AgentEntries = Annotated[dict[str, AgentEntry], BeforeValidator(lambda given: given or {})]
