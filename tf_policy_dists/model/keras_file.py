"""Writes a model's files safely, and opens a .keras file without its loss and its optimizer."""

import json
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists.model.sublayers import layers_within
from tf_policy_dists.storage import check_room, replace_safely

_CONFIG = "config.json"
# More than HDF5 adds for the entry of one layer or one variable.
_HDF5_BYTES_PER_OBJECT = 4096


def save_safely(
    model: keras.Model,
    save: Callable[..., None],
    filepath: Any,
    overwrite: bool,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Calls Keras's `save` or `save_weights` so that a failure leaves an earlier file as it was."""
    if not isinstance(filepath, str | os.PathLike) or "://" in str(filepath):
        save(filepath, overwrite, *args, **kwargs)
        return

    def write(staging: Path) -> None:
        # A write that fails inside HDF5 can crash the process later, so check the free space first.
        variables = [*model.variables, *getattr(getattr(model, "optimizer", None), "variables", ())]
        sizes = (math.prod(x.shape) * tf.as_dtype(x.dtype).size for x in variables)
        objects = len(variables) + len(layers_within(model, keras.Layer)) + 4
        check_room(staging.parent, sum(sizes) + objects * _HDF5_BYTES_PER_OBJECT)
        save(str(staging), True, *args, **kwargs)

    path = Path(filepath)
    if overwrite or not path.exists() or input(f"Overwrite {path}? [y/n] ").strip().lower() == "y":
        replace_safely(path, write)


def load_uncompiled(path: Path) -> keras.Model:
    """The model in `path`, even if it or a model inside it has a loss that Keras won't load.

    Keras's `compile=False` spares only the outermost model, so this loads an edited copy.
    """
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "model.keras")
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
            config = json.loads(source.read(_CONFIG), object_hook=_without_compile_config)
            target.writestr(_CONFIG, json.dumps(config))
            for name in set(source.namelist()) - {_CONFIG}:
                with source.open(name) as old, target.open(name, "w", force_zip64=True) as new:
                    shutil.copyfileobj(old, new)
        return keras.saving.load_model(copy, compile=False)


def _without_compile_config(entry: dict[str, Any]) -> dict[str, Any]:
    if "class_name" in entry:
        entry.pop("compile_config", None)
    return entry
