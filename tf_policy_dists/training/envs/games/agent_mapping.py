"""Decides the behaviour, team and group of each named agent of a game."""

from __future__ import annotations

import fnmatch
import itertools
import logging
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from tf_policy_dists.training.settings.behavior import BehaviorSettings
from tf_policy_dists.training.settings.environment import AgentEntry
from tf_policy_dists.training.settings.schema import Settings, without_team

logger = logging.getLogger(__name__)


class Role(NamedTuple):
    """Where an agent belongs.

    Attributes:
        group: Agents with the same value cooperate. None is no group.
        policy: Agents with the same name here act with one network. It is the behaviour's name,
            but under self-play all the teams of a behaviour share it.
    """

    behavior: str
    team: int
    group: Hashable
    policy: str


def default_behavior(agent: Hashable) -> str:
    """The agent's name without a trailing _N. Agents that are only numbered share one name."""
    return re.sub(r"(^|_)\d+$", "", str(agent)) or "agent"


def matching_keys(keys: Iterable[str], agent: Hashable) -> list[str]:
    """The names and patterns that match `agent`: shorter patterns first, and its own name last."""
    name = str(agent)
    matching = [key for key in keys if key == name or fnmatch.fnmatchcase(name, key)]
    return sorted(matching, key=lambda key: (key == name, len(key), key))


def check_names_match(
    keys: Iterable[str], agents: Sequence[Hashable], place: str, game: str
) -> None:
    """Raises if one of the names or patterns in `keys` matches no agent."""
    for key in keys:
        if not any(matching_keys([key], agent) for agent in agents):
            raise ValueError(
                f"{key!r} in {place} matches no agent of {game}, whose agents are "
                f"{list(map(str, agents))}. Give one of them, or a pattern such as 'red_*'."
            )


class AgentMapping:
    """Applies the setting `agents`, and the defaults for what it leaves out.

    Args:
        settings: The run's settings.
        agents: Every agent of the game, or None if that isn't known beforehand.
        game: The game's name, for errors.
    """

    def __init__(self, settings: Settings, agents: Sequence[Hashable] | None, game: str) -> None:
        self._settings, self._game = settings, game
        self._behaviors = {self._behavior(agent) for agent in agents or ()}
        # If the agents aren't known yet, a lone entry may name a behaviour that appears later. So
        # it isn't applied to another behaviour if `default_settings` exists.
        self._is_only = len(self._behaviors) == 1 if agents else settings.default_settings is None
        self._found_settings: dict[str, BehaviorSettings] = {}
        taken = {entry.team for entry in settings.agents.values()}
        self._free_teams = (team for team in itertools.count() if team not in taken)
        self._teams: dict[Hashable, int] = {}
        self._first_members: dict[Hashable, Role] = {}
        if agents is not None:
            self._check_names(agents)

    def role(self, agent: Hashable) -> Role:
        """Where `agent` belongs. Teams that no setting gives are numbered in the order of calls."""
        entry, behavior = self._entry(agent), self._behavior(agent)
        name, team = behavior, entry.team
        if team is None and self._settings_of(behavior).self_play is not None:
            # A group can't play against itself, so it is one team.
            team = self._own_team(("group", entry.group) if entry.group else ("agent", agent))
        if team is not None:
            name = f"{behavior}?team={team}"
        elif self._has_teams():
            team = self._own_team(("behavior", behavior))
        else:
            team = 0

        settings = self._settings_of(name)
        group: Hashable = entry.group or None
        if entry.group is None and settings.trainer_type == "poca":
            group = ("behavior", name)
        role = Role(name, team, group, behavior if settings.self_play else name)
        if entry.group:
            self._check_group(role, settings.trainer_type)
        return role

    def _check_group(self, role: Role, trainer_type: str) -> None:
        if trainer_type != "poca":
            raise ValueError(
                f"The setting `agents` has the group {role.group!r}, but {role.behavior} trains "
                f"with {trainer_type}, which ignores groups. Set `trainer_type: poca`, or remove "
                "`group`."
            )
        first = self._first_members.setdefault(role.group, role)
        if first.behavior != role.behavior:
            raise ValueError(
                f"The setting `agents` puts {first.behavior} and {role.behavior} in the group "
                f"{role.group!r}, but a group must have one behaviour and one team. Give its "
                "agents the same `behavior` and `team`, or make two groups."
            )

    def _entry(self, agent: Hashable) -> AgentEntry:
        """Joins the entries that match. The agent's name wins, and then the longer pattern."""
        entries = self._settings.agents
        joined: dict[str, Any] = {}
        for key in matching_keys(entries, agent):
            joined |= entries[key].model_dump(exclude_none=True)
        return AgentEntry(**joined)

    def _behavior(self, agent: Hashable) -> str:
        return self._entry(agent).behavior or default_behavior(agent)

    def _own_team(self, owner: Hashable) -> int:
        if owner not in self._teams:
            self._teams[owner] = next(self._free_teams)
        return self._teams[owner]

    def _has_teams(self) -> bool:
        has_self_play = any(self._settings_of(name).self_play for name in self._behaviors)
        return has_self_play or any(e.team is not None for e in self._settings.agents.values())

    def _settings_of(self, name: str) -> BehaviorSettings:
        """Before an agent's team is known, the entry of any team stands for its behaviour."""
        if name not in self._found_settings:
            listed = self._settings.behaviors
            of_teams = [key for key in listed if key.startswith(f"{name}?team=")]
            key = of_teams[0] if of_teams and name not in listed else name
            self._found_settings[name] = self._settings.for_behavior(key, self._is_only)
        return self._found_settings[name]

    def _check_names(self, agents: Sequence[Hashable]) -> None:
        check_names_match(self._settings.agents, agents, "the setting `agents`", self._game)
        listed = self._settings.behaviors
        unused = [key for key in listed if without_team(key) not in self._behaviors]
        # A lone entry applies to a lone behaviour, whatever their names.
        if unused and len(listed) + len(self._behaviors) > 2:
            logger.warning(
                "The settings for %s have no effect: the behaviours of %s are %s.",
                *(unused, self._game, sorted(self._behaviors)),
            )
