"""Checkpoints on disk: numbered folders that appear whole or not at all.

Each holds `checkpoint.json` (the header), `state.npz` (every variable, by name) and `policy.keras`,
and may hold `replay.npz` (the replay buffer, and the steps of an unfinished rollout).
"""

from __future__ import annotations

import contextlib
import io
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import keras
import numpy as np
import pydantic

from tf_policy_dists.model.keras_file import load_uncompiled
from tf_policy_dists.storage import publish_version, version_folders
from tf_policy_dists.training.checkpoints import state, upgrade
from tf_policy_dists.training.checkpoints.state import FORMAT_VERSION, Arrays, Header
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.networks.variable_names import Variables
from tf_policy_dists.training.settings.behavior import BehaviorSettings

HEADER_FILE, STATE_FILE, POLICY_FILE = "checkpoint.json", "state.npz", "policy.keras"
REPLAY_FILE = "replay.npz"
# The folders of checkpoints inside a behaviour's folder.
CHECKPOINTS, BEST = "checkpoints", "best"

_READ_ERRORS = (OSError, ValueError, EOFError, zipfile.BadZipFile)


class _Versioned(pydantic.BaseModel):
    """The part of a header that every format has."""

    format_version: int


class Checkpoint:
    """One checkpoint's folder. Opening it reads all but the replay buffer into memory.

    It therefore stays usable if a run that is still training deletes the folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.reading():
            files = filter(Path.is_file, (path / STATE_FILE, path / POLICY_FILE))
            self._contents = {file.name: file.read_bytes() for file in files}
            content = json.loads((path / HEADER_FILE).read_bytes())
            self._version = _Versioned.model_validate(content, strict=True).format_version
            if self._version <= FORMAT_VERSION:
                self.header = upgrade.header(content)
                return
        raise ValueError(
            f"{path} has checkpoint format version {self._version}, but this release reads up to "
            f"version {FORMAT_VERSION}. Upgrade tf_policy_dists."
        )

    def arrays(self, variables: Variables) -> Arrays:
        """The saved values of a run with these `variables`, and any snapshots of self-play."""
        with self.reading():
            stored = self._read_state()
        return upgrade.state_arrays(self._version, stored, variables)

    def rollout(self, prefix: str) -> Arrays:
        """The arrays of an unfinished rollout, if any, whose names were saved with `prefix`."""
        with self.reading():
            return self._read_replay(prefix)

    def replay_steps(
        self, blank_trajectory: Callable[[int], Trajectory], settings: BehaviorSettings
    ) -> Trajectory | None:
        """The saved replay buffer, oldest step first, or None if there is none."""
        with self.reading():
            arrays = upgrade.replay_arrays(
                self._version, self._read_replay, self._read_state, blank_trajectory, settings
            )
            if not arrays:
                return None
            (rewards,) = state.required(arrays, ["replay/rewards"])
            steps = blank_trajectory(len(rewards))
            for name, array in state.replay_arrays(steps).items():
                (array[...],) = state.required(arrays, [name])
                del arrays[name]  # A large buffer may not fit into memory twice.
            return steps

    def policy_config(self) -> Any:
        """Keras's description of the policy's layers. Reading it builds none of them."""
        with self.reading(), zipfile.ZipFile(self._open(POLICY_FILE)) as archive:
            return json.loads(zipfile.Path(archive, "config.json").read_bytes())

    def load_policy(self) -> keras.Model:
        """The policy, without any loss or optimizer that it was once compiled with."""
        try:
            with tempfile.TemporaryDirectory() as folder:
                copy = Path(folder, POLICY_FILE)
                copy.write_bytes(self._open(POLICY_FILE).getvalue())
                return load_uncompiled(copy)
        except (*_READ_ERRORS, KeyError, TypeError) as error:  # Keras raises these two as well.
            raise ValueError(
                f"Can't load {self.path / POLICY_FILE}: {error}\nA model with layers of your own "
                "must be exported from Python, with those layers imported."
            ) from error

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Reports a part that is missing or malformed as damage to this checkpoint."""
        try:
            yield
        except _READ_ERRORS as error:
            raise ValueError(
                f"The checkpoint {self.path} is damaged ({error}). Move it away to use the one "
                "before."
            ) from error

    def _read_state(self) -> Arrays:
        return _load(self._open(STATE_FILE))

    def _read_replay(self, prefix: str = "") -> Arrays:
        if not (path := self.path / REPLAY_FILE).is_file():
            return {}
        with path.open("rb") as file:
            return {f"replay/{name}": x for name, x in _load(file, f"{prefix}replay/").items()}

    def _open(self, name: str) -> io.BytesIO:
        if name not in self._contents:
            raise FileNotFoundError(f"it has no {name}")
        return io.BytesIO(self._contents[name])


