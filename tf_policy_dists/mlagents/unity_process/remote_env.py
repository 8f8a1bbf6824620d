"""A `BaseEnv` that forwards each call to a process that runs `child.py`."""

import functools
import os
import tempfile
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tf_policy_dists.mlagents.unity_process import child
from tf_policy_dists.training.envs import subprocesses
from tf_policy_dists.training.envs.environment import Aggregation, EnvironmentDiedError

SECONDS_TO_IMPORT = 120.0
# Added to the parent's time limits, so that the child times out first and can name the cause.
SECONDS_OF_GRACE = 5.0
_LAST_OUTPUT_BYTES = 2000


class _ActionSpec(NamedTuple):
    continuous_size: int
    discrete_branches: tuple[int, ...]

    def empty_action(self, count: int) -> SimpleNamespace:
        return SimpleNamespace(
            continuous=np.zeros((count, self.continuous_size), np.float32),
            discrete=np.zeros((count, len(self.discrete_branches)), np.int32),
        )


class _RemoteChannels:
    """Stands for the child's `EnvironmentParametersChannel` and `StatsSideChannel`.

    Attributes:
        calls: The calls of `set_...` methods, which go to the child with the next request.
        statistics: (tag, value, name of the aggregation) for each value in the latest reply.
    """

    def __init__(self) -> None:
        self.calls: list[tuple[Any, ...]] = []
        self.statistics: list[tuple[str, float, str]] = []

    def _queue(self, *call: Any) -> None:
        self.calls.append(call)

    set_float_parameter = functools.partialmethod(_queue, "set_float_parameter")
    set_uniform_sampler_parameters = functools.partialmethod(
        _queue, "set_uniform_sampler_parameters"
    )
    set_gaussian_sampler_parameters = functools.partialmethod(
        _queue, "set_gaussian_sampler_parameters"
    )
    set_multirangeuniform_sampler_parameters = functools.partialmethod(
        _queue, "set_multirangeuniform_sampler_parameters"
    )

    def get_and_reset_stats(self) -> dict[str, list[tuple[float, Aggregation]]]:
        by_tag: dict[str, list[tuple[float, Aggregation]]] = {}
        for tag, value, aggregation in self.statistics:
            by_tag.setdefault(tag, []).append((value, Aggregation[aggregation]))
        self.statistics = []
        return by_tag


class RemoteEnv:
    """A `UnityEnvironment` under another Python. Any failure ends that process and the game.

    Args:
        python: The interpreter for the child.
        timeout: The seconds that the child waits for the game.
        notify: Shows the user a warning from the child.
    """

    def __init__(self, python: str, timeout: float, notify: Callable[[str], None]) -> None:
        self.behavior_specs: dict[str, Any] = {}
        self._python, self._timeout, self._notify = python, timeout, notify
        self._channels = _RemoteChannels()
        self.side_channels = [self._channels]
        self._steps: dict[str, Any] = {}
        self._actions: list[Any] = []
        self._child: subprocesses.Child | None = None
        self._player: int | None = None

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def launch(self, arguments: Mapping[str, Any]) -> None:
        """Starts the child, and waits until the game has connected."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        name = f"The process that drives Unity ({self._python})"
        command = [self._python, "-u", child.__file__]
        self._child = subprocesses.start_program(name, command, self._log, SECONDS_TO_IMPORT)
        failure = (
            "{python} can't drive Unity: {error}. It must be the Python of an environment made "
            "with Python 3.10 and `pip install mlagents-envs`."
        )
        self._exchange(None, SECONDS_TO_IMPORT, failure)
        self._exchange(arguments, self._timeout + SECONDS_OF_GRACE)

    def reset(self) -> None:
        self._advance(None)

    def step(self) -> None:
        self._advance(self._actions)

    def get_steps(self, name: str) -> Any:
        return self._steps[name]

    def set_actions(self, name: str, action: Any) -> None:
        # As lists, because the child's older NumPy can't unpickle our arrays.
        self._actions.append([name, action.continuous.tolist(), action.discrete.tolist()])

    def close(self) -> None:
        """Asks the game to quit. After a few seconds, kills the child and the game."""
        running, self._child = self._child, None
        if running is None:
            return
        subprocesses.end([running])
        # A child that exits normally has already ended the game.
        if running.process.exitcode != 0 and self._player is not None:
            child.kill_group(self._player)
        self._player = None
        self._log.close()

    def _advance(self, actions: list[Any] | None) -> None:
        """Takes a step, or resets the game if `actions` is None."""
        request = {"actions": actions, "parameters": self._channels.calls}
        self._actions, self._channels.calls = [], []
        reply = self._exchange(request, self._timeout + SECONDS_OF_GRACE)
        self._channels.statistics = reply["statistics"]
        for name, (sensors, sizes, steps) in reply["behaviors"].items():
            spec = SimpleNamespace(observation_specs=sensors, action_spec=_ActionSpec(*sizes))
            self.behavior_specs[name], self._steps[name] = spec, steps

    def _exchange(
        self, request: Any, seconds: float, failure: str = "Unity failed: {error}"
    ) -> Any:
        """Sends any `request`, and returns the reply. `failure` words an error in the child."""
        if (running := self._child) is None:
            raise EnvironmentDiedError("The Unity process is not running. Call `reset` first.")
        try:
            if request is not None:
                running.send(request)
            while True:
                match reply := running.receive(seconds):
                    case {"player": pid}:
                        self._player = pid
                    case {"notice": text}:
                        self._notify(text)
                    case _:
                        return reply
        except BaseException as error:
            # After an interrupted exchange, replies would no longer match requests.
            if running.process.exitcode is None:
                child.kill_group(running.process.pid)  # type: ignore[arg-type]
            output = "" if self._log.closed else self._last_output()
            self.close()
            if isinstance(error, ChildProcessError):
                reason = failure.format(python=self._python, error=error)
                raise EnvironmentDiedError(reason) from error.__cause__
            if isinstance(error, EnvironmentDiedError) and output:
                raise EnvironmentDiedError(f"{error} Its last output:\n{output}") from None
            raise

    def _last_output(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LAST_OUTPUT_BYTES))
        return self._log.read().decode(errors="replace").strip()
