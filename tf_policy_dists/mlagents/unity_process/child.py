"""Drives a `UnityEnvironment` for a parent process, as `training/envs/subprocesses.py` expects.

This script runs under a Python 3.10 that has only mlagents-envs, so it imports nothing from this
package. Its messages hold only built-in types and arrays, since the parent lacks mlagents-envs.
"""

import contextlib
import functools
import logging
import multiprocessing.connection
import os
import queue
import re
import signal
import sys
import threading
import time
import traceback
from types import SimpleNamespace
from typing import Any, NoReturn

SECONDS_TO_CLOSE = 4.0  # Less than the parent waits.
_STEP_FIELDS = ("agent_id", "obs", "reward", "group_id", "group_reward")
_UNCOMPRESSED = 0


def kill_group(leader: int) -> None:
    """Kills the leader of a process group and, on POSIX, the rest of the group."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


class _Child:
    def __init__(self) -> None:
        self._parent = multiprocessing.connection.Client(
            os.environ.pop("TPD_ADDRESS"), authkey=os.environ.pop("TPD_AUTHKEY").encode()
        )
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._players: list[int] = []
        self._notify = functools.cache(lambda text: self._reply(notice=text))

    def run(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._serve()
        except Exception as error:
            sent = ChildProcessError(f"{type(error).__name__}: {error}".rstrip("."))
            self._parent.send((sent, traceback.format_exc()))
        finally:
            self._exit()

    def _reply(self, **result: Any) -> None:
        self._parent.send((result, None))

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            for request in iter(self._parent.recv, None):
                self._requests.put(request)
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
        import numpy as np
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
        self._reply()
        if (launch := self._requests.get()) is None:
            return
        engine = EngineConfigurationChannel()
        engine.set_configuration_parameters(**launch.pop("engine"))
        parameters, statistics = EnvironmentParametersChannel(), StatsSideChannel()
        env = self._environment(**launch, side_channels=[engine, parameters, statistics])
        self._reply()

        for request in iter(self._requests.get, None):
            for method, *arguments in request["parameters"]:
                getattr(parameters, method)(*arguments)
            if request["actions"] is None:
                env.reset()
            else:
                for name, continuous, discrete in request["actions"]:
                    env.set_actions(name, ActionTuple(np.array(continuous), np.array(discrete)))
                env.step()
            behaviors = {name: _behavior(env, name) for name in env.behavior_specs}
            recorded = [
                (tag, value, aggregation.name)
                for tag, entries in statistics.get_and_reset_stats().items()
                for value, aggregation in entries
            ]
            self._reply(behaviors=behaviors, statistics=recorded)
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
        self._reply(player=pid)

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


def _behavior(env: Any, name: str) -> tuple[Any, ...]:
    """A behaviour's sensors, the sizes of its actions, and its decision and terminal steps."""
    spec, (decision, terminal) = env.behavior_specs[name], env.get_steps(name)
    sensors = [
        SimpleNamespace(
            shape=sensor.shape,
            dimension_property=[int(each) for each in sensor.dimension_property],
            observation_type=sensor.observation_type.value,
        )
        for sensor in spec.observation_specs
    ]
    steps = [
        SimpleNamespace(**{field: getattr(agents, field) for field in (*_STEP_FIELDS, own)})
        for agents, own in ((decision, "action_mask"), (terminal, "interrupted"))
    ]
    return sensors, tuple(spec.action_spec), steps


if __name__ == "__main__":
    _Child().run()
