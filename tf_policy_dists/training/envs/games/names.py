"""Finds the function that makes a PettingZoo environment, given its id or its module."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tf_policy_dists.extras import import_extra

Maker = Callable[..., Any]


def find_maker(name: str) -> Maker | None:
    """Returns None if `name` is no game. It may be any of these:

    - an id in PettingZoo's registry, such as "classic/tictactoe_v3";
    - a module, such as "pettingzoo.classic.tictactoe_v3";
    - MODULE:NAME, for a function or class in the module, or for an id that the module registers.
    """
    module_name, _, rest = name.rpartition(":")
    if _is_in_family(name):
        import_extra("pettingzoo", "pettingzoo")
    if module_name and callable(maker := getattr(importlib.import_module(module_name), rest, None)):
        return maker
    if (maker := _registered(rest)) or module_name:
        return maker
    if all(map(str.isidentifier, name.split("."))) and _is_module(name):
        return maker_in(importlib.import_module(name))
    return None


def maker_in(module: ModuleType) -> Maker:
    """The parallel interface comes first, because its agents act in one batch."""
    for name in ("parallel_env", "env", "raw_env"):
        if callable(maker := getattr(module, name, None)):
            return maker
    raise ValueError(
        f"The module {module.__name__} has no function `parallel_env` or `env` that makes a "
        "PettingZoo environment. Name another function or class as MODULE:NAME."
    )


def maker_of_spec(env: Any) -> Maker | None:
    """The function that makes `env`, if that is an entry of PettingZoo's registry."""
    is_spec = isinstance(env, getattr(sys.modules.get("pettingzoo"), "EnvSpec", ()))
    return env.make if is_spec else None


def nearest_id(name: str) -> str | None:
    """The id of the registered game that `name` may mean, if it is spelled like PettingZoo's."""
    if not (re.search(r"_v\d+$", name) or _is_in_family(name)) or not _is_module("pettingzoo"):
        return None
    registry = getattr(importlib.import_module("pettingzoo"), "aec_registry", {})
    ids = {spec.name: spec.id for spec in registry.values()}
    nearest = difflib.get_close_matches(re.sub(r".*[./]|[-_]v\d+$", "", name), ids, 1, 0.8)
    return ids[nearest[0]] if nearest else None


def _is_in_family(name: str) -> bool:
    return name.startswith(("pettingzoo.", "atari/", "butterfly/", "classic/", "sisl/"))


def _registered(id_: str) -> Maker | None:
    pettingzoo: Any = sys.modules.get("pettingzoo")
    if not hasattr(pettingzoo, "make"):  # If it isn't imported, nothing has been registered.
        return None
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    for interface in ("parallel", "aec"):
        try:
            return pettingzoo.spec(interface, id_).make
        except PettingZooRegistryError:
            continue
    return None


def _is_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return False
        raise  # A package on the way exists, but lacks something that it imports.
