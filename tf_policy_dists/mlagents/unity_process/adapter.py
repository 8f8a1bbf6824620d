"""Presents anything shaped like `mlagents_envs.base_env.BaseEnv` to the trainer."""

import functools
import importlib.util
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
from gymnasium import spaces

from tf_policy_dists.extras import install_command
from tf_policy_dists.layers.continuous.gaussian import GaussianHead
from tf_policy_dists.layers.discrete.categorical import MultiCategoricalHead
from tf_policy_dists.layers.structured.composite import CompositeHead
from tf_policy_dists.mlagents.scaled_gaussian import ScaledGaussianHead
from tf_policy_dists.mlagents.unity_onnx.export import export_onnx
from tf_policy_dists.mlagents.unity_process.side_channels import SideChannels
from tf_policy_dists.specs.names import TreePath
from tf_policy_dists.training.envs.environment import (
    Agents,
    Behavior,
    Environment,
    SensorType,
    Steps,
)
from tf_policy_dists.training.settings.parameters import Sampler

logger = logging.getLogger(__name__)

ONNX_FILE = "unity.onnx"
# mlagents-envs' ObservationType.GOAL_SIGNAL and DimensionProperty.VARIABLE_SIZE.
_GOAL_SIGNAL, _VARIABLE_SIZE = 1, 4


class BaseEnvAdapter(Environment):
    """One `Behavior` for each of a `BaseEnv`'s behaviour names.

    One sensor is a Box, and several are a Tuple; images become channels-last. Hybrid actions are a
    Dict with the keys "continuous" and "discrete".

    Args:
        env: The `BaseEnv`.
        notify: Shows a warning to the user.
    """

    is_unity = True

    def __init__(self, env: Any, notify: Callable[[str], None] = logger.warning) -> None:
        self._env, self._channels = env, SideChannels(env)
        self._specs: dict[str, Any] = {}
        self.name = type(env).__name__
        self.behaviors: dict[str, Behavior] = {}
        self._can_write_onnx = _has_onnx_extra()
        if not self._can_write_onnx:
            notify(
                f"This run will write no {ONNX_FILE}. For that, run: {install_command('onnx')}. "
                "Afterwards, `tf-policy-dists export` writes it from any checkpoint."
            )

    def reset(self, seed: int) -> Mapping[str, Steps]:
        """A `BaseEnv` is seeded when it is made, so `seed` only seeds the parameters' samplers."""
        self._channels.restart(seed)
        self._env.reset()
        return self._current_steps()

    def step(self, actions: Mapping[str, Any]) -> Mapping[str, Steps]:
        for name, action in actions.items():
            spec = self._specs[name].action_spec
            parts = action if _is_hybrid(spec) else {_kinds(spec)[0]: action}
            action_tuple = spec.empty_action(len(next(iter(parts.values()))))
            for kind, values in parts.items():
                getattr(action_tuple, kind)[:] = values
            self._env.set_actions(name, action_tuple)
        self._env.step()
        return self._current_steps()

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        self._channels.set_parameters(samplers)

    def close(self) -> None:
        self._env.close()

    def _current_steps(self) -> dict[str, Steps]:
        steps, self.statistics = {}, self._channels.take_statistics()
        for name, spec in self._env.behavior_specs.items():
            if name not in self.behaviors:
                self.behaviors[name], self._specs[name] = self._behavior(name, spec), spec
            decision, terminal = self._env.get_steps(name)
            deciding = ended = None
            if len(decision.agent_id):
                mask = _allowed_actions(name, spec.action_spec, decision)
                deciding = _agents(name, spec, decision, action_mask=mask)
            if len(terminal.agent_id):
                ended = _agents(
                    name, spec, terminal, truncated=np.array(terminal.interrupted, bool)
                )
            if deciding or ended:
                steps[name] = Steps(deciding, ended)
        return steps

    def _behavior(self, name: str, spec: Any) -> Behavior:
        if not spec.observation_specs or not _kinds(spec.action_spec):
            raise ValueError(
                f"The behaviour {name!r} must have at least one sensor and one action. In its "
                "Behavior Parameters, add them or set the Behavior Type to Heuristic Only."
            )
        sensors = [
            spaces.Box(-np.inf, np.inf, (*shape[1:], shape[0]) if len(shape) == 3 else shape)
            for shape in (tuple(sensor.shape) for sensor in spec.observation_specs)
        ]
        return Behavior(
            sensors[0] if len(sensors) == 1 else spaces.Tuple(sensors),
            _action_space(spec.action_spec),
            functools.partial(_make_head, spec.action_spec),
            write_onnx if self._can_write_onnx else None,
            team=_team(name),
            sensor_types=_sensor_types(spec.observation_specs),
        )


