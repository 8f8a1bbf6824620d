"""Saves checkpoints at intervals, and exports the policy at the end."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import keras

from tf_policy_dists.serving.export.saved_model import (
    check_exportable,
    export_saved_model,
    versions_folder,
)
from tf_policy_dists.training.callbacks.callback import Callback, Interval
from tf_policy_dists.training.checkpoints.files import CHECKPOINTS
from tf_policy_dists.training.envs.environment import Behavior
from tf_policy_dists.training.runs.behavior_run import BehaviorRun
from tf_policy_dists.training.runs.run_folder import folder_name


class Checkpointing(Callback):
    """Follows the settings `checkpoint_interval`, `even_checkpoints` and `keep_checkpoints`."""

    def on_start(self, run: BehaviorRun) -> None:
        settings = run.settings
        period = settings.checkpoint_interval
        if settings.even_checkpoints and settings.keep_checkpoints > 0:
            period = max(settings.max_steps // settings.keep_checkpoints, 1)
        self._interval = Interval(period, run.steps)
        # This folder marks the behaviour as part of the run, even before its first checkpoint.
        (run.folder / CHECKPOINTS).mkdir(parents=True, exist_ok=True)

    def on_step(self, run: BehaviorRun) -> None:
        if self._interval.has_passed(run.steps):
            run.save_checkpoint()


class Export(Callback):
    """Writes the policy as a SavedModel at the end. What would make that fail is raised at once.

    Args:
        base: The run's folder of exports.
        behavior: The behaviour, which may have further files to write.
        has_several_behaviors: Says, at the end, whether each behaviour needs its own folder.
        custom_model: The policy, if a part of it is the user's and so might not export.
    """

    def __init__(
        self,
        base: Path,
        behavior: Behavior,
        has_several_behaviors: Callable[[], bool],
        custom_model: keras.Model | None,
    ) -> None:
        self._base, self._write_extras = versions_folder(base), behavior.write_extras
        self._has_several_behaviors = has_several_behaviors
        if custom_model is not None:
            try:
                check_exportable(custom_model)
            except ValueError as error:
                error.add_note("To train it without an export, pass export_dir=None.")
                raise

    def on_end(self, run: BehaviorRun) -> None:
        base = self._base
        if self._has_several_behaviors():
            base /= folder_name(run.behavior)
        run.export_path = export_saved_model(run.model, base)
        if self._write_extras is not None:
            self._write_extras(run.model, run.export_path)
