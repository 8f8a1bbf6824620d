"""Drives a `UnityEnvironment` for a parent process, over standard input and output.

This script runs under a Python 3.10 that has only mlagents-envs, so it imports nothing from this
package. The parent imports the message format from here. A message is one line of JSON, followed by
the bytes of the arrays that the line describes. The end of the input means "close".
"""

import contextlib
import functools
import json
import logging
import math
import os
import queue
import re
import signal
import sys
import threading
import time
import traceback
from typing import IO, Any, NoReturn

import numpy as np

GREETING = b"tf_policy_dists unity child\n"
SECONDS_TO_CLOSE = 5.0
_STEP_FIELDS = ("agent_id", "obs", "reward", "group_id", "group_reward")
_UNCOMPRESSED = 0


def send(pipe: IO[bytes], message: Any) -> None:
    """Writes JSON data that may hold NumPy arrays."""
    contents = []

    def describe(array: np.ndarray) -> dict[str, Any]:
        contents.append(array.tobytes())
        return {"dtype": array.dtype.str, "array_shape": array.shape}

    line = json.dumps(message, default=describe).encode() + b"\n"
    pipe.writelines([line, *contents])
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """Reads what `send` wrote. Raises `EOFError` if the pipe ends first."""

    def restore(entry: dict[str, Any]) -> Any:
        if "array_shape" not in entry:
            return entry
        dtype, shape = np.dtype(entry["dtype"]), entry["array_shape"]
        size = dtype.itemsize * math.prod(shape)
        if len(content := pipe.read(size)) < size:
            raise EOFError
        return np.frombuffer(content, dtype).reshape(shape)

    if not (line := pipe.readline()).endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=restore)


def kill_group(leader: int) -> None:
    """Kills the leader of a process group and, on POSIX, the rest of the group."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


class _Child:
    def __init__(self) -> None:
        # Move the pipes to new descriptors, so that a stray print or the game can't corrupt them.
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._players: list[int] = []
        self._notify = functools.cache(lambda text: send(self._output, {"notice": text}))

    def run(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._output.write(GREETING)
            self._serve()
        except Exception as error:
            traceback.print_exc()
            send(self._output, {"error": f"{type(error).__name__}: {error}"})
        finally:
            self._exit()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                self._requests.put(receive(self._input))
        # The parent has closed or died, and the main thread may be stuck waiting for the game.
        self._requests.put(None)
        time.sleep(SECONDS_TO_CLOSE)
        self._exit()

    def _exit(self) -> NoReturn:
        for player in self._players:
            kill_group(player)
        os._exit(0)  # An ordinary exit would wait for gRPC's threads.

    def _serve(self) -> None:
        import mlagents_envs
        from mlagents_envs.base_env import ActionTuple
        from mlagents_envs.side_channel import side_channel_manager
        from mlagents_envs.side_channel.engine_configuration_channel import (
            EngineConfigurationChannel,
        )
        from mlagents_envs.side_channel.environment_parameters_channel import (
            EnvironmentParametersChannel,
        )
        from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

        if mlagents_envs.__version__.startswith("0."):
            raise ImportError(
                f"mlagents-envs must be 1.0 or newer, whose images are channels-first. "
                f"This is {mlagents_envs.__version__}."
            )
        logging.getLogger(side_channel_manager.__name__).addFilter(self._report_once)
        send(self._output, {})
        if (launch := self._requests.get()) is None:
            return
        engine = EngineConfigurationChannel()
        engine.set_configuration_parameters(**launch.pop("engine"))
        parameters, statistics = EnvironmentParametersChannel(), StatsSideChannel()
        env = self._environment(**launch, side_channels=[engine, parameters, statistics])
        send(self._output, {})

        for request in iter(self._requests.get, None):
            for method, *arguments in request["parameters"]:
                getattr(parameters, method)(*arguments)
            if request["actions"] is None:
                env.reset()
            else:
                for name, continuous, discrete in request["actions"]:
                    env.set_actions(name, ActionTuple(continuous, discrete))
                env.step()
            behaviors = [_behavior(env, name) for name in env.behavior_specs]
            recorded = [
                (tag, value, aggregation.name)
                for tag, entries in statistics.get_and_reset_stats().items()
                for value, aggregation in entries
            ]
            send(self._output, {"behaviors": behaviors, "statistics": recorded})
        env.close()

    def _environment(self, **arguments: Any) -> Any:
        from mlagents_envs.environment import UnityEnvironment

        notify, report_player = self._notify, self._report_player

        class InspectedEnvironment(UnityEnvironment):
            # The constructor calls this between launching the game and waiting for it to connect.
            def _send_academy_parameters(self, parameters: Any) -> Any:
                if self._process is not None:
                    report_player(self._process.pid)
                return super()._send_academy_parameters(parameters)

            # The package's version and a sensor's compression show only in the raw message.
            def _update_behavior_specs(self, output: Any) -> None:
                for text in _check_game(output):
                    notify(text)
                super()._update_behavior_specs(output)

        return InspectedEnvironment(**arguments)

    def _report_player(self, pid: int) -> None:
        """Records the game's pid here and in the parent, so that either can kill the game."""
        self._players.append(pid)
        send(self._output, {"player": pid})

    def _report_once(self, record: logging.LogRecord) -> bool:
        """A log filter that shows the user each warning about an unknown side channel once."""
        # mlagents-envs adds a handler to this logger for every such message, and never drops any.
        logging.getLogger(record.name).handlers.clear()
        self._notify(record.getMessage())
        return False


def _check_game(output: Any) -> list[str]:
    """Raises if a new behaviour's images would arrive scrambled. Returns any lesser warnings."""
    version = output.rl_initialization_output.package_version
    is_old = re.match(r"[012]\.", version)
    old = f"The game has version {version} of Unity's ML-Agents package"
    for behavior in output.rl_initialization_output.brain_parameters:
        for agent in output.rl_output.agentInfos[behavior.brain_name].value[:1]:
            for sensor in (each for each in agent.observations if len(each.shape) == 3):
                name = f"the sensor {sensor.name!r} of {behavior.brain_name!r}"
                if is_old:
                    raise ValueError(
                        f"{old}, which lays out the images of {name} differently. Upgrade the "
                        "package to 3.0 or later."
                    )
                channels, height, width = sensor.shape
                if channels > 1 and height * width > 1 and sensor.compression_type == _UNCOMPRESSED:
                    raise ValueError(
                        f"The values of {name} arrive scrambled: with several channels and no "
                        "compression, Unity sends them in another order than it gives them to a "
                        "model in the game. Set the sensor's Compression Type to PNG, or give each "
                        "channel a sensor of its own."
                    )
    return [f"{old}, and may need 3.0 or later to load unity.onnx."] if is_old else []


def _behavior(env: Any, name: str) -> dict[str, Any]:
    spec, (decision, terminal) = env.behavior_specs[name], env.get_steps(name)
    return {
        "name": name,
        "sensors": [
            {
                "shape": sensor.shape,
                "dimension_property": [int(each) for each in sensor.dimension_property],
                "observation_type": sensor.observation_type.value,
            }
            for sensor in spec.observation_specs
        ],
        "actions": [spec.action_spec.continuous_size, spec.action_spec.discrete_branches],
        "decision": {field: getattr(decision, field) for field in (*_STEP_FIELDS, "action_mask")},
        "terminal": {field: getattr(terminal, field) for field in (*_STEP_FIELDS, "interrupted")},
    }


if __name__ == "__main__":
    _Child().run()