def _sensor_types(sensors: Any) -> dict[TreePath, SensorType]:
    types: dict[TreePath, SensorType] = {}
    for index, sensor in enumerate(sensors):
        path = (index,) if len(sensors) > 1 else ()
        # A hand-written spec may have only a shape. The types come as enums or as their numbers.
        observation_type = getattr(sensor, "observation_type", None)
        if len(sensor.shape) == 2 and _VARIABLE_SIZE in getattr(sensor, "dimension_property", ()):
            types[path] = SensorType.VARIABLE_LENGTH
        elif getattr(observation_type, "value", observation_type) == _GOAL_SIGNAL:
            types[path] = SensorType.GOAL
    return types


def _team(behavior_name: str) -> int:
    match = re.search(r"\?team=(-?\d+)$", behavior_name)
    return int(match[1]) if match else 0


def _kinds(action_spec: Any) -> list[str]:
    sizes = {
        "continuous": action_spec.continuous_size,
        "discrete": len(action_spec.discrete_branches),
    }
    return [kind for kind, size in sizes.items() if size]


def _is_hybrid(action_spec: Any) -> bool:
    return len(_kinds(action_spec)) == 2


def _action_space(action_spec: Any) -> spaces.Space:
    parts: dict[str, spaces.Space] = {}
    if action_spec.continuous_size:
        parts["continuous"] = spaces.Box(-1.0, 1.0, (int(action_spec.continuous_size),))
    if len(action_spec.discrete_branches):
        parts["discrete"] = spaces.MultiDiscrete(action_spec.discrete_branches)
    return spaces.Dict(parts) if _is_hybrid(action_spec) else next(iter(parts.values()))


def _make_head(action_spec: Any, is_on_policy: bool, **options: Any) -> keras.Layer:
    """The head that ML-Agents 1.x trains. For hybrid actions, most `options` are the Gaussian's."""
    size, branches = action_spec.continuous_size, action_spec.discrete_branches
    if not size:
        return MultiCategoricalHead(branches, **options)
    optional = options.pop("optional_branches", False)
    if not is_on_policy:
        gaussian = GaussianHead(size, **{"tanh_squash": True, "reparameterize": True, **options})
    else:
        gaussian = ScaledGaussianHead(size, **{"condition_sigma": False, **options})
    if not _is_hybrid(action_spec):
        return gaussian
    discrete = MultiCategoricalHead(branches, optional_branches=optional)
    return CompositeHead({"continuous": gaussian, "discrete": discrete})


def _has_onnx_extra() -> bool:
    return all(map(importlib.util.find_spec, ("tf2onnx", "onnxruntime")))


def write_onnx(policy: keras.Model, version_folder: Path) -> None:
    """Writes Unity's file beside an export, or says why it can't."""
    if not _has_onnx_extra():
        remedy = install_command("onnx")
        logger.warning("%s has no %s. For that, run: %s", version_folder, ONNX_FILE, remedy)
        return
    try:
        path = export_onnx(policy, version_folder / ONNX_FILE)
    except ValueError as error:
        # If Unity lacks a head or layer, the run still returns its result and its other exports.
        logger.warning("%s has no %s. %s", version_folder, ONNX_FILE, error)
    else:
        logger.info("Wrote the model for Unity: %s", path)


def _agents(name: str, spec: Any, steps: Any, **extras: Any) -> Agents:
    ids = np.array(steps.agent_id, np.int64)
    sensors = [np.asarray(sensor, np.float32) for sensor in steps.obs]
    declared = [(len(ids), *sensor.shape) for sensor in spec.observation_specs]
    if (shapes := [sensor.shape for sensor in sensors]) != declared:
        raise ValueError(
            f"The observations of {name!r} must have the shapes that its spec declares, "
            f"{declared}. Received: {shapes}."
        )
    sensors = [np.moveaxis(sensor, 1, -1) if sensor.ndim == 4 else sensor for sensor in sensors]
    rewards = np.array(steps.reward, np.float32)
    if np.any(steps.group_id) or np.any(steps.group_reward):
        extras["group_rewards"] = np.array(steps.group_reward, np.float32)
    observations = sensors[0] if len(sensors) == 1 else tuple(sensors)
    return Agents(ids, observations, rewards, groups=steps.group_id, **extras)


def _allowed_actions(name: str, action_spec: Any, decision: Any) -> Any:
    """Inverts a `BaseEnv`'s masks, in which True means unavailable. None allows everything."""
    if not len(action_spec.discrete_branches):
        return None
    shape = (len(decision.agent_id), sum(action_spec.discrete_branches))
    given = decision.action_mask
    if given is None:
        allowed = np.ones(shape, bool)
    else:
        parts = [given] if isinstance(given, np.ndarray) and given.ndim == 2 else given
        allowed = np.logical_not(np.concatenate(parts, -1))
    if allowed.shape != shape:
        raise ValueError(
            f"The action masks of {name!r} must join to {shape}: a row for each agent, and the "
            f"branches {list(action_spec.discrete_branches)}. Received: {allowed.shape}."
        )
    return {"continuous": None, "discrete": allowed} if _is_hybrid(action_spec) else allowed
