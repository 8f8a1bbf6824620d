"""Steps copies of a Gymnasium or PettingZoo environment, in this process or in subprocesses."""

from __future__ import annotations

import functools
import multiprocessing
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np

from tf_policy_dists.spaces.observation_checks import check_observation_space
from tf_policy_dists.training.envs import gymnasium_api as api
from tf_policy_dists.training.envs import subprocesses
from tf_policy_dists.training.envs.environment import EnvironmentDiedError
from tf_policy_dists.training.envs.gymnasium_masks import (
    MASK_KEY,
    MASK_METHOD,
    MaskSource,
    copy_of_mask,
    find_mask_source,
    mask_of_method,
    refuse_late_mask,
    without_mask,
)
from tf_policy_dists.training.envs.parameters import CopyParameters, Samplers
from tf_policy_dists.training.envs.pettingzoo_api import is_game
from tf_policy_dists.training.envs.pettingzoo_copy import GameCopy
from tf_policy_dists.training.envs.wrappers import made_with


class Ending(NamedTuple):
    """The last step of an episode."""

    observation: Any
    mask: Any
    truncated: bool
    info: dict[str, Any]


# One copy's observation and mask for its next action, its reward, and any ending. It is a plain
# tuple for speed. The observation is None while a reset is deferred.
Outcome = tuple[Any, Any, float, Ending | None]


class Copy(gymnasium.Wrapper):
    """One environment, whose results are checked and copied, and which resets when it ends."""

    def __init__(self, env: gymnasium.Env, defer_resets: bool = False) -> None:
        super().__init__(env)
        check_observation_space(env.observation_space)  # With the mask, which a remedy must keep.
        self._read_observation = api.observation_reader(without_mask(env.observation_space))
        self._defers_resets, self._needs_reset = defer_resets, False
        self._mask_source: MaskSource | None = None
        self._parameters = CopyParameters(env)

    def replace_parameters(self, samplers: Samplers) -> None:
        self._parameters.replace(samplers)

    def note_first_seed(self, seed: int) -> None:
        self._parameters.first_seed = seed

    def is_game(self) -> bool:
        return False

    def label(self) -> str:
        """The environment's id, or else the name of its class."""
        return type(self.unwrapped).__name__ if self.spec is None else self.spec.id

    def facts(self) -> dict[str, str]:
        return made_with(self.env.spec)

    def ask(self, name: str, *arguments: Any) -> Any:
        """Returns the attribute `name`, or the result of calling it if it is a method."""
        found = self.get_wrapper_attr(name)
        return found(*arguments) if callable(found) else found

    def start(self, seed: int | None) -> Outcome:
        """Starts an episode."""
        self._parameters.assign(seed)
        observation, info = api.read_reset(self.env.reset(seed=seed))
        if self._mask_source is None:
            has_method = self.env.has_wrapper_attr(MASK_METHOD)
            self._mask_source = find_mask_source(self.observation_space, info, has_method)
        self._needs_reset = False
        return self._read_observation(observation), self._mask(observation, info), 0.0, None

    def advance(self, action: Any) -> Outcome:
        """Takes one step. If a reset was deferred, does that instead and ignores `action`."""
        if self._needs_reset:
            return self.start(None)
        given, reward, terminated, truncated, info = api.read_step(self.env.step(action))
        observation, mask = self._read_observation(given), self._mask(given, info)
        reward = api.read_number(reward, "reward")
        terminated = api.read_number(terminated, "terminated")
        if not (terminated or api.read_number(truncated, "truncated")):
            return observation, mask, reward, None
        if not terminated and (final := self._final_observation(info)) is not None:
            observation, mask = self._read_observation(final), None
            info = info.get("final_info") or info
        ending = Ending(observation, mask, not terminated, api.copy_of_info(info))
        if self._defers_resets:
            self._needs_reset = True
            return None, None, reward, ending
        return *self.start(None)[:2], reward, ending

    def _final_observation(self, info: Any) -> Any:
        """The last observation of an environment that has already reset itself, or else None."""
        # A wrapper that changes the observation doesn't change one that is in `info`.
        raw_space = getattr(self.unwrapped, "observation_space", None)
        keys = api.FINAL_KEYS if self.observation_space is raw_space or "final_info" in info else ()
        return next((info[key] for key in keys if key in info), None)

    def _mask(self, observation: Any, info: Any) -> Any:
        if self._mask_source is MaskSource.NONE:
            return refuse_late_mask(info)
        if self._mask_source is MaskSource.METHOD:
            return mask_of_method(self.env)
        holder = info if self._mask_source is MaskSource.INFO else observation
        return copy_of_mask(holder.get(MASK_KEY))


