"""Says how to install what is missing: an optional extra, or what a small install leaves out."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from types import ModuleType

# Those of setup.cfg. Unlike "tf_policy_dists[onnx]", they can be found on a package index.
REQUIREMENTS = {
    "litert": ("ai-edge-litert>=2.4",),
    "minari": ("minari[hdf5]>=0.5.3", "pillow>=10"),
    "onnx": ("onnx>=1.22", "onnxruntime>=1.32", "tf2onnx>=1.17"),
    "pettingzoo": ("pettingzoo>=1.28", "pygame-ce>=2.5"),
    "video": ("imageio[ffmpeg]>=2.34", "pygame-ce>=2.5"),
}
# The modules of the requirements that a small install, for acting only, leaves out.
_FULL_INSTALL_MODULES = {
    *("cloudpickle", "filelock", "gymnasium", "keras", "optree", "pydantic", "ruamel"),
    *("tensorboard", "tensorflow", "tensorflow_probability", "tensorflow_serving", "tqdm"),
}


def install_command(extra: str) -> str:
    """Returns the command that adds `extra`, however this package itself was installed."""
    return "pip install " + " ".join(f'"{requirement}"' for requirement in REQUIREMENTS[extra])


def import_extra(module: str, extra: str) -> ModuleType:
    """Returns `module`, which comes with the extra named `extra`."""
    if extra == "onnx":
        # ONNX Runtime's import starts a telemetry thread, for which a forked process waits at exit.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        subject = "This game" if extra == "pettingzoo" else "This format"
        raise ModuleNotFoundError(
            f"{subject} needs {error.name}, from the `{extra}` extra. "
            f"Run: {install_command(extra)}",
            name=error.name,
        ) from error


@contextlib.contextmanager
def needing_full_install(subject: str) -> Iterator[None]:
    """Explains a failed import of what a small install lacks. It also works as a decorator."""
    try:
        yield
    except ModuleNotFoundError as error:
        is_explained = isinstance(error.__cause__, ModuleNotFoundError)
        if is_explained or str(error.name).partition(".")[0] not in _FULL_INSTALL_MODULES:
            raise
        raise ModuleNotFoundError(
            f"{subject} needs the full install of tf_policy_dists, with TensorFlow, but "
            f"{error.name} is missing. Install the package again without --no-deps: in a clone, "
            "`pip install .`. A small install only acts from .tflite and .onnx files.",
            name=error.name,
        ) from error
