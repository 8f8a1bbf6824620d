"""The values of the keys that settings leave out, which depend on the kind of environment.

The classes of settings declare ML-Agents' default for each of its keys, and for each added key the
value that a run recorded without that key had. The tables here replace some of those.
"""

from __future__ import annotations

import inspect
from typing import Any, Literal

from tf_policy_dists.training.settings.behavior import (
    BehaviorSettings,
    SacSettings,
    SelfPlaySettings,
)
from tf_policy_dists.training.settings.hyperparameters import (
    Hyperparameters,
    PpoHyperparameters,
    SacHyperparameters,
)
from tf_policy_dists.training.settings.networks import Memory

Defaults = Literal["mlagents", "gymnasium"]

_SEQUENCES_PER_BATCH = 4
# The values for a class also apply to its subclasses, except for keys that they declare anew.
_Table = dict[type, dict[str, Any]]
# ML-Agents' own loss, for which the `epsilon` and `beta` of its files are tuned.
_MLAGENTS: _Table = {PpoHyperparameters: {"ratio": "per_dimension", "entropy": "per_dimension"}}
# ML-Agents' values suit scenes with many agents and long runs, and these suit small tasks.
_GYMNASIUM: _Table = {
    BehaviorSettings: {
        "max_steps": 100_000,
        "time_horizon": 1024,
        "summary_freq": 5000,
        "checkpoint_interval": 20_000,
        "network_settings": {"normalize": True, "hidden_units": 64, "activation": "tanh"},
    },
    SacSettings: {
        "time_horizon": BehaviorSettings.model_fields["time_horizon"].default,  # Unused by SAC.
        "network_settings": {"normalize": True, "hidden_units": 64, "activation": "relu"},
    },
    Hyperparameters: {"batch_size": 64, "buffer_size": 1024, "learning_rate": 1e-3},
    PpoHyperparameters: {
        "num_epoch": 10,
        "beta": 0.001,
        "clip_value_loss": False,
        "max_gradient_norm": 0.5,
        "normalize_rewards": True,
    },
    SacHyperparameters: {"learning_rate": 1e-3},
}


def run_defaults(defaults: Defaults) -> dict[str, Any]:
    """The values to put under the top level of a file."""
    return {
        "defaults": defaults,
        "env_settings": {"num_envs": 8} if defaults == "gymnasium" else {},
    }


def behavior_defaults(
    defaults: Defaults, trainer: type[BehaviorSettings], stated: Any
) -> dict[str, Any]:
    """The values to put under the keys `stated` for a behaviour, chosen to fit those keys."""
    hyperparameters = trainer.hyperparameters_class()
    if defaults == "mlagents":
        return {"hyperparameters": _values_for(hyperparameters, _MLAGENTS)}
    values = _values_for(trainer, _GYMNASIUM)
    sizes = {key: field.default for key, field in hyperparameters.model_fields.items()}
    changed = _values_for(hyperparameters, _GYMNASIUM)
    sizes |= changed

    batch_size = _count(stated, "hyperparameters", "batch_size")
    buffer_size = _count(stated, "hyperparameters", "buffer_size")
    length = 0
    if (stated_memory := _at(stated, "network_settings", "memory")) is not None:
        longest = Memory().sequence_length
        fitting = min(longest, batch_size or buffer_size or longest)
        length = _count(stated_memory, "sequence_length") or fitting
        memory = {"memory": {"sequence_length": length}}
        values["network_settings"] = values["network_settings"] | memory
    # An algorithm from outside the package may leave its sizes without defaults.
    if isinstance(sizes["batch_size"], int) and isinstance(sizes["buffer_size"], int):
        if "buffer_size" not in changed:  # Our batch_size must fit the algorithm's own buffer.
            buffer_size = buffer_size or max(sizes["buffer_size"], batch_size or 1)
        wanted = max(sizes["batch_size"], _SEQUENCES_PER_BATCH * length)
        changed["batch_size"] = batch_size or min(wanted, buffer_size or wanted)
        changed["buffer_size"] = max(sizes["buffer_size"], changed["batch_size"])
    if isinstance(_at(stated, "self_play"), dict):
        max_steps = _count(stated, "max_steps") or values["max_steps"]
        values["self_play"] = _self_play(stated["self_play"], max_steps)
    return values | {"hyperparameters": changed}


def _self_play(stated: dict[str, Any], max_steps: int) -> dict[str, int]:
    """Intervals short enough that the opponents change, and that each team has turns to learn."""
    usual = SelfPlaySettings()
    save_steps = _count(stated, "save_steps") or min(usual.save_steps, max_steps // 20 or 1)
    values = {"save_steps": save_steps, "swap_steps": min(usual.swap_steps, max_steps // 20 or 1)}
    if usual.model_copy(update=values).team_change_steps >= max_steps:
        values["team_change"] = max_steps // 4 or 1
    return values


def _values_for(section: type, table: _Table) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for base in reversed(section.__mro__):
        declared = inspect.get_annotations(base)
        values = {key: value for key, value in values.items() if key not in declared}
        values |= table.get(base, {})
    return values


def _at(block: Any, *keys: str) -> Any:
    for key in keys:
        block = block.get(key) if isinstance(block, dict) else None
    return block


def _count(block: Any, *keys: str) -> int | None:
    """The count at `keys`. None if it is absent, or malformed, which validation reports."""
    try:
        return max(int(float(_at(block, *keys))), 1)
    except (TypeError, ValueError, OverflowError):
        return None
