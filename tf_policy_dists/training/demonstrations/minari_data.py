"""Reads Minari data sets that are already on disk."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import optree

from tf_policy_dists.extras import import_extra
from tf_policy_dists.specs.names import TreePath, leaves, tensor_name
from tf_policy_dists.training.demonstrations.recording import Recording, check_size, join, refusal
from tf_policy_dists.training.envs.action_masks import MASK_KEY
from tf_policy_dists.training.networks.policy_network import nested_spaces

logger = logging.getLogger(__name__)

_METADATA = "metadata.json"
_DATA_SET_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")
# What Minari, JSON and the storage libraries raise for files that are cut short or incomplete.
_READING_ERRORS = (OSError, ValueError, KeyError, TypeError, AssertionError, RuntimeError)


def find_data_set(path: Path) -> Path | None:
    """The folder with the files of the data set that `path` names, by its folder or its id."""
    if not path.exists() and _DATA_SET_ID.fullmatch(path.as_posix()):
        path = import_extra("minari.storage", "minari").get_dataset_path(path.as_posix())
    return next((x for x in (path / "data", path) if (x / _METADATA).is_file()), None)


def read_data_set(source: Path, folder: Path) -> Recording:
    """Every step of the data set in `folder`, which the user named `source`."""
    minari = import_extra("minari", "minari")
    try:
        data_set = _opened(minari, folder)
        spaces = data_set.observation_space, data_set.action_space
        observation, action = map(nested_spaces, spaces)
        parts = dict(leaves({"observation": observation, "action": action}))
        step_bytes = sum(
            math.prod(part.shape or ()) * np.dtype(part.dtype).itemsize for part in parts.values()
        )
    except _READING_ERRORS as error:
        raise _unreadable(source, error) from error
    check_size(source, data_set.total_steps * step_bytes)
    try:
        episodes = [_steps(source, spaces, episode) for episode in data_set if len(episode)]
        if not episodes:
            raise ValueError("it holds no step")
        recording = join(source, episodes)
        if recording.size != data_set.total_steps:
            raise ValueError(f"it has {recording.size} of its {data_set.total_steps} steps")
    except _READING_ERRORS as error:
        raise _unreadable(source, error) from error
    metadata = data_set.storage.metadata
    if metadata.get("jpeg_encoding", True):
        _warn_of_jpeg(source, parts)
    # The spec is JSON text, which names each wrapper of the recorded environment.
    is_normalized = '"NormalizeObservation"' in str(metadata.get("env_spec"))
    return dataclasses.replace(recording, is_normalized=is_normalized)


def _warn_of_jpeg(source: Path, parts: dict[TreePath, Any]) -> None:
    is_image = import_extra("minari.dataset.minari_storage", "minari").is_image_space
    if names := [tensor_name(path) for path, part in parts.items() if is_image(part)]:
        logger.warning(
            "Minari stored %s of %s as JPEG, which is lossy: the values differ from those that the "
            "expert saw, and codes such as the kinds of tiles are ruined. To keep them, record "
            "again with jpeg_encoding=False, which Minari 0.6 has.",
            *(names, source),
        )


def _opened(minari: Any, folder: Path) -> Any:
    metadata = json.loads((folder / _METADATA).read_bytes())
    if "observation_space" not in metadata or "action_space" not in metadata:
        # Minari would find them by importing and calling whatever the file names.
        raise ValueError(f"its {_METADATA} doesn't state both spaces")
    return minari.MinariDataset(folder)


def _unreadable(source: Path, error: Exception) -> ValueError:
    return refusal(
        source,
        f"can't be read as a Minari data set ({error}). If a file is cut short or damaged, copy "
        "the data set again.",
    )


def _steps(source: Path, spaces: tuple[Any, Any], episode: Any) -> Recording:
    """An episode has one observation more than it has actions, and so does its `info`."""
    count = len(episode)

    def first_rows(arrays: Any, expected: int) -> Any:
        # Minari gives text as a list of strings.
        arrays = optree.tree_map(np.asarray, arrays, is_leaf=lambda x: isinstance(x, list))
        if wrong := {len(array) for array in optree.tree_leaves(arrays)} - {expected}:
            raise ValueError(f"episode {episode.id} has {min(wrong)} rows where {expected} belong")
        return optree.tree_map(lambda array: array[:count], arrays)

    observations = first_rows(episode.observations, count + 1)
    if isinstance(observations, dict) and MASK_KEY in observations:
        mask = observations[MASK_KEY]
    else:
        mask = first_rows((episode.infos or {}).get(MASK_KEY), count + 1)
    return Recording(
        source,
        *spaces,
        observations=observations,
        actions=first_rows(episode.actions, count),
        action_mask=mask,
        ends_episode=first_rows(np.logical_or(episode.terminations, episode.truncations), count),
        terminated=first_rows(np.asarray(episode.terminations, bool), count),
        starts_sequence=np.arange(count) == 0,
    )
