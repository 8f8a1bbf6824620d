"""The adapters for environments other than Gymnasium's and PettingZoo's."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tf_policy_dists.training.envs.environment import Environment

ADAPTERS: list[Callable[[Any], Environment | None]] = []


def register_adapter(adapt: Callable[[Any], Environment | None]) -> None:
    """Lets `train` and `evaluate` take another library's objects as `env`, in this process.

    They take an `Environment` itself without this. Either way, each of its steps is checked: lists
    and columns become arrays, observations get their space's dtype, and a field without a row for
    each id is an error.

    Args:
        adapt: Returns the object as an `Environment`, or None if it is of another kind. It is asked
            about any `env` that isn't a Gymnasium or PettingZoo object, before earlier adapters.
    """
    if not callable(adapt):
        raise TypeError(f"`adapt` must be a function of one object. Received: {adapt!r}.")
    ADAPTERS.insert(0, adapt)


def is_base_env(env: Any) -> bool:
    """Whether `env` is shaped like ML-Agents' `BaseEnv`. mlagents-envs can't be a dependency."""
    return hasattr(env, "get_steps") and hasattr(env, "set_actions")
