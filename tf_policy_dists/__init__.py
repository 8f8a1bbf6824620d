"""Keras 3 output layers for reinforcement-learning policies.

The public names are those of `__all__`, listed in `__init__.pyi`. They load on first use, so that
`tf-policy-dists --help` and LiteRT or ONNX policies start without TensorFlow.
"""

import importlib
import pkgutil
from types import ModuleType

import lazy_loader
import wrapt

from tf_policy_dists import mlagents  # noqa: F401  Lets `train` recognise ML-Agents environments.
from tf_policy_dists.extras import needing_full_install as _needing_full_install

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = _needing_full_install("This part of the package")(__getattr__)


def _register_heads(_keras: ModuleType) -> None:
    """Imports every module that registers a class with Keras."""
    layers = importlib.import_module(f"{__name__}.layers")
    for found in pkgutil.walk_packages(layers.__path__, f"{layers.__name__}."):
        importlib.import_module(found.name)
    for module in ("mlagents.scaled_gaussian", "model.policy_model"):
        importlib.import_module(f"{__name__}.{module}")


# `keras.saving.load_model` must find the heads even if the program never names one.
wrapt.register_post_import_hook(_register_heads, "keras")
