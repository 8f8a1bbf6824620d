"""What differs between the vector environments of Gymnasium, SuperSuit and EnvPool."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from tf_policy_dists.training.envs.wrappers import made_with
from tf_policy_dists.training.run_record import as_text

_ENVPOOL_SUFFIX = "GymnasiumEnvPool"
# The keys of an EnvPool's config that say how it runs, and not what problem it poses.
_ENVPOOL_RUNNING_KEYS = frozenset(
    (
        "num_envs",
        "batch_size",
        "num_threads",
        "thread_affinity_offset",
        "base_path",
        "seed",
        "env_seed",
    )
)


def name_and_problem(envs: VectorEnv) -> tuple[str, dict[str, str]]:
    """The `name` and `made_with` of an `Environment`."""
    base: Any = envs.unwrapped
    if _is_envpool(envs):
        return type(base).__name__.removesuffix(_ENVPOOL_SUFFIX), _envpool_problem(base.config)
    if isinstance(spec := _spec_of_copy(base), EnvSpec):
        return spec.id, made_with(spec)
    return type(base.envs[0].unwrapped if hasattr(base, "envs") else base).__name__, {}


def _is_envpool(envs: VectorEnv) -> bool:
    return type(envs.unwrapped).__name__.endswith(_ENVPOOL_SUFFIX)


def _envpool_problem(config: Mapping[str, Any]) -> dict[str, str]:
    if config["batch_size"] != config["num_envs"] or config["max_num_players"] != 1:
        raise ValueError(
            "An EnvPool must give one row for each of its copies at every step. Make it without "
            f"`batch_size` and `max_num_players`. Received: {config['batch_size']} and "
            f"{config['max_num_players']}, for {config['num_envs']} copies."
        )
    return {key: as_text(key, x) for key, x in config.items() if key not in _ENVPOOL_RUNNING_KEYS}


def reset_all(envs: VectorEnv, seed: int) -> Any:
    """The result of resetting every copy. An EnvPool is seeded when it is made, and only then."""
    result: Any = envs.reset(seed=None if _is_envpool(envs) else seed)
    # SuperSuit's ProcConcatVec gives a list of (index, info) for each process.
    if (starts := getattr(envs, "idx_starts", None)) is None:
        return result
    observations, packed = result
    if all(isinstance(each, Mapping) for each in packed):
        return result
    pairs = zip(starts, packed, strict=False)
    infos = {start + index: info for start, part in pairs for index, info in part}
    return observations, [infos.get(agent, {}) for agent in range(envs.num_envs)]


@contextlib.contextmanager
def explaining_pipes(envs: VectorEnv) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (isinstance(envs.unwrapped, AsyncVectorEnv) and "pickle" in str(error)):
            raise
        raise ValueError(
            "A copy in the AsyncVectorEnv has something in its `info` or `spec` that can't be "
            f"sent between processes: {error}. Remove that, or pass the function that makes one "
            "copy, with subprocesses=True."
        ) from error


def spaces_of_copy(envs: VectorEnv) -> tuple[Any, Any]:
    """One copy's observation and action space. SuperSuit has those in place of the batch's."""
    if hasattr(envs, "single_observation_space"):
        return envs.single_observation_space, envs.single_action_space
    if any(cls.__module__.startswith("supersuit.") for cls in type(envs.unwrapped).__mro__):
        if not all(isinstance(each, VectorEnv) for each in getattr(envs.unwrapped, "vec_envs", ())):
            raise TypeError(
                "SuperSuit's concat_vec_envs_v1 can't reset single Gymnasium environments. Use its "
                "gym_vec_env_v0, or pass the function that makes one copy."
            )
        return envs.observation_space, envs.action_space
    raise TypeError(
        f"The vector environment {type(envs.unwrapped).__name__} doesn't declare the spaces of one "
        "copy. Set its `single_observation_space` and `single_action_space`."
    )


def _spec_of_copy(base: Any) -> EnvSpec | None:
    if isinstance(base, SyncVectorEnv):
        return base.envs[0].spec
    if not isinstance(base, AsyncVectorEnv) or (base.spec and "wrappers" not in base.spec.kwargs):
        return base.spec
    if any(base.call("has_wrapper_attr", "func")):
        # The spec of a Transform wrapper holds its function. Sending that would end the process.
        with contextlib.closing(base.env_fns[0]()) as env:
            return env.spec
    with explaining_pipes(base):
        return base.call("spec")[0]
