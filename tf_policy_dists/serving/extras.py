"""Imports the packages of an optional extra, or says how to install them."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Returns `module`, which comes with the extra named `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This format needs {error.name}. Run: pip install "tf_policy_dists[{extra}]"',
            name=error.name,
        ) from error
