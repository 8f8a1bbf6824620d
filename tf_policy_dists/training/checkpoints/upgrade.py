"""Turns what earlier releases stored into today's format.

Everything is upgraded in memory as it is read, and the files stay as they are.

- Format 2 told by three flags how the networks were built, and had the replay buffer in
  `state.npz`. Its runs have no `run.json`.
- Format 1 also stored variables by position, and replay steps as rows of bytes.

Two things need no upgrade. A setting that a run didn't record takes the default of its class. And
a run's networks are always built by the rules that it began with, which `NetworkDesign` holds.
"""

from __future__ import annotations

import collections
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import optree

from tf_policy_dists.training.checkpoints import state
from tf_policy_dists.training.checkpoints.state import FORMAT_VERSION, Arrays, Header
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.networks.design import ModelNormalizers, NetworkDesign
from tf_policy_dists.training.networks.variable_names import Variables
from tf_policy_dists.training.run_record import RunRecord
from tf_policy_dists.training.settings.behavior import BehaviorSettings
from tf_policy_dists.training.settings.file import load_settings

# Earlier networks had Keras's InputLayer and Silu, where today's have SpaceInput and Activation.
_SAME_CLASSES = {"SpaceInput": "InputLayer", "Silu": "Activation"}


def header(stored: dict[str, Any]) -> Header:
    """The header, from the content of a `checkpoint.json`."""
    if stored["format_version"] < 3:
        # Only Unity's runs, and those that began in format 1, had `channels_last`.
        channels_last = stored.get("channels_last", True)
        design = 1 if channels_last and not stored.get("reads_sensor_types") else 2
        is_unity = channels_last and design == 2
        may_wrap = stored.get("may_wrap_model", True)
        stored = {"reward_signals": {"extrinsic": {}}} | stored
        stored |= {
            "design": NetworkDesign(design, is_unity),
            "model_normalizers": ModelNormalizers.NEW if may_wrap else ModelNormalizers.NONE,
            "is_unity": is_unity,
        }
    result = Header.model_validate(
        {"network_settings": {}} | stored | {"format_version": FORMAT_VERSION}
    )
    # A header without `points_at` had none, so a resume that adds it is refused by name.
    result.network_settings.setdefault("points_at", None)
    return result


def comparable_config(config: Any) -> Any:
    """A Keras config as JSON data, in which a layer has the same name as the one it replaced."""

    def renamed(part: dict[str, Any]) -> Any:
        if part.get("config") in ("silu", "tf_policy_dists>silu"):
            return "silu"
        same_class = _SAME_CLASSES.get(str(part.get("class_name")))
        return part | {"class_name": same_class} if same_class else part

    return json.loads(json.dumps(config), object_hook=renamed)


def state_arrays(version: int, stored: Arrays, variables: Variables) -> Arrays:
    """The arrays of a `state.npz` of format `version`, named like the present `variables`."""
    if version >= 3:
        return stored
    names = _names_by_position(variables) if version == 1 else {}
    arrays = {names.get(key, key): x for key, x in stored.items() if not key.startswith("replay")}
    # GAIL's judge of endings came with format 3. It starts from zeros, as in a new run.
    added = {name: x for name, x in variables.items() if "rewards/gail/ending/" in name}
    return arrays | state.values_of(added)


def replay_arrays(
    version: int,
    read_replay: Callable[[], Arrays],
    read_state: Callable[[], Arrays],
    blank_trajectory: Callable[[int], Trajectory],
    settings: BehaviorSettings,
) -> Arrays:
    """The replay buffer of a checkpoint of format `version`, given a reader for each .npz file."""
    if version >= 3:
        return read_replay()
    stored = read_state()
    if not len(records := stored.get("replay", np.zeros(0))):
        return {name: array for name, array in stored.items() if name.startswith("replay/")}
    # Each row of bytes holds the inputs, a seed, the actions, the raw actions, the reward times
    # its strength, the discount, the next inputs and another seed.
    steps = blank_trajectory(len(records))
    seed = np.zeros(steps.size, np.int64)
    reward, discount = np.zeros((2, steps.size), np.float32)
    actions: list[Any] = optree.tree_leaves((steps.actions, steps.raw_actions))  # type: ignore[arg-type]
    columns = [*steps.inputs.values(), seed, *actions, reward, discount]
    columns += [*steps.next_inputs.values(), seed]
    layout = np.dtype([("", column.dtype, column.shape[1:]) for column in columns])
    if layout.itemsize != records.shape[1]:
        raise ValueError(f"its replay steps have {records.shape[1]} bytes, not {layout.itemsize}")
    fields = np.ascontiguousarray(records).view(layout)[:, 0]
    for column, name in zip(columns, layout.names or (), strict=True):
        column[...] = fields[name]
    extrinsic = settings.reward_signals.extrinsic
    steps.rewards[:] = reward.astype(np.float64) / ((extrinsic and extrinsic.strength) or 1.0)
    steps.terminated[:] = discount == 0
    return state.replay_arrays(steps)


def run_record(path: Path, settings_yaml: str, headers: Iterable[Header]) -> RunRecord:
    """The record in a `run.json`, or else what the run's settings and `headers` show of it."""
    if path.is_file():
        return RunRecord.read(path)
    # Only one argument left a trace: evaluation without its setting came from `eval_env`.
    settings = load_settings(None, resumed=settings_yaml)
    entries = filter(None, [settings.default_settings, *settings.behaviors.values()])
    had_eval_env = any(x.is_evaluated for x in headers) and not any(x.evaluation for x in entries)
    return RunRecord(eval_env="<unknown>" if had_eval_env else None)


def _names_by_position(names: Iterable[str]) -> dict[str, str]:
    """Maps "policy/0", "policy/1" and so on to the `names` of each group, in order."""
    counts: collections.Counter[str] = collections.Counter()
    by_position = {}
    for name in _in_order_of_format_1(list(names)):
        group = name.partition("/")[0]
        by_position[f"{group}/{counts[group]}"] = name
        counts[group] += 1
    return by_position


def _in_order_of_format_1(names: list[str]) -> list[str]:
    """SAC's Adam had the critics' slots before the policy's. Each kind of slot keeps its places."""
    if "entropy/log_coefficients" in names:
        for slot in ("/momentum", "/velocity"):
            slots = [x for x in names if x.startswith("optimizer/") and x.endswith(slot)]
            ordered = iter(sorted(slots, key=lambda x: not x.startswith("optimizer/critic/")))
            names = [next(ordered) if name in slots else name for name in names]
    return names