def _load(file: IO[bytes], prefix: str = "") -> Arrays:
    """The arrays whose names start with `prefix`, by the rest of their names."""
    with np.load(file) as archive:
        return {x.removeprefix(prefix): archive[x] for x in archive if x.startswith(prefix)}


def newest_checkpoint(base: Path) -> Checkpoint | None:
    """The newest checkpoint in a folder of numbered checkpoints, if there is one."""

    def newest_folder() -> Path | None:
        return next(reversed(version_folders(base)), None) if base.is_dir() else None

    # A run that is training deletes a checkpoint only after adding a newer one. So a folder that is
    # still the newest after it was read was read whole.
    while True:
        folder = newest_folder()
        try:
            checkpoint = None if folder is None else Checkpoint(folder)
        except ValueError:
            if folder == newest_folder():
                raise
        else:
            if folder == newest_folder():
                return checkpoint


def furthest_checkpoint(behavior_folder: Path) -> Checkpoint | None:
    """Where a behaviour resumes: its newest checkpoint, or its best if a kill left that ahead."""
    found = (newest_checkpoint(behavior_folder / kind) for kind in (CHECKPOINTS, BEST))
    return max(filter(None, found), key=lambda each: each.header.steps, default=None)


def final_checkpoint(behavior_folder: Path) -> Checkpoint | None:
    """The checkpoint that stands for a behaviour: its best if it is evaluated, else its newest."""
    newest = newest_checkpoint(behavior_folder / CHECKPOINTS)
    if newest is None or newest.header.is_evaluated:
        return newest_checkpoint(behavior_folder / BEST) or newest
    return newest


def find_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint that a user means by the folder of a run, a behaviour or a checkpoint."""
    if (path / POLICY_FILE).is_file():
        return Checkpoint(path)
    folders = (path, *path.iterdir()) if path.is_dir() else ()
    found = {folder: final for folder in folders if (final := final_checkpoint(folder))}
    if not found:
        raise FileNotFoundError(
            f"{path} holds no checkpoint. Give a run's folder of results, such as results/RUN_ID."
        )
    if len(found) > 1:
        choices = ", ".join(sorted(map(str, found)))
        raise ValueError(f"{path} has several behaviours. Give the folder of one: {choices}.")
    return next(iter(found.values()))


def write_checkpoint(
    base: Path,
    header: Header,
    arrays: Mapping[str, np.ndarray],
    replay: Mapping[str, np.ndarray],
    policy: keras.Model,
    keep: int,
) -> None:
    """Adds a checkpoint to `base`, then deletes all but the newest `keep`. Below 1, all stay."""

    def write(staging: Path) -> None:
        (staging / HEADER_FILE).write_text(header.model_dump_json(), encoding="utf-8")
        np.savez(staging / STATE_FILE, allow_pickle=False, **arrays)
        if replay:
            np.savez(staging / REPLAY_FILE, allow_pickle=False, **replay)
        policy.save(staging / POLICY_FILE)

    publish_version(base, write)
    outdated = version_folders(base)[:-keep] if keep > 0 else []
    half_written = [entry for entry in base.glob(".*") if entry.is_dir()]
    for folder in outdated + half_written:
        shutil.rmtree(folder)


def delete_older_replay_buffers(base: Path) -> None:
    """Leaves a replay buffer only in the newest checkpoint of `base` that has one."""
    files = [folder / REPLAY_FILE for folder in version_folders(base)]
    for file in list(filter(Path.is_file, files))[:-1]:
        file.unlink()
