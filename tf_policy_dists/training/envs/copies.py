"""Steps copies of a Gymnasium or PettingZoo environment, in this process or in subprocesses."""

from __future__ import annotations

import functools
import multiprocessing
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from tf_policy_dists.training.envs import subprocesses
from tf_policy_dists.training.envs.environment import Environment, EnvironmentDiedError
from tf_policy_dists.training.envs.parameters import Samplers


class LocalCopies:
    """Copies that step one after another, in this process."""

    def __init__(self, envs: Sequence[Any]) -> None:
        refuse_shared_objects(envs)
        self.envs = envs

    def ask(self, name: str, *arguments: Any) -> Sequence[Any]:
        """Returns each copy's attribute `name`, or the result of calling it if it is a method."""
        return [env.ask(name, *arguments) for env in self.envs]

    def ask_one(self, index: int, name: str, *arguments: Any) -> Any:
        return self.envs[index].ask(name, *arguments)

    def start(self, seed: int) -> Sequence[Any]:
        return [env.start(seed, index) for index, env in enumerate(self.envs)]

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
        self, make: Callable[[], Any], count: int, env_kwargs: Mapping[str, Any] | None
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
        return self._ask_each([("start", seed, index) for index in range(len(self._children))])

    def advance(self, actions: Sequence[Any]) -> Sequence[Any]:
        return self._ask_each([("advance", action) for action in actions])

    def close(self) -> None:
        subprocesses.end(self._children)
        self._children = []

    def _ask_each(self, requests: Sequence[Any]) -> list[Any]:
        for child, request in zip(self._children, requests, strict=True):
            child.send(request)
        return [child.receive() for child in self._children]


Copies = LocalCopies | SubprocessCopies
Copier = Callable[[], Environment | None]


class CopiesEnvironment(Environment):
    """What the adapters for single environments and for games share.

    Args:
        copies: The copies to step.
        copier: Implements `new_copy`, if another copy can be made.
    """

    def __init__(self, copies: Copies, copier: Copier | None = None) -> None:
        self._copies, self._copier = copies, copier
        labels = copies.ask("label")
        self.name, self._count = labels[0], len(labels)
        self.render_fps = copies.ask_one(0, "metadata").get("render_fps", self.render_fps)

    def set_parameters(self, samplers: Samplers) -> None:
        self._copies.ask("replace_parameters", samplers)

    def close(self) -> None:
        self._copies.close()

    def new_copy(self) -> Environment | None:
        return self._copier() if self._copier else None


class _CopyInProcess:
    """A copy that has a process to itself, and so also seeds the global generators."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._copy = make()
        self.close = self._copy.close

    def ask(self, name: str, *arguments: Any) -> Any:
        if name == "start":  # Forked processes inherit one state, and would play the same episodes.
            random.seed(seed := sum(arguments))  # The copy's own: the first seed plus its index.
            np.random.seed(seed % 2**32)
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
