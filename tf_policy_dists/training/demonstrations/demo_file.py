"""Reads ML-Agents' .demo files.

A file holds length-prefixed protobuf messages: a header, padded to 33 bytes; the sizes of the
actions; and a record for each observation. A record marked `done` closes an episode.

Which action answers a record's observation depends on what wrote the file:

- Unity's recorder writes a record before the agent decides, so the answer is in the next record.
  On closing the file, the recorder appends a second copy of the header.
- A script that writes for ML-Agents' Python reader puts the answer in the same record, and appends
  nothing. Unity's own converted examples, such as Expert3DBall.demo, are of this kind.
"""

from __future__ import annotations

import io
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import message, proto
from gymnasium import spaces

from tf_policy_dists.training.demonstrations import demo_messages
from tf_policy_dists.training.demonstrations.demo_sensors import may_be_scrambled, read_sensor
from tf_policy_dists.training.demonstrations.recording import Recording, check_size, join, refusal

logger = logging.getLogger(__name__)

HEADER_BYTES = 33
_API_VERSIONS = (0, 1)
_REMEDY = "Copy the file again, or make a new recording."


class _Contents(NamedTuple):
    """The messages of one file."""

    path: Path
    continuous_size: int
    branches: tuple[int, ...]
    records: list[Any]
    is_from_unity: bool

    @property
    def decoded_bytes(self) -> int:
        sensors = self.records[0].agent.observations
        floats = sum(abs(math.prod(sensor.shape)) for sensor in sensors)
        return len(self.records) * (4 * floats + abs(sum(self.branches)))


def read_demo_files(source: Path, paths: Sequence[Path]) -> Recording:
    """The steps of all `paths`, which were found at `source`."""
    check_size(source, sum(path.stat().st_size for path in paths))
    files = [_parse(path) for path in paths]
    check_size(source, sum(contents.decoded_bytes for contents in files))
    recording = join(source, [_steps(contents) for contents in files])
    for contents in files:
        sensors = contents.records[0].agent.observations
        if shapes := [
            tuple(x.shape) for x in sensors if may_be_scrambled(x, contents.is_from_unity)
        ]:
            logger.warning(
                "%s has uncompressed images of shape %s, which may be scrambled: version 3 of the "
                "Unity package declares the channels first, but writes them last. The file doesn't "
                "say which version wrote it, so they are read as declared, as ML-Agents reads "
                "them. Set the sensor's Compression to PNG, and record again.",
                *(contents.path, shapes),
            )
            break
    return recording


def _parse(path: Path) -> _Contents:
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise refusal(path, "are only a Git LFS pointer. Fetch the file with `git lfs pull`.")
    stream = io.BytesIO(data)

    def read(message_class: Any, place: str) -> Any:
        try:
            found = proto.parse_length_prefixed(message_class, stream)
        except (ValueError, OverflowError, message.DecodeError):
            found = None
        if found is None:
            fault = "cut short" if stream.tell() >= len(data) else "damaged"
            raise refusal(path, f"are {fault}, at {place}. {_REMEDY}")
        return found

    header = read(demo_messages.Header, "the header")
    header_bytes, count = data[1 : stream.tell()], header.record_count
    if header.api_version not in _API_VERSIONS:
        raise refusal(
            path, f"are of version {header.api_version}, but only {_API_VERSIONS} can be read."
        )
    stream.seek(HEADER_BYTES)
    brain = read(demo_messages.Brain, "the description of the actions")
    records = [read(demo_messages.Record, f"record {n + 1} of {count}") for n in range(count)]
    # As in ML-Agents, a header without a count stands for all the records that follow.
    while count < 1 and memoryview(data)[stream.tell() :] not in (b"", header_bytes):
        records.append(read(demo_messages.Record, f"record {len(records) + 1}"))
    if not records:
        raise refusal(path, "hold no steps: nothing was recorded. Make a new recording.")
    rest = stream.read()
    if rest not in (b"", header_bytes):
        fault = "cut short" if header_bytes.startswith(rest) else "damaged"
        raise refusal(path, f"are {fault}, after the last of {count} records. {_REMEDY}")
    is_from_unity = bool(rest) or _was_left_open(header, records[0])
    return _Contents(path, *_action_sizes(brain), records, is_from_unity)


def _was_left_open(header: Any, record: Any) -> bool:
    """Unity's recorder names the file and the sensors at once, but counts records on closing."""
    has_names = header.name and any(sensor.name for sensor in record.agent.observations)
    return header.record_count < 1 and bool(has_names)


