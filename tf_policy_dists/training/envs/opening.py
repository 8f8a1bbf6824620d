"""Turns whatever a user gives as `env` into an Environment."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from tf_policy_dists.training.envs.adapters import ADAPTERS, is_base_env
from tf_policy_dists.training.envs.copies import Copier, Copies, LocalCopies, SubprocessCopies
from tf_policy_dists.training.envs.environment import Environment
from tf_policy_dists.training.envs.games.adapter import PettingZooEnvironment
from tf_policy_dists.training.envs.games.api import is_game
from tf_policy_dists.training.envs.games.game_copy import GameCopy
from tf_policy_dists.training.envs.games.names import (
    find_maker,
    maker_in,
    maker_of_spec,
    nearest_id,
)
from tf_policy_dists.training.envs.outside_adapter import checked_if_outside
from tf_policy_dists.training.envs.single import Copy, GymnasiumEnvironment
from tf_policy_dists.training.envs.vector.adapter import GymnasiumVectorEnvironment
from tf_policy_dists.training.envs.wrappers import fixed_reward_scale, refuse_running_statistics

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

logger = logging.getLogger(__name__)

EnvironmentSource: TypeAlias = (
    "str | ModuleType | Callable[..., Any] | gymnasium.Env | VectorEnv | AECEnv | ParallelEnv"
    " | Environment"
)


@dataclasses.dataclass(frozen=True)
class RegisteredEnv:
    """Makes the environment with this name, inside `wrappers`, the first one innermost.

    The name is a Gymnasium id or, if Gymnasium doesn't know it, a PettingZoo id or module.
    """

    id: str | ModuleType
    wrappers: Sequence[Callable[[Any], Any]] = ()

    def __call__(self, **env_kwargs: Any) -> Any:
        try:
            env = self._make(env_kwargs)
        except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
            raise ValueError(f"Can't make the environment {self.id!r}: {error}") from error
        for wrap in self.wrappers:
            env = wrap(env)
        return env

    def _make(self, env_kwargs: Mapping[str, Any]) -> Any:
        if isinstance(self.id, ModuleType):
            return maker_in(self.id)(**env_kwargs)
        try:
            return gymnasium.make(self.id, **env_kwargs)
        except gymnasium.error.UnregisteredEnv:
            if (maker := find_maker(self.id)) is None:
                if nearest := nearest_id(self.id):
                    raise ValueError(
                        f"There is no {self.id!r}. Did you mean {nearest!r}?"
                    ) from None
                raise
        return maker(**env_kwargs)


@contextlib.contextmanager
def open_environment(
    env: EnvironmentSource,
    num_envs: int = 1,
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    subprocesses: bool = False,
    render: bool = False,
    defer_resets: bool = False,
    evaluates: bool = False,
) -> Iterator[Environment]:
    """Adapts `env`. Copies made from an id or a function are closed afterwards; an object is not.

    Args:
        env: An id, a PettingZoo module or its name, a function that makes an environment, or an
            environment object.
        num_envs: How many copies to make from an id or a function.
        env_kwargs: Keywords for `gymnasium.make`, or for the function.
        subprocesses: Whether each of those copies runs in a process of its own.
        render: Whether copies made from an id must be able to `render`.
        defer_resets: Whether a copy in this process stays at the end of its episode until the
            next step. That suits a caller that resets each episode itself.
        evaluates: Whether a policy only plays here, and learns nothing.
    """
    env_kwargs = checked_env_kwargs(env_kwargs)
    with contextlib.ExitStack() as stack:

        def checked(made: Any) -> Any:
            refuse_running_statistics(made, allows_frozen=evaluates)
            if evaluates:
                stack.enter_context(fixed_reward_scale(made))
            return made

        if isinstance(env, gymnasium.Env | VectorEnv) or is_game(env):
            checked(env)
        if (environment := _adapt_object(env, defer_resets)) is not None:
            if env_kwargs:
                raise ValueError(
                    "`env_kwargs` needs `env` to be an id or a function, but this environment is "
                    "already made. Pass the arguments to its constructor."
                )
            if subprocesses:
                logger.warning(
                    "`subprocesses` is ignored: it needs `env` to be an id or a function."
                )
            yield environment
            return

        make = _maker(env, env_kwargs, render)
        copies: Copies
        if subprocesses:
            make_in_worker = functools.partial(
                _make_in_worker, make, _registered_specs(env), evaluates
            )
            copies, originals = SubprocessCopies(make_in_worker, num_envs, env_kwargs), []
        else:
            originals = [checked(make()) for _ in range(num_envs)]
            copies = LocalCopies([_as_copy(each, defer_resets) for each in originals])
        stack.callback(copies.close)
        yield _adapt_copies(copies, functools.partial(_new_copy, make, originals, stack))


def is_unity(env: Any) -> bool:
    """Whether `env`, in any form that `train` takes, is an ML-Agents environment. Opens nothing."""
    if isinstance(env, Environment):
        return env.is_unity
    return is_base_env(env) and not (isinstance(env, gymnasium.Env | VectorEnv) or is_game(env))


def _maker(env: Any, env_kwargs: Mapping[str, Any], render: bool) -> Callable[[], Any]:
    maker = RegisteredEnv(env) if isinstance(env, str | ModuleType) else maker_of_spec(env) or env
    if not callable(maker):
        raise TypeError(
            "env must be a Gymnasium id, environment or vector environment, a PettingZoo id, "
            "module or environment, a function that makes an environment, an ML-Agents "
            f"environment, or an adapter. Received: {env!r}. In place of another library's vector "
            "environment, such as Stable-Baselines3's, give the function that makes one copy. For "
            "another simulator, subclass tf_policy_dists.training.Environment."
        )
    keywords = dict(env_kwargs)
    if render and isinstance(maker, RegisteredEnv):
        keywords["render_mode"] = "rgb_array"
    return functools.partial(_make, maker, keywords)


def _as_copy(env: Any, defer_resets: bool = False) -> Copy | GameCopy:
    return GameCopy(env) if is_game(env) else Copy(env, defer_resets)


def _adapt_copies(copies: Copies, copier: Copier | None = None) -> Environment:
    adapter = PettingZooEnvironment if copies.ask_one(0, "is_game") else GymnasiumEnvironment
    return adapter(copies, copier)


def _adapt_object(env: Any, defer_resets: bool) -> Environment | None:
    if isinstance(env, Environment):
        return checked_if_outside(env)
    if isinstance(env, VectorEnv):
        return GymnasiumVectorEnvironment(env)
    if isinstance(env, gymnasium.Env) or is_game(env):
        return _adapt_copies(LocalCopies([_as_copy(env, defer_resets)]))
    for adapt in ADAPTERS:
        if (adapter := adapt(env)) is not None:
            return checked_if_outside(adapter)
    return None


def _make(maker: Callable[..., Any], keywords: Mapping[str, Any]) -> Any:
    made = maker(**keywords)
    # An EnvPool is an instance of both classes.
    if (isinstance(made, gymnasium.Env) and not isinstance(made, VectorEnv)) or is_game(made):
        return made
    raise TypeError(
        "A function given as `env` must return one gymnasium.Env or PettingZoo environment, but "
        f"returned {made!r}. Give a vector environment, an ML-Agents environment or an adapter "
        "as an object, such as `MyAdapter()`, not as the class or function that makes it."
    )


def _registered_specs(env: Any) -> list[EnvSpec]:
    """What is registered under the id that `env` stands for, in any version."""
    name = env.id if isinstance(env, RegisteredEnv) else env
    if not isinstance(name, str):
        return []
    registered = gymnasium.registry.items()
    return [spec for key, spec in registered if name in (key, key.rpartition("-v")[0])]


def _make_in_worker(make: Callable[[], Any], specs: Sequence[EnvSpec], evaluates: bool) -> Any:
    # A process that isn't forked lacks an id that the program registered as it ran.
    for spec in specs:
        gymnasium.registry.setdefault(spec.id, spec)
    refuse_running_statistics(made := make(), allows_frozen=evaluates)
    return _as_copy(made)


def _new_copy(
    make: Callable[[], Any], originals: Sequence[Any], stack: contextlib.ExitStack
) -> Environment | None:
    """A copy to evaluate in."""
    env = make()
    # A function such as `lambda: env` returns the object that is already in use.
    if any(env.unwrapped is original.unwrapped for original in originals):
        return None
    stack.enter_context(fixed_reward_scale(env))
    return _adapt_copies(LocalCopies([_as_copy(env)]))


def checked_env_kwargs(env_kwargs: Any) -> Mapping[str, Any]:
    """The user's `env_kwargs`, with None as an empty dict."""
    if not isinstance(env_kwargs, Mapping | None):
        raise TypeError(f"`env_kwargs` must be a dict. Received: {env_kwargs!r}.")
    return env_kwargs or {}
