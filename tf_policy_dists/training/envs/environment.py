"""The interface between the trainer and any kind of environment.

An environment reports each step by agent: some agents need an action, and some have ended their
episode. Arrays have one row per agent. Observations and actions are nested like their Gymnasium
space: a dict for `Dict`, and a tuple for `Tuple`.

    steps = environment.reset(seed)
    while training:
        actions = {name: act(each.deciding) for name, each in steps.items() if each.deciding}
        steps = environment.step(actions)
"""

from __future__ import annotations

import abc
import enum
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import gymnasium
    import keras
    import numpy as np

    from tf_policy_dists.specs.names import TreePath
    from tf_policy_dists.training.settings.environment import EngineSettings, EnvSettings
    from tf_policy_dists.training.settings.parameters import Sampler
    from tf_policy_dists.training.settings.schema import Settings

logger = logging.getLogger(__name__)


class EnvironmentDiedError(RuntimeError):
    """The environment can't continue. The message says why."""


class SensorType(enum.Enum):
    """A part of the observation that the standard network reads in a special way."""

    # Conditions the last hidden layer, if `goal_conditioning_type` is "hyper".
    GOAL = "goal"
    # A Box [N, F] of up to N entities, padded with rows of zeros. It is read by attention.
    VARIABLE_LENGTH = "variable_length"


