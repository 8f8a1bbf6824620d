"""The public `train`: the trainer's own, which here also takes an ML-Agents `BaseEnv`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tf_policy_dists.mlagents.adapter import BaseEnvAdapter
from tf_policy_dists.training import run

Trainer = TypeVar("Trainer", bound=Callable[..., Any])


def _taking_base_envs(trainer: Trainer) -> Trainer:
    @functools.wraps(trainer)
    def adapting(env: Any, *args: Any, **kwargs: Any) -> Any:
        is_base_env = hasattr(env, "get_steps") and hasattr(env, "set_actions")
        return trainer(BaseEnvAdapter(env) if is_base_env else env, *args, **kwargs)

    return cast(Trainer, adapting)


train = _taking_base_envs(run.train)
