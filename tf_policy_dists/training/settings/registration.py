"""Checks the arguments with which an algorithm or a reward signal is registered."""

import re
from collections.abc import Mapping
from typing import Any


def check_name(name: Any, registered: Mapping[str, type]) -> None:
    """Raises unless `name` can be a key of the settings, and none of our own classes has it."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name):
        raise ValueError(
            f"`name` must be a letter and then letters, digits, '_' or '-'. Received: {name!r}."
        )
    if (taken := registered.get(name.lower())) and taken.__module__.startswith("tf_policy_dists."):
        raise ValueError(f"{name!r} is built in, and stored runs rely on it. Choose another name.")


def check_subclass(argument: str, given: Any, base: type) -> None:
    """Raises unless `given` is `base` or a subclass."""
    if not (isinstance(given, type) and issubclass(given, base)):
        raise TypeError(
            f"`{argument}` must be a subclass of {base.__name__}, not an instance or another "
            f"class. Received: {given!r}."
        )