def as_copy(env: Any, defer_resets: bool = False) -> Copy | GameCopy:
    return GameCopy(env) if is_game(env) else Copy(env, defer_resets)


class LocalCopies:
    """Copies that step one after another, in this process."""

    def __init__(self, envs: Sequence[gymnasium.Env], defer_resets: bool = False) -> None:
        refuse_shared_objects(envs)
        self.envs = [as_copy(env, defer_resets) for env in envs]

    def ask(self, name: str, *arguments: Any) -> Sequence[Any]:
        """Returns each copy's attribute `name`, or the result of calling it if it is a method."""
        return [env.ask(name, *arguments) for env in self.envs]

    def ask_one(self, index: int, name: str, *arguments: Any) -> Any:
        return self.envs[index].ask(name, *arguments)

    def start(self, seed: int) -> Sequence[Any]:
        return [env.start(seed + index) for index, env in enumerate(self.envs)]

    def advance(self, actions: Sequence[Any]) -> Sequence[Any]:
        return [env.advance(actions[index]) for index, env in enumerate(self.envs)]

    def close(self) -> None:
        for env in self.envs:
            env.close()


class SubprocessCopies:
    """Copies that step at the same time, each in a process. After an error, only `close` works.

    Args:
        make: Makes one copy.
        count: How many copies to make.
        env_kwargs: The arguments that `make` holds, so that an error can name one.
    """

    def __init__(
        self, make: Callable[[], gymnasium.Env], count: int, env_kwargs: Mapping[str, Any] | None
    ) -> None:
        self._children: list[subprocesses.Child] = []
        is_forked = multiprocessing.get_start_method() == "fork"
        make_copy = functools.partial(_CopyInProcess, make)
        maker = make_copy if is_forked else _pickled_maker(make_copy, env_kwargs or {})
        try:
            for index in range(count):
                name = f"The process of copy {index} of the environment"
                self._children.append(subprocesses.start_worker(name, maker))
            for child in self._children:
                child.receive()
        except BaseException as error:
            self.close()
            if isinstance(error, EnvironmentDiedError) and not is_forked:
                error.add_note(
                    "Each new process imports the main script, so call `train` under "
                    '`if __name__ == "__main__":`.'
                )
            raise

    def ask(self, name: str, *arguments: Any) -> Sequence[Any]:
        return self._ask_each([(name, *arguments)] * len(self._children))

    def ask_one(self, index: int, name: str, *arguments: Any) -> Any:
        self._children[index].send((name, *arguments))
        return self._children[index].receive()

    def start(self, seed: int) -> Sequence[Any]:
        return self._ask_each([("start", seed + index) for index in range(len(self._children))])

    def advance(self, actions: Sequence[Any]) -> Sequence[Any]:
        return self._ask_each([("advance", action) for action in actions])

    def close(self) -> None:
        subprocesses.end(self._children)
        self._children = []

    def _ask_each(self, requests: Sequence[Any]) -> list[Any]:
        for child, request in zip(self._children, requests, strict=True):
            child.send(request)
        return [child.receive() for child in self._children]


class _CopyInProcess:
    """A copy that has a process to itself, and so also seeds the global generators."""

    def __init__(self, make: Callable[[], gymnasium.Env]) -> None:
        self._copy = as_copy(make())
        self.close = self._copy.close

    def ask(self, name: str, *arguments: Any) -> Any:
        if name == "start":  # Forked processes inherit one state, and would play the same episodes.
            random.seed(arguments[0])
            np.random.seed(arguments[0] % 2**32)
        return self._copy.ask(name, *arguments)


def _pickled_maker(make: Callable[[], Any], env_kwargs: Mapping[str, Any]) -> bytes:
    try:
        return cloudpickle.dumps(make)
    except Exception as error:
        keys = [key for key, value in env_kwargs.items() if not subprocesses.can_be_sent(value)]
        part = f"env_kwargs[{keys[0]!r}]" if keys else "The function that makes the environment"
        raise ValueError(
            f"{part} can't be sent to a process that starts by "
            f"{multiprocessing.get_start_method()!r}: {error}. Create that object inside the "
            "function that makes the environment, or leave `subprocesses` off."
        ) from error


def refuse_shared_objects(envs: Sequence[gymnasium.Env]) -> None:
    """Raises if two copies are one object, since their steps would land in the same episode."""
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise ValueError(
            f"The {len(envs)} copies of the environment are the same object. The function that "
            "makes a copy must build a new environment at each call, as in `lambda: MyEnv()`. To "
            "train on one object, pass the object itself."
        )
