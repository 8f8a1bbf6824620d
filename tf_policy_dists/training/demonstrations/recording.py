"""An expert's steps as arrays, whatever file they came from."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import optree

# Demonstrations are held in memory. This is about 100,000 colour images of 84 x 84 pixels.
MAX_BYTES = 8 * 2**30


@dataclasses.dataclass(frozen=True)
class Recording:
    """T steps, episode after episode. Every array has one row per step.

    Attributes:
        source: The file or folder, for errors.
        observation_space, action_space: The spaces of one step.
        observations: What the expert saw, nested like the space.
        actions: What the expert did on seeing it, nested like the space.
        action_mask: True or 1 where an action was allowed, or None if no mask was recorded.
        ends_episode: True at the last step of an episode.
        terminated: True at the last step of an episode that no time limit cut short.
        starts_sequence: True where a step doesn't follow from the row before: at the start of an
            episode, and at the start of a file.
        is_normalized: Whether a wrapper rescaled the observations, by statistics that are lost.
    """

    source: Path
    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    observations: Any
    actions: Any
    action_mask: Any
    ends_episode: np.ndarray
    terminated: np.ndarray
    starts_sequence: np.ndarray
    is_normalized: bool = False

    @property
    def size(self) -> int:
        """The number of steps, T."""
        return len(self.ends_episode)


def refusal(source: Path, reason: str) -> ValueError:
    """The error for demonstrations that can't be used. `reason` continues the sentence."""
    return ValueError(f"The demonstrations in {source} {reason}")


def check_size(source: Path, byte_count: int) -> None:
    """Raises if that many bytes of demonstrations are too many to hold."""
    if byte_count > MAX_BYTES:
        raise refusal(
            source,
            f"need {byte_count / 2**30:.1f} GiB of memory or more, and the limit is "
            f"{MAX_BYTES // 2**30} GiB. Use fewer episodes.",
        )


def join(source: Path, recordings: Sequence[Recording]) -> Recording:
    """The steps of `recordings`, which must have the same spaces, one after another."""
    first = recordings[0]
    spaces = (first.observation_space, first.action_space)
    for other in recordings[1:]:
        if (other_spaces := (other.observation_space, other.action_space)) != spaces:
            raise refusal(
                other.source,
                f"have the observation and action spaces {other_spaces}, but {first.source.name} "
                f"has {spaces}. Give each behaviour's files a folder of their own.",
            )
    flags = ("ends_episode", "terminated", "starts_sequence")
    arrays: dict[str, Any] = {
        name: optree.tree_map(_concatenated, *(getattr(each, name) for each in recordings))
        for name in ("observations", "actions", "action_mask", *flags)
    }
    return Recording(source, *spaces, **arrays)


def _concatenated(*arrays: np.ndarray) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
