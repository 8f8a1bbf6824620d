"""What a checkpoint holds: a header, and variables and replay steps as named arrays."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import optree
import pydantic

from tf_policy_dists.specs.names import leaves
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.networks.design import ModelNormalizers, NetworkDesign
from tf_policy_dists.training.networks.variable_names import Variables

FORMAT_VERSION = 3
Arrays = dict[str, np.ndarray]
# The group of the arrays that hold self-play's snapshots.
WINDOW = "window"


class SelfPlayCounters(pydantic.BaseModel):
    """What decides when one behaviour next takes a snapshot, swaps one, or changes its role.

    Attributes:
        saved_at: The behaviour's step count at its newest snapshot.
        learning_team: The team that is learning, whichever behaviours it has.
        team_changes: How often the learning team has changed.
        team_changed_at: The behaviour's step count at the last change.
        opponent_steps: Its steps as an opponent since the last swap.
    """

    saved_at: int = 0
    learning_team: int | None = None
    team_changes: int = 0
    team_changed_at: int = 0
    opponent_steps: int = 0


class SelfPlayState(SelfPlayCounters):
    """The counters, and the ratings of the latest policy and of each snapshot, oldest first."""

    elo: pydantic.FiniteFloat
    snapshot_elos: list[pydantic.FiniteFloat]


class Header(pydantic.BaseModel):
    """What a checkpoint knows beside its variables.

    Attributes:
        steps: The agent steps so far.
        returns: The returns of the latest training episodes.
        network_settings: The settings that shaped the networks.
        reward_signals: The signals in use, each with the settings that shaped its networks.
        design: The rules by which the networks were built.
        model_normalizers: What a user's own model, if there was one, was trained behind.
        is_unity: Whether the run trained in a Unity environment.
        is_evaluated: Whether the run keeps a best policy.
        lessons: The lesson that each parameter with a curriculum is in.
        mean_return: The evaluation's result, in the checkpoint of a best policy.
        self_play: The ratings and counters of a run with self-play.
    """

    model_config = pydantic.ConfigDict(frozen=True, ser_json_inf_nan="constants")

    format_version: int = FORMAT_VERSION
    trainer_type: str
    steps: int = 0
    returns: list[float] = []
    network_settings: dict[str, Any]
    reward_signals: dict[str, dict[str, Any]]
    design: NetworkDesign
    model_normalizers: ModelNormalizers
    is_unity: bool
    is_evaluated: bool = False
    lessons: dict[str, int] = {}
    mean_return: float | None = None
    self_play: SelfPlayState | None = None


def values_of(variables: Variables) -> Arrays:
    """The present value of each variable."""
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


def assign(variables: Variables, values: Mapping[str, np.ndarray]) -> None:
    """Sets each variable that has a value of its name."""
    for name in variables.keys() & values.keys():
        variables[name].assign(values[name])


def required(arrays: Mapping[str, np.ndarray], names: Collection[str]) -> list[np.ndarray]:
    """The stored arrays of these `names`. Raises `ValueError` if one is missing."""
    if missing := [name for name in names if name not in arrays]:
        raise ValueError(f"it has no array {missing[0]}")
    return [arrays[name] for name in names]


def replay_arrays(steps: Trajectory) -> Arrays:
    """The arrays of `steps`, under their names in a checkpoint. They are not copies."""
    return {_replay_name(path): array for path, array in leaves(steps._asdict())}


def with_earlier_steps(earlier: Arrays, steps: Trajectory) -> Trajectory:
    """`steps`, after the `replay_arrays` of those that the run collected before it was resumed."""
    # Both collectors numbered their episodes from 0.
    ids = earlier["replay/agent_ids"]
    earlier = earlier | {"replay/agent_ids": ids - ids.max() - 1}

    def join(path: tuple[Any, ...], later: np.ndarray) -> np.ndarray:
        parts = [earlier[_replay_name(path)], later]
        if parts[0].shape[1:] != later.shape[1:]:
            places = max(part.shape[1] for part in parts)
            parts = [_with_places(part, places) for part in parts]
        return np.concatenate(parts)

    arrays: Any = steps._asdict()
    return Trajectory(**optree.tree_map_with_path(join, arrays))


def _with_places(members: np.ndarray, places: int) -> np.ndarray:
    """Pads an array of `Members` to more places: `is_present` with False, others with a member."""
    padding = [(0, 0), (0, places - members.shape[1]), *[(0, 0)] * (members.ndim - 2)]
    is_flags = members.ndim == 2 and members.dtype == bool
    return np.pad(members, padding) if is_flags else np.pad(members, padding, "edge")


def _replay_name(path: Iterable[Any]) -> str:
    return "/".join(map(str, ("replay", *path)))
