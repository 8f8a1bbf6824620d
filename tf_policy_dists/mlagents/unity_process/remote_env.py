"""A `BaseEnv` that forwards each call, over pipes, to a process that runs `child.py`."""

import contextlib
import functools
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tf_policy_dists.mlagents.unity_process import child
from tf_policy_dists.training.envs.environment import Aggregation, EnvironmentDiedError

SECONDS_TO_IMPORT = 120.0
# Added to the parent's time limits, so that the child times out first and can name the cause.
SECONDS_OF_GRACE = 5.0
_LAST_OUTPUT_BYTES = 2000


class _ActionSpec(NamedTuple):
    continuous_size: int
    discrete_branches: list[int]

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
        self._process: Any = None
        self._player: int | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def launch(self, arguments: Mapping[str, Any]) -> None:
        """Starts the child, and waits until the game has connected."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # A new session keeps Ctrl-C from the child, so the trainer can finish its step and save.
        self._process = subprocess.Popen(
            [self._python, "-u", child.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )
        self._wait_for(self._read_greeting, SECONDS_TO_IMPORT, self._import_failure)
        self._request(arguments)

    def reset(self) -> None:
        self._advance(None)

    def step(self) -> None:
        self._advance(self._actions)

    def get_steps(self, name: str) -> Any:
        return self._steps[name]

    def set_actions(self, name: str, action: Any) -> None:
        self._actions.append([name, action.continuous, action.discrete])

    def close(self) -> None:
        """Asks the game to quit. After a few seconds, kills the child and the game."""
        if (process := self._process) is None:
            return
        try:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                process.stdin.close()
                process.wait(child.SECONDS_TO_CLOSE + SECONDS_OF_GRACE)
        finally:
            self._kill()

    def _advance(self, actions: list[Any] | None) -> None:
        """Takes a step, or resets the game if `actions` is None."""
        request = {"actions": actions, "parameters": self._channels.calls}
        self._actions, self._channels.calls = [], []
        reply = self._request(request)
        self._channels.statistics = reply["statistics"]
        for behavior in reply["behaviors"]:
            self.behavior_specs[behavior["name"]] = SimpleNamespace(
                observation_specs=[SimpleNamespace(**sensor) for sensor in behavior["sensors"]],
                action_spec=_ActionSpec(*behavior["actions"]),
            )
            self._steps[behavior["name"]] = [
                SimpleNamespace(**behavior[kind]) for kind in ("decision", "terminal")
            ]

    def _request(self, request: Any) -> Any:
        if not self.is_running:
            raise EnvironmentDiedError("The Unity process is not running. Call `reset` first.")

        def exchange(process: Any) -> Any:
            child.send(process.stdin, request)
            while True:
                match reply := child.receive(process.stdout):
                    case {"player": pid}:
                        self._player = pid
                    case {"notice": text}:
                        self._notify(text)
                    case _:
                        return reply

        return self._wait_for(exchange, self._timeout + SECONDS_OF_GRACE, "Unity failed: {}".format)

    def _read_greeting(self, process: Any) -> Any:
        # A launcher or a site hook may print before the script starts.
        if not any(line.endswith(child.GREETING) for line in process.stdout):
            raise EOFError
        return child.receive(process.stdout)

    def _import_failure(self, error: str) -> str:
        return (
            f"{self._python} can't drive Unity: {error}. It must be the Python of an environment "
            "made with Python 3.10 and `pip install mlagents-envs`."
        )

    def _wait_for(
        self, exchange: Callable[[Any], Any], seconds: float, explain: Callable[[str], str]
    ) -> Any:
        """Runs `exchange` on another thread, because reads and writes on a pipe can't time out."""
        process, outcome = self._process, Future[Any]()

        def run() -> None:
            try:
                outcome.set_result(exchange(process))
            except Exception as error:
                outcome.set_exception(error)

        try:
            threading.Thread(target=run, daemon=True).start()
            try:
                reply = outcome.result(seconds)
            except TimeoutError:
                reason = f"hangs: it gave no answer for {seconds:g} s, and was killed"
            except (EOFError, OSError):
                reason = _exit_reason(process)
            else:
                if "error" in reply:
                    raise EnvironmentDiedError(explain(reply["error"].rstrip(".")))
                return reply
            raise EnvironmentDiedError(
                f"The process that drives Unity ({self._python}) {reason}.{self._last_output()}"
            )
        except BaseException:
            self._kill()  # After an interrupted exchange, replies would no longer match requests.
            raise

    def _last_output(self) -> str:
        self._log.seek(max(0, self._log.seek(0, 2) - _LAST_OUTPUT_BYTES))
        text = self._log.read().decode(errors="replace").strip()
        return f" Its last output:\n{text}" if text else ""

    def _kill(self) -> None:
        process, player = self._process, self._player
        self._process = self._player = None
        if process is None:
            return  # Another thread has closed it.
        if process.poll() is None:
            child.kill_group(process.pid)
        # A child that exits normally has already ended the game.
        if process.wait() != 0 and player is not None:
            child.kill_group(player)
        for file in (process.stdin, process.stdout, self._log):
            with contextlib.suppress(OSError):
                file.close()


def _exit_reason(process: Any) -> str:
    try:
        code = process.wait(SECONDS_OF_GRACE)
    except subprocess.TimeoutExpired:
        return "closed its pipe, and was killed"
    if code < 0:
        return f"died of signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
