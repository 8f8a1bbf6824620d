"""Exports trained policies. This is the only part of the trainer that knows about serving."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import keras

from tf_policy_dists.serving.export.checks import check_weights
from tf_policy_dists.serving.export.litert import export_litert
from tf_policy_dists.serving.export.onnx import export_onnx
from tf_policy_dists.serving.export.saved_model import (
    check_exportable,
    export_saved_model,
    versions_folder,
)
from tf_policy_dists.storage import replace_safely
from tf_policy_dists.training.behavior_run import BehaviorRun
from tf_policy_dists.training.callbacks.callback import Callback
from tf_policy_dists.training.envs.environment import Behavior
from tf_policy_dists.training.run_folder import folder_name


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


def export_policy(model: keras.Model, output: Path) -> Path:
    """Writes `model` in the format that `output`'s suffix names."""
    match output.suffix.lower():
        case ".onnx":
            export_onnx(model, output)
        case ".tflite":
            export_litert(model, output)
        case ".keras":
            check_weights(model)
            # Saved anew, because the checkpoint's file may name a loss that can't be loaded.
            replace_safely(output, model.save)
        case _:
            return export_saved_model(model, output)
    return output
