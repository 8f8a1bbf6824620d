"""The adapters for environments other than Gymnasium's. Packages above the trainer add theirs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tf_policy_dists.training.envs.environment import Environment

# Returns the object as an Environment, or None if the object is of another kind.
Adapter = Callable[[Any], "Environment | None"]

ADAPTERS: list[Adapter] = []


def is_base_env(env: Any) -> bool:
    """Whether `env` is shaped like ML-Agents' `BaseEnv`. mlagents-envs can't be a dependency."""
    return hasattr(env, "get_steps") and hasattr(env, "set_actions")
