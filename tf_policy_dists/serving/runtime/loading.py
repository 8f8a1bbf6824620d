"""`load_policy`: opens a stored policy of any format."""

import os
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tf_policy_dists.acting.policy import Policy
from tf_policy_dists.acting.runtime import Runtime, claim_tensorflow
from tf_policy_dists.extras import needing_full_install
from tf_policy_dists.serving.runtime.litert import LiteRTRuntime
from tf_policy_dists.serving.runtime.onnx import OnnxRuntime
from tf_policy_dists.serving.runtime.saved_model import SavedModelRuntime
from tf_policy_dists.storage import PathLike, local_path, raise_if_disk_is_full, version_folders

# Keras's error is cut to this length, since it may hold the model's whole config.
_LONGEST_REASON = 500
_FILE_RUNTIMES: dict[str, Callable[[bytes, Path], Runtime]] = {
    ".tflite": LiteRTRuntime,
    ".onnx": OnnxRuntime,
}


def load_policy(path: PathLike) -> "Policy":
    """Opens a stored policy to act with it. A .tflite or .onnx file does not import TensorFlow.

    Args:
        path: A folder of versions (the newest is taken), one version, or a .tflite, .onnx or
            .keras file. A .keras file holds a `PolicyModel`, or a plain model that ends in heads.

    Raises:
        FileNotFoundError: If nothing is at `path`.
        ValueError: If `path` holds no export, a damaged one, or one of a newer format.

    >>> model = keras.Sequential([keras.Input((4,)), tpd.MultiCategoricalHead([3, 2])])
    >>> policy = tpd.load_policy(tpd.export_saved_model(model, "saved_models/loaded"))
    >>> policy.act(np.zeros(4)).shape, policy.act(np.zeros((5, 4))).shape
    ((2,), (5, 2))
    """
    source = find_export(path)
    if source.is_dir():
        return Policy(SavedModelRuntime(source))
    if source.suffix.lower() == ".keras":
        return _load_keras_file(source)
    return Policy(_FILE_RUNTIMES[source.suffix.lower()](source.read_bytes(), source))


def as_policy(policy: Any, argument: str = "policy") -> Policy:
    """Returns a path, a Keras model or a Policy as a Policy."""
    if isinstance(policy, Policy):
        return policy
    if isinstance(policy, str | os.PathLike):
        return load_policy(policy)
    # Imported here, so that a .tflite or .onnx file is evaluated without TensorFlow.
    import keras

    from tf_policy_dists.model.policy_model import live_policy

    if not isinstance(policy, keras.Model):
        raise TypeError(
            f"`{argument}` must be a Keras model, the path of an export, or what load_policy "
            f"gives. Received a {type(policy).__name__}. For a result of `train`, give its `model` "
            "or its `export_path`."
        )
    return live_policy(policy)


def find_export(path: PathLike) -> Path:
    """Returns the file, or the version folder of a SavedModel, that `path` stands for."""
    source = local_path(path)
    if not source.exists():
        raise FileNotFoundError(f"`path` holds no export: {source} does not exist.")
    if source.is_file() and source.suffix.lower() in (*_FILE_RUNTIMES, ".keras"):
        return source
    if source.is_dir():
        if (source / "saved_model.pb").exists() or (source / "variables").is_dir():
            return source
        if versions := version_folders(source):
            return versions[-1]
    raise ValueError(
        f"`path` holds no export: {source} is not a SavedModel, a folder of numbered versions, or "
        f"a .tflite, .onnx or .keras file. {_remedy(source)}"
    )


def _load_keras_file(source: Path) -> Policy:
    with needing_full_install("A .keras file"):
        from tf_policy_dists.model.keras_file import load_uncompiled
        from tf_policy_dists.model.policy_model import live_policy

    claim_tensorflow()
    try:
        model = load_uncompiled(source)
    except (OSError, ValueError, TypeError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise_if_disk_is_full(error, f"a temporary copy of {source}")
        raise ValueError(
            f"Keras can't load {source}. If the file is whole, import the module that registers "
            f"its custom layers first. The cause: {str(error)[:_LONGEST_REASON]}"
        ) from error
    return live_policy(model)


def _remedy(source: Path) -> str:
    if within := sorted({str(file.parents[1]) for file in source.glob("*/*/saved_model.pb")}):
        return f"Give one of those inside it: {', '.join(within[:10])}."
    return (
        "Write one with export_saved_model, export_litert or export_onnx; or, from a run's "
        "results, with `tf-policy-dists export`."
    )
