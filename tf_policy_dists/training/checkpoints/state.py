"""Moves a behaviour's variables and replay steps between memory and a checkpoint's arrays."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
import optree

from tf_policy_dists.specs.names import leaves
from tf_policy_dists.training.checkpoints import format_1
from tf_policy_dists.training.checkpoints.architecture import (
    Difference,
    differences,
    layer_differences,
)
from tf_policy_dists.training.checkpoints.files import Checkpoint
from tf_policy_dists.training.checkpoints.header import Header
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.networks.variable_names import Variables

Arrays = dict[str, np.ndarray]
# The group of the arrays that hold self-play's snapshots.
WINDOW = "window"


def values_of(variables: Variables) -> Arrays:
    """The present value of each variable."""
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


def assign(variables: Variables, values: Mapping[str, np.ndarray]) -> None:
    """Sets each variable that has a value of its name."""
    for name in variables.keys() & values.keys():
        variables[name].assign(values[name])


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


def replay_steps(
    checkpoint: Checkpoint, blank_trajectory: Callable[[int], Trajectory], reward_strength: float
) -> Trajectory | None:
    """The saved replay buffer, oldest step first, or None if the checkpoint has none."""
    # Formats 1 and 2 have it among the variables.
    arrays = checkpoint.replay_arrays() or checkpoint.arrays()
    try:
        if len(records := arrays.get("replay", np.zeros(0))):
            return format_1.replay_steps(records, blank_trajectory(len(records)), reward_strength)
        if "replay/rewards" not in arrays:
            return None
        steps = blank_trajectory(len(arrays["replay/rewards"]))
        for name, array in replay_arrays(steps).items():
            array[...] = arrays.pop(name)
    except (KeyError, ValueError) as error:
        raise checkpoint.damaged(error) from error
    return steps


class SavedState:
    """The arrays of a checkpoint of any format, for networks that should match it.

    Args:
        checkpoint: The checkpoint.
        variables: Every variable of the present run, by name.

    Attributes:
        arrays: Everything that the checkpoint holds, by name.
    """

    def __init__(self, checkpoint: Checkpoint, variables: Variables) -> None:
        self._checkpoint, self._variables = checkpoint, variables
        self.arrays = checkpoint.arrays()
        if checkpoint.header.format_version == 1:
            self._values = format_1.named_variables(self.arrays, variables)
        else:
            others = ("replay/", f"{WINDOW}/")
            self._values = {k: x for k, x in self.arrays.items() if not k.startswith(others)}
        if checkpoint.header.format_version < 3:
            # GAIL's judge of endings came with format 3. It starts from zeros, as in a new run.
            added = {name: x for name, x in variables.items() if "rewards/gail/ending/" in name}
            self._values |= values_of(added)

    def check_fits(
        self, header: Header, policy: keras.Model, is_wanted: Callable[[str], bool], remedy: str
    ) -> None:
        """Raises unless the present networks are those that were saved.

        Args:
            header: The present run's.
            policy: The present policy model.
            is_wanted: Says by name which variables are to be restored.
            remedy: The last sentence of the error.
        """
        saved_settings = self._checkpoint.header.network_settings
        found = itertools.chain(
            differences(saved_settings, header.network_settings, "network_settings"),
            layer_differences(self._checkpoint.policy_config(), policy),
            self._shape_differences(is_wanted),
        )
        if difference := next(found, None):
            raise mismatch(self._checkpoint, difference, remedy)

    def restore(self, is_wanted: Callable[[str], bool]) -> None:
        """Assigns the wanted variables."""
        assign(self._variables, {k: x for k, x in self._values.items() if is_wanted(k)})

    def _shape_differences(self, is_wanted: Callable[[str], bool]) -> Iterable[Difference]:
        saved = {name: value.shape for name, value in self._values.items()}
        present = {name: tuple(variable.shape) for name, variable in self._variables.items()}
        for name in filter(is_wanted, (*present, *saved)):
            if saved.get(name) != present.get(name):
                yield Difference(name, saved.get(name, "absent"), present.get(name, "absent"))


def mismatch(checkpoint: Checkpoint, difference: Difference, remedy: str) -> ValueError:
    """The error for a checkpoint of other networks."""
    saved, present = map(reprlib.repr, (difference.saved, difference.present))
    return ValueError(
        f"{checkpoint.path} doesn't fit this run: {difference.subject} is {saved} there and "
        f"{present} here. {remedy}"
    )
