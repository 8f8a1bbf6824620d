"""Finds the action masks of a Gymnasium environment, and batches them for a head."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import optree
from gymnasium import Env, Space, spaces

from tf_policy_dists.masks.layouts import mask_layout
from tf_policy_dists.masks.parser import has_parts
from tf_policy_dists.spaces.description import describe_space
from tf_policy_dists.training.envs.gymnasium_api import stack

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"


class MaskSource(enum.Enum):
    """Where an environment gives its masks."""

    NONE = enum.auto()
    OBSERVATION = enum.auto()
    INFO = enum.auto()
    METHOD = enum.auto()


def find_mask_source(observation_space: Space, first_info: Mapping, has_method: bool) -> MaskSource:
    """Returns the first source that exists, given one copy's info from its first reset."""
    if isinstance(observation_space, spaces.Dict) and MASK_KEY in observation_space.spaces:
        return MaskSource.OBSERVATION
    if first_info.get(MASK_KEY) is not None:
        return MaskSource.INFO
    return MaskSource.METHOD if has_method else MaskSource.NONE


def without_mask(observation_space: Space) -> Space:
    """Returns the space of what the policy observes."""
    if find_mask_source(observation_space, {}, False) is MaskSource.NONE:
        return observation_space
    parts: Any = observation_space
    return spaces.Dict({key: part for key, part in parts.items() if key != MASK_KEY})


def refuse_late_mask(info: Any) -> None:
    """Raises if an environment that began without masks gives one in `info`."""
    if info.get(MASK_KEY) is not None:
        raise ValueError(
            f"The environment gave info[{MASK_KEY!r}] now, but not at its first reset. "
            "Give a mask with every step and reset."
        )


def copy_of_mask(mask: Any) -> Any:
    """Returns a mask as new arrays in dicts and tuples. It keeps its dtype, which has meaning."""
    if isinstance(mask, np.ndarray) and mask.dtype != object:
        return mask.copy()
    if isinstance(mask, Mapping):
        return {key: copy_of_mask(part) for key, part in mask.items()}
    if isinstance(mask, np.ndarray):
        mask = mask.tolist()
    if has_parts(mask):
        return tuple(map(copy_of_mask, mask))
    return None if mask is None else np.asarray(mask).copy()


def mask_of_method(env: Env) -> Any:
    """Returns a copy of the mask that one environment gives as `action_masks`."""
    method = env.get_wrapper_attr(MASK_METHOD)
    return copy_of_mask(method() if callable(method) else method)


class MaskBatcher:
    """Makes the `action_mask` of some agents out of the masks that their copies gave."""

    def __init__(self, action_space: Space, name: str) -> None:
        self._layout, self._name = mask_layout(describe_space(action_space)), name
        self._is_discrete = isinstance(action_space, spaces.Discrete)

    def for_ended(self, rows: Sequence[Any]) -> Any:
        """The last step of an episode needs no mask, and its mask may allow nothing."""
        return None if any(row is None for row in rows) else self.for_head(self._stacked(rows))

    def for_deciding(self, rows: Sequence[Any], ids: Iterable[Any]) -> Any:
        """`rows` has the mask of each agent in `ids`."""
        if lacking := [agent for agent, row in zip(ids, rows, strict=True) if row is None]:
            raise ValueError(
                f"{self._name} has action masks, but gave agent {lacking[0]} none. Give a mask "
                "with every step and reset."
            )
        return self.for_head(self._stacked(rows))

    def for_head(self, mask: Any) -> Any:
        """`mask` is a batch already."""
        if self._is_discrete and isinstance(mask, np.ndarray):
            return mask.reshape(len(mask), -1)
        return self._layout.with_bit_pairs(mask)

    def _stacked(self, rows: Sequence[Any]) -> Any:
        try:
            return stack(rows)
        except ValueError:
            shapes = {str(optree.tree_map(np.shape, row)) for row in rows}
            raise ValueError(
                f"The action masks of {self._name} must all have one layout, with a 0 or 1 for "
                f"each action. Received the shapes {sorted(shapes)}."
            ) from None