@dataclass(frozen=True)
class Behavior:
    """A kind of agent. All agents of one behaviour share a policy and a team.

    Attributes:
        observation_space: One agent's observation, without its action mask.
        action_space: One agent's action.
        make_head: Builds the policy's head, given whether the algorithm is on-policy and, as
            keywords, the `head` options of the settings. By default it follows from `action_space`.
        write_extras: Writes further files after each export, given the policy and the version
            folder of that export.
        team: Which side the agents play for. Agents of one kind on two teams are two behaviours,
            named as in ML-Agents: "Striker?team=0" and "Striker?team=1".
        sensor_types: The type of each special part of the observation, by the keys that lead to it.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    make_head: Callable[..., keras.layers.Layer] | None = None
    write_extras: Callable[[keras.Model, Path], object] | None = None
    team: int = 0
    sensor_types: Mapping[TreePath, SensorType] = field(default_factory=dict)


class Agents(NamedTuple):
    """n agents of one behaviour, at one step.

    Attributes:
        ids: n integers. An agent keeps its id throughout an episode.
        observations: Arrays [n, ...].
        rewards: Floats [n], earned since each agent's last action. Ignored at the first step of
            an episode.
        action_mask: 1 or True means allowed. It is laid out as the head takes it: [n, N] for a
            discrete space, or nested like the action space, with None for parts without a mask.
            A behaviour's deciding agents have a mask at every step, or never. Ended agents may
            have None, which allows every action.
        truncated: Bools [n], for ended agents. True if the episode was cut short, so that the
            trainer bootstraps from the last observation. None means all False.
        infos: n dicts, for ended agents: the `info` of each episode's last step. None if the
            environment has no such thing.
        groups: n integers. Agents with the same number above 0 cooperate as a group, whose episode
            ends in the step that ends its last member's. None means that no agent is in a group.
        group_rewards: Floats [n], which each agent's group has earned since that agent's last
            action. The agent learns from the sum of both rewards, and under POCA from the other
            members' `rewards` too, but its return counts only its own. None means all 0.
        games: n integers: the game that each agent is in, as in `GameResult`. None if unknown.
        group_totals: Floats [n]: the sum so far of the rewards of all members of each agent's
            group, even of those that have left or have yet to act. An environment that gives them
            never reuses a group's number, so a newcomer may take over from the last member to
            leave. If None, a member's reward reaches its group when the member reports it.
    """

    ids: Sequence[int] | np.ndarray
    observations: Any
    rewards: np.ndarray
    action_mask: Any = None
    truncated: np.ndarray | None = None
    infos: Sequence[Mapping[str, Any]] | None = None
    groups: Sequence[int] | np.ndarray | None = None
    group_rewards: np.ndarray | None = None
    games: Sequence[int] | np.ndarray | None = None
    group_totals: np.ndarray | None = None


class Steps(NamedTuple):
    """One behaviour's part of a step. An id is in both parts if its next episode starts at once.

    Attributes:
        deciding: The agents that need an action, or None if there are none.
        ended: The agents whose episode ended, with their last observation, or None if there are
            none. An agent that ends without having acted is ignored.
    """

    deciding: Agents | None
    ended: Agents | None = None


class GameResult(NamedTuple):
    """How a game ended. The returns cover every agent that was in it, whether or not it acted.

    Attributes:
        game: How many games had started before this one, in any copy, since the last `reset`.
        returns: The mean return of each behaviour's agents.
        team_returns: The mean return of each team's agents.
        is_cut_short: Whether two or more teams were still playing when a time limit ended it.
    """

    game: int
    returns: Mapping[str, float]
    team_returns: Mapping[int, float]
    is_cut_short: bool


def take_rows(arrays: Any, rows: np.ndarray) -> Any:
    """Indexes the first axis of every array in a nest, such as a batch of observations."""
    import optree  # The command line imports this module, also in an install without optree.

    return optree.tree_map(lambda array: array.take(rows, axis=0), arrays)


def compare_returns(own: float, other: float) -> int:
    """1 if `own` wins against `other`, -1 if it loses, and 0 if only rounding parts them."""
    return 0 if math.isclose(own, other, abs_tol=1e-9) else 1 if own > other else -1


class Aggregation(enum.Enum):
    """How a summary combines the values of a statistic. A histogram also gives their mean."""

    AVERAGE = enum.auto()
    MOST_RECENT = enum.auto()
    SUM = enum.auto()
    HISTOGRAM = enum.auto()


class Statistic(NamedTuple):
    """A number that an environment reports for the summaries of every behaviour."""

    tag: str
    value: float
    aggregation: Aggregation


class Environment(abc.ABC):
    """A source of experience. The code that creates an environment also closes it.

    Arrays and infos may be overwritten by the next step, so the caller copies what it keeps. If
    `step` raises, the trainer saves a checkpoint and raises `EnvironmentDiedError` with the reason.

    Attributes:
        behaviors: The behaviours by name. A behaviour is here by the time that `reset` or `step`
            first reports it.
        has_fixed_behaviors: True if `behaviors` is complete from the start. Otherwise a new
            behaviour may appear at any step.
        is_unity: Whether ML-Agents' default settings and image encoders apply. The images are then
            exactly the observations with three axes: (height, width, channels).
        num_agents: How many agents there are, with the ids 0 to num_agents - 1. None if agents
            come and go.
        render_fps: The frame rate of a video made with `render`.
        statistics: What the environment reported during the latest `reset` or `step`.
        finished_games: The games that ended during the latest `reset` or `step`. None if the
            environment doesn't know which agents play together, or reports no `Agents.games`.
        made_with: What defines the problem, such as the arguments of its constructor, as texts by
            name. A resumed run must have the same.
    """

    behaviors: Mapping[str, Behavior]
    has_fixed_behaviors: bool = False
    is_unity: bool = False
    num_agents: int | None = None
    render_fps: float = 30
    statistics: Sequence[Statistic] = ()
    finished_games: Sequence[GameResult] | None = None
    made_with: Mapping[str, str] = {}

    @functools.cached_property
    def name(self) -> str:
        """The default run id. Unless a subclass sets it, it is the name of the class."""
        return type(self).__name__

    @abc.abstractmethod
    def reset(self, seed: int) -> Mapping[str, Steps]:
        """Starts new episodes, and returns their first step by behaviour name."""

    @abc.abstractmethod
    def step(self, actions: Mapping[str, Any]) -> Mapping[str, Steps]:
        """Takes one step, and returns it by behaviour name. An idle behaviour may be left out.

        Args:
            actions: For each behaviour that had deciding agents, their actions in the same order:
                arrays [n, ...], nested like the action space.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Releases the environment."""

    def configure(self, env_settings: EnvSettings, engine_settings: EngineSettings) -> None:
        """Called before the first `reset`, for an environment that launches a game."""
        if keys := [*env_settings.changed_game_keys(), *engine_settings.changed_game_keys()]:
            logger.warning(
                "The settings %s are for launching a Unity game, and have no effect on %s.",
                *(keys, self.name),
            )

    def map_agents(self, settings: Settings) -> None:
        """Called before `behaviors` is read, for a game that only names its agents."""
        if settings.agents:
            raise ValueError(
                f"The setting `agents` is for PettingZoo environments, and {self.name} is not one. "
                "Remove it."
            )

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        """Sets what later episodes draw each parameter from. The first call precedes `reset`."""
        raise ValueError(f"{self.name} takes no environment_parameters. Remove {list(samplers)}.")

    def new_copy(self) -> Environment | None:
        """Returns an independent environment to evaluate in, or None if none can be made."""
        return None

    def render(self) -> np.ndarray:
        """Returns a picture of the first agent's world, as uint8 [height, width, 3]."""
        raise ValueError(f"{self.name} can't be recorded: it doesn't render frames.")
