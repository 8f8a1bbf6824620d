"""Looks inside the wrappers around a Gymnasium, vector or PettingZoo environment."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import ObservationWrapper, Wrapper
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorObservationWrapper, VectorWrapper

from tf_policy_dists.training.run_record import as_text

# The attributes that hold the next layer, in Gymnasium, PettingZoo and SuperSuit.
_INNER = ("env", "aec_env", "par_env")
# Gymnasium, Stable-Baselines3 and their imitators keep running statistics under these names.
_OBSERVATION_STATISTICS = ("obs_rms", "ob_rms")
_WATCHING_WRAPPERS = re.compile("^Record|Render|^Monitor$")
_NOT_OF_THE_PROBLEM = ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs")


def wrapper_layers(envs: Any) -> list[Any]:
    """Returns a vector environment and all that it wraps, outermost first."""
    return [envs] if envs is envs.unwrapped else [envs, *wrapper_layers(envs.env)]


def _local_layers(env: Any) -> Iterator[Any]:
    """Yields `env` and every wrapper and copy inside it that lives in this process."""
    yield env
    own = getattr(env, "__dict__", {})
    copies = env.envs if isinstance(env, SyncVectorEnv) else own.get("vec_envs", ())
    for inner in (*map(own.get, _INNER), *copies):
        if hasattr(inner, "unwrapped") and inner is not env:
            yield from _local_layers(inner)


def refuse_running_statistics(env: Any, allows_frozen: bool) -> None:
    """Raises if a wrapper normalises observations by statistics that it gathers as it goes.

    Args:
        env: An environment of any of the three kinds.
        allows_frozen: Whether statistics that are no longer updated will do. They do for playing
            a policy, but training would write an export that depends on them.
    """
    for layer in _local_layers(env):
        if isinstance(layer, AsyncVectorEnv):
            name = "A wrapper of each copy"
            found = any(any(layer.call("has_wrapper_attr", key)) for key in _OBSERVATION_STATISTICS)
            can_freeze = found and all(layer.call("has_wrapper_attr", "update_running_mean"))
            is_frozen = can_freeze and not any(layer.call("update_running_mean"))
        else:
            name, found = type(layer).__name__, _has_observation_statistics(layer)
            is_frozen = found and not getattr(layer, "update_running_mean", True)
        if found and not (allows_frozen and is_frozen):
            remedy = (
                "Remove the wrapper: a policy from `train` takes raw observations. For a policy "
                "that learned behind it, restore its statistics and set update_running_mean=False."
                if allows_frozen
                else "Remove the wrapper, and set `normalize: true` in network_settings, which "
                "keeps the statistics inside the policy. A run that began behind the wrapper "
                "can be exported, but not resumed: start a new one."
            )
            raise ValueError(
                f"{name} normalises observations by running statistics, which no checkpoint or "
                f"export holds, so a policy would misread its observations. {remedy}"
            )


def _has_observation_statistics(layer: Any) -> bool:
    if getattr(type(layer), "reset", None) in (Wrapper.reset, VectorWrapper.reset):
        return False  # It passes first observations on unchanged, so it normalises none.
    own = getattr(layer, "__dict__", {})
    if any(own.get(name) is not None for name in _OBSERVATION_STATISTICS):
        return True
    if not any(name in own for name in _INNER):
        return False  # What an environment itself keeps track of is a part of its task.
    holders = [layer]
    for name, value in own.items():
        if name not in _INNER and not re.search("ret|rew", name):
            # A PettingZoo wrapper has statistics for each agent, and a method has its object's.
            members = value.values() if isinstance(value, dict) else [value]
            holders += [getattr(member, "__self__", member) for member in members]
    changes_observations = isinstance(layer, ObservationWrapper | VectorObservationWrapper)
    means = [mean for holder in holders for mean in _running_means(holder)]
    # In another kind of wrapper, a mean that is one number is of rewards or of lengths.
    return any(changes_observations or isinstance(x, Mapping) or np.ndim(x) for x in means)


def _running_means(holder: Any) -> list[Any]:
    """The means that `holder` keeps beside a variance and a count, as `RunningMeanStd` does."""
    fields = {} if isinstance(holder, type) else getattr(holder, "__dict__", {})

    def named(words: str) -> list[Any]:
        pattern = f"_*(obs_|observation_|running_)*({words})s?"
        return [x for key, x in fields.items() if re.fullmatch(pattern, str(key), re.IGNORECASE)]

    # A `std` proves nothing, since a fixed scaling has one too. Updating needs a variance.
    is_running = named("var|variance|m2|s") and named("count|n|num_steps")
    return named("mean") if is_running else []


@contextlib.contextmanager
def fixed_reward_scale(env: Any) -> Iterator[None]:
    """Stops NormalizeReward from adapting, so that one evaluation can be compared with the next.

    A wrapper that hasn't seen a reward yet then gives the rewards as they are.
    """
    adapting = [
        layer
        for layer in _local_layers(env)
        if "return_rms" in getattr(layer, "__dict__", {})
        and getattr(layer, "update_running_mean", False)
    ]
    for layer in adapting:
        layer.update_running_mean = False
    try:
        yield
    finally:
        for layer in adapting:
            layer.update_running_mean = True


def made_with(spec: EnvSpec | None) -> dict[str, str]:
    """The arguments and wrappers that define an environment's problem, as `Environment` has it."""
    if spec is None:
        return {}
    facts = {"max_episode_steps": spec.max_episode_steps, **spec.kwargs}
    facts["wrappers"] = [
        (wrapper.name, dict(sorted((wrapper.kwargs or {}).items())))
        for wrapper in spec.additional_wrappers
        if not _WATCHING_WRAPPERS.search(wrapper.name)
    ]
    return {key: as_text(key, x) for key, x in facts.items() if key not in _NOT_OF_THE_PROBLEM}