def _action_sizes(brain: Any) -> tuple[int, tuple[int, ...]]:
    """The number of continuous actions, and the size of each discrete branch."""
    spec, old_sizes = brain.action_spec, tuple(brain.old_action_sizes)
    if spec.continuous_size or spec.branches:
        return spec.continuous_size, tuple(spec.branches)
    return (sum(old_sizes[:1]), ()) if brain.old_is_continuous else (0, old_sizes)


def _steps(contents: _Contents) -> Recording:
    """A step is a record that isn't `done`, with the record that follows it.

    In the earliest files, a `done` record holds the next episode's first observation, so that one
    step is lost.
    """
    records = contents.records
    done = np.array([record.agent.done for record in records])
    is_truncated = np.array([record.agent.is_truncated for record in records])
    rows = np.flatnonzero(~done[:-1])
    if not len(rows):
        raise refusal(contents.path, "hold no whole step. Make a longer recording.")
    agents = [records[row].agent for row in rows]
    try:
        observation_space, observations = _observations(agents, contents.is_from_unity)
        action_space, actions = _actions(
            [records[row].action for row in rows + contents.is_from_unity], contents
        )
        mask = _allowed_actions(agents, contents)
    except ValueError as error:
        raise refusal(contents.path, f"are damaged: {error}. {_REMEDY}") from None
    return Recording(
        contents.path,
        observation_space,
        action_space,
        observations,
        actions,
        mask,
        ends_episode=done[rows + 1],
        terminated=(done & ~is_truncated)[rows + 1],
        starts_sequence=np.append(True, np.diff(rows) > 1),
    )


def _observations(agents: Sequence[Any], is_from_unity: bool) -> tuple[spaces.Space, Any]:
    """One sensor is a Box and several are a Tuple, as for a Unity environment."""
    if len({len(agent.observations) for agent in agents}) > 1:
        raise ValueError("the number of sensors changes")
    by_sensor = zip(*(agent.observations for agent in agents), strict=True)
    # Old versions of the Unity package record an empty vector for an agent that has only cameras.
    arrays = [x for sensor in by_sensor if (x := read_sensor(sensor, is_from_unity)).size]
    if not arrays:
        raise ValueError("the records have no observations")
    boxes = [spaces.Box(-np.inf, np.inf, array.shape[1:]) for array in arrays]
    return (boxes[0], arrays[0]) if len(arrays) == 1 else (spaces.Tuple(boxes), tuple(arrays))


def _actions(messages: Sequence[Any], contents: _Contents) -> tuple[spaces.Space, Any]:
    """Hybrid actions are a Dict of "continuous" and "discrete", as for a Unity environment."""
    size, branches = contents.continuous_size, contents.branches
    if size < 0 or min(branches, default=size) < 1:
        raise ValueError(f"there are {size} continuous actions and the branches {list(branches)}")
    rows = [[*each.continuous, *each.discrete] or list(each.old_values) for each in messages]
    if wrong := {len(row) for row in rows} - {size + len(branches)}:
        raise ValueError(f"an action has {min(wrong)} values instead of {size + len(branches)}")
    values = np.array(rows, np.float64)
    parts: dict[str, tuple[spaces.Space, np.ndarray]] = {}
    if size:
        # The file states no bounds, and a scene's heuristic may leave -1 to 1.
        box = spaces.Box(-np.inf, np.inf, (size,))
        parts["continuous"] = box, values[:, :size].astype(np.float32)
    if branches:
        # ML-Agents, too, truncates the floats in which old files hold discrete actions.
        indices = np.nan_to_num(values[:, size:], nan=-1).clip(-(2**31), 2**31).astype(np.int64)
        parts["discrete"] = spaces.MultiDiscrete(list(branches)), indices
    if len(parts) == 1:
        return parts.popitem()[1]
    space = spaces.Dict({key: part for key, (part, _) in parts.items()})
    return space, {key: array for key, (_, array) in parts.items()}


def _allowed_actions(agents: Sequence[Any], contents: _Contents) -> Any:
    """A record marks the actions that were unavailable, or has no mask."""
    if not contents.branches:
        return None
    allowed = np.ones((len(agents), sum(contents.branches)), bool)
    for row, agent in zip(allowed, agents, strict=True):
        if len(agent.is_action_masked) == len(row):
            row[:] = np.logical_not(agent.is_action_masked)
        elif agent.is_action_masked:
            raise ValueError(f"a mask has {len(agent.is_action_masked)} entries, not {len(row)}")
    return {"continuous": None, "discrete": allowed} if contents.continuous_size else allowed
