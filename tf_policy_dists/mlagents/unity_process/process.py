"""A Unity build or the editor, as an environment for `train`."""

import copy
import functools
import glob
import logging
import math
import numbers
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from tf_policy_dists.mlagents.unity_process.adapter import BaseEnvAdapter
from tf_policy_dists.mlagents.unity_process.parallel import ParallelCopies
from tf_policy_dists.mlagents.unity_process.remote_env import RemoteEnv
from tf_policy_dists.specs.numbers import positive_int, python_number
from tf_policy_dists.storage import PathLike, local_path
from tf_policy_dists.training.envs.environment import Environment, Steps
from tf_policy_dists.training.run_record import as_text
from tf_policy_dists.training.settings.environment import (
    LAST_PORT,
    LONGEST_TIMEOUT,
    MAX_SUBPROCESSES,
    MAX_TIME_SCALE,
    EngineSettings,
    EnvSettings,
)
from tf_policy_dists.training.settings.parameters import Sampler

logger = logging.getLogger(__name__)

_EDITOR_PORT = 5004
_FASTEST_IN_EDITOR = 100.0


class UnityProcess(Environment):
    """A Unity build or the editor, driven through a child process. Pass it to `train`.

    mlagents-envs can't be installed beside current TensorFlow, so its `UnityEnvironment` runs under
    a second Python. The game starts when training does, with the run's seed, `engine_settings` and
    `env_settings`. An argument that is given here overrides its setting. With `num_envs`, that many
    copies of a build run side by side, on consecutive ports.

    If a game or its child process dies or hangs, `train` saves a checkpoint and raises an error
    that says why. All of them end with `close`, with a `with` block, or with this process.

    Args:
        build: The game's executable, or None to wait for the editor's Play button. Its ML-Agents
            package must be version 3.0 or later.
        python: The interpreter of an environment that has mlagents-envs 1.x.
        no_graphics: Whether the build runs without rendering. Cameras then see nothing.
        time_scale: How many times faster than real time the game runs. Unity takes 1 or more, and
            in the editor at most 100. By default the setting, which is 20.
        port: The port that the first copy connects to. By default 5005, or 5004 for the editor.
        timeout: The seconds to wait for the game to connect, and for each step. By default the
            setting `timeout_wait`, which is 60.
        args: Further command-line arguments for the build.

    Example:
        >>> import sys
        >>> with tpd.mlagents.UnityProcess("builds/3DBall.x86_64", sys.executable) as env:
        ...     env.name
        '3DBall'
    """

    is_unity = True

    def __init__(
        self,
        build: PathLike | None,
        python: PathLike,
        *,
        no_graphics: bool = False,
        time_scale: float | None = None,
        port: int | None = None,
        timeout: float | None = None,
        args: Sequence[str] = (),
    ) -> None:
        time_scale, timeout, port = map(python_number, (time_scale, timeout, port))
        if time_scale is not None:
            _check_range(time_scale, "time_scale", MAX_TIME_SCALE)
        if timeout is not None:
            _check_range(timeout, "timeout", LONGEST_TIMEOUT)
        if port is not None:
            _check_range(port := positive_int(port, "port"), "port", LAST_PORT)
        if isinstance(args, str):
            raise TypeError(f'`args` must be a list, such as ["--level", "2"]. Received: {args!r}.')
        self._build = None if build is None else local_path(build)
        self._python = _interpreter(python)
        self._no_graphics, self._time_scale, self._port = no_graphics, time_scale, port
        self._timeout, self._args = timeout, [str(argument) for argument in args]
        self.made_with = {"args": as_text("args", self._args)} if self._args else {}
        self.name = "editor" if self._build is None else self._build.stem
        # Each warning shows once, though every copy of the game raises it.
        self._notify = functools.cache(functools.partial(logger.warning, "%s"))
        self._launches: list[dict[str, Any]] = []
        self.configure(EnvSettings(), EngineSettings())

    @property
    def behaviors(self) -> Any:  # type: ignore[override]
        return self._games.behaviors

    @property
    def statistics(self) -> Any:  # type: ignore[override]
        return self._games.statistics

    def configure(self, env_settings: EnvSettings, engine_settings: EngineSettings) -> None:
        """Works out each copy's launch arguments. If they changed, running copies are closed."""
        count = env_settings.num_envs
        if self._build is None and count > 1:
            self._notify(f"num_envs is {count}, but there is only one editor. Use a build instead.")
            count = 1
        launches = [self._launch(index, env_settings, engine_settings) for index in range(count)]
        if count > MAX_SUBPROCESSES or launches[-1]["base_port"] > LAST_PORT:
            raise ValueError(
                f"num_envs is {count}, but at most {MAX_SUBPROCESSES} copies of a game can run, "
                f"and their ports must end by {LAST_PORT}. The first is {launches[0]['base_port']}."
            )
        self._settings = env_settings, engine_settings
        if launches != self._launches:
            if self._launches:
                self.close()
            self._launches = launches
            games = [_Game(self._python, launch, self._notify) for launch in launches]
            self._games: Environment = games[0] if count == 1 else ParallelCopies(games)

    def reset(self, seed: int) -> Mapping[str, Steps]:
        """Resets the game. If it isn't running, it is first started with `seed`."""
        return self._games.reset(seed)

    def step(self, actions: Mapping[str, Any]) -> Mapping[str, Steps]:
        return self._games.step(actions)

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        self._games.set_parameters(samplers)

    def close(self) -> None:
        self._games.close()

    def new_copy(self) -> Environment | None:
        """Returns one more copy of a build, on the next free port."""
        if self._build is None:
            return None
        other, (env_settings, engine_settings) = copy.copy(self), self._settings
        other._port, other._launches = self._launches[-1]["base_port"] + 1, []
        other.configure(env_settings.model_copy(update={"num_envs": 1}), engine_settings)
        return other

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _launch(self, index: int, env: EnvSettings, engine: EngineSettings) -> dict[str, Any]:
        """The arguments of one copy's `UnityEnvironment`, and those of its engine's channel."""
        no_graphics = engine.no_graphics or (engine.no_graphics_monitor and index > 0)
        # As in ML-Agents, `base_port` doesn't apply to the editor, whose port is a project setting.
        port = self._port or (_EDITOR_PORT if self._build is None else env.base_port)
        channel = engine.model_dump(exclude={"no_graphics", "no_graphics_monitor"})
        channel["time_scale"] = self._clamped(self._time_scale or engine.time_scale)
        return {
            # mlagents-envs reads the path as a glob pattern, and would miss a folder like "v [2]".
            "file_name": self._build and glob.escape(str(self._build)),
            "base_port": port + index,
            "num_areas": env.num_areas,
            "no_graphics": bool(self._no_graphics or no_graphics),
            "timeout_wait": math.ceil(self._timeout or env.timeout_wait),
            "additional_args": self._args or list(env.env_args),
            "engine": channel,
        }

    def _clamped(self, time_scale: float) -> float:
        """The time scale that Unity will really use. Unity clamps it silently, so we warn."""
        fastest = _FASTEST_IN_EDITOR if self._build is None else math.inf
        if (clamped := float(min(max(time_scale, 1), fastest))) != time_scale:
            self._notify(
                f"The game runs at a time_scale of {clamped:g}, not {time_scale:g}. Unity takes 1 "
                f"or more, and in the editor at most {_FASTEST_IN_EDITOR:g}."
            )
        return clamped


class _Game(BaseEnvAdapter):
    """One copy of the game, which starts at its first reset."""

    def __init__(self, python: str, launch: dict[str, Any], notify: Callable[[str], None]) -> None:
        super().__init__(RemoteEnv(python, launch["timeout_wait"], notify), notify)
        self._launch = launch

    def reset(self, seed: int) -> Mapping[str, Steps]:
        if not self._env.is_running:
            if self._launch["file_name"] is None:
                logger.warning("Press Play in the Unity editor.")
            # Unity's seed is an int32.
            self._env.launch({**self._launch, "seed": int(seed) % 2**31})
        return super().reset(seed)


def _check_range(value: Any, name: str, largest: float) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) <= largest:
        raise ValueError(f"`{name}` must be above 0 and at most {largest}. Received: {value!r}.")


def _interpreter(python: PathLike) -> str:
    # Don't resolve symlinks: a virtual environment's python links to one that lacks its packages.
    found = shutil.which(os.path.expanduser(python))  # noqa: PTH111
    if found is None:
        raise ValueError(
            f"`python` must be an interpreter that has mlagents-envs, such as "
            f"unity-env/bin/python. Received: {os.fspath(python)!r}, which is not an executable."
        )
    return str(Path(found).absolute())
