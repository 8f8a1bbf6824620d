"""Where a run keeps its files, and the rule that it never overwrites another."""

from __future__ import annotations

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import filelock

from tf_policy_dists.storage import PathLike, local_path, version_folders, write_atomically
from tf_policy_dists.training.checkpoints import upgrade
from tf_policy_dists.training.checkpoints.files import BEST, CHECKPOINTS, furthest_checkpoint
from tf_policy_dists.training.run_record import RunRecord

SETTINGS_FILE = "configuration.yaml"
RECORD_FILE = "run.json"
PROGRESS_FILE = "progress.csv"
LOCK_FILE = ".lock"
MAX_NAME_BYTES = 200

# TensorFlow can't load an export from a path with square brackets.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\<>:"|?*%\[\]]|^\.|[. ]$')


def folder_name(name: str) -> str:
    """`name` as one folder on any system, with %XX for each character that can't be in one."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name)


class StoredRun(NamedTuple):
    """What a resume reuses: the text of the run's settings, and its record."""

    settings: str
    record: RunRecord


class RunFolder:
    """results/RUN_ID, which holds the settings, the record and one folder for each behaviour."""

    def __init__(self, results_dir: PathLike, run_id: str) -> None:
        is_plain = isinstance(run_id, str) and not re.search(r"[/\\\[\]\x00-\x1f]", run_id)
        if not is_plain or not run_id.strip(". ") or len(run_id.encode()) > MAX_NAME_BYTES:
            raise ValueError(
                "`run_id` must be the name of one folder: no slashes or square brackets, and at "
                f"most {MAX_NAME_BYTES} bytes. Received: {run_id!r}."
            )
        self.path = local_path(results_dir) / run_id
        self._settings_path = self.path / SETTINGS_FILE
        self.record_path = self.path / RECORD_FILE
        self._lock: filelock.FileLock | None = None

    def read(self) -> StoredRun:
        """The run that is here."""
        self.check(resume=True, force=False)
        settings = self._settings_path.read_text(encoding="utf-8-sig")
        checkpoints = filter(None, map(furthest_checkpoint, self.behavior_folders()))
        headers = (checkpoint.header for checkpoint in checkpoints)
        return StoredRun(settings, upgrade.run_record(self.record_path, settings, headers))

    def has_run(self) -> bool:
        return self._settings_path.is_file()

    def check(self, resume: bool, force: bool) -> None:
        """Raises unless the run may start. Changes nothing."""
        is_run = self.has_run()
        # ML-Agents keeps its runs in the same place, with a settings file of the same name.
        if (self.path / "run_logs").is_dir():
            raise FileExistsError(
                f"{self.path} is a run of ML-Agents, which this trainer neither resumes nor "
                "replaces. Choose another run id."
            )
        if resume and not is_run:
            raise FileNotFoundError(f"There is no run to resume in {self.path}.")
        entries = self.path.iterdir() if self.path.exists() else ()
        if not is_run and any(entry.name != LOCK_FILE for entry in entries):
            raise FileExistsError(
                f"{self.path} holds files that aren't a run of this trainer. Choose another run id."
            )
        if is_run and not (resume or force):
            raise FileExistsError(
                f"The run {self.path} exists. Continue it with --resume, replace it with --force, "
                "or choose another --run-id. In Python, those are `resume`, `force` and `run_id`."
            )

    def reserve(self, resume: bool, force: bool) -> None:
        """Raises unless the run may start. Locks a run that exists, before anything reads it."""
        self.check(resume, force)
        if self.has_run():
            self._acquire_lock()

    def claim(self, settings_yaml: str, record: RunRecord, resume: bool, force: bool) -> None:
        """Makes the folder this run's own. `force` deletes only what an earlier run wrote."""
        self._acquire_lock()
        self.check(resume, force)
        if force:
            for folder in self.behavior_folders():
                for file in (*folder.glob("events.out.tfevents.*"), folder / PROGRESS_FILE):
                    file.unlink(missing_ok=True)
                if (folder / BEST).is_dir():
                    for version in version_folders(folder / BEST):
                        shutil.rmtree(version)
                    _remove_if_empty(folder / BEST)
                shutil.rmtree(folder / CHECKPOINTS)
                _remove_if_empty(folder)
        write_atomically(self._settings_path, settings_yaml.encode())
        write_atomically(self.record_path, record.model_dump_json(indent=2).encode())

    def release(self) -> None:
        """Lets another process have the run. The operating system does so if this one is killed."""
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def times_started(self) -> int:
        """A count that grows with each start of the run, which writes a file of events."""
        return len(list(self.path.glob("*/events.*")))

    def behavior_folder(self, name: str) -> Path:
        return self.path / folder_name(name)

    def behavior_folders(self) -> list[Path]:
        """The folders of the behaviours that have been trained here."""
        return sorted(entry.parent for entry in self.path.glob(f"*/{CHECKPOINTS}"))

    def _acquire_lock(self) -> None:
        if self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / LOCK_FILE)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise FileExistsError(
                    f"The run {self.path} is being trained right now. Wait for that to end, or "
                    "choose another run id."
                ) from None
            self._lock = lock


def _remove_if_empty(folder: Path) -> None:
    if not any(folder.iterdir()) and not folder.is_symlink():
        folder.rmdir()
