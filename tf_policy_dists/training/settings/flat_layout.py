"""Converts the flat trainer_config.yaml of ML-Agents 0.15 to today's layout.

That file has an entry for each behaviour, and one named `default`. A key of a behaviour replaces
the default's whole value, even if it is a block. Keys go where ML-Agents' upgrade script puts them.
"""

from __future__ import annotations

import difflib
import logging
import reprlib
from collections.abc import Mapping
from typing import Any

import pydantic

from tf_policy_dists.training.settings.behavior import TRAINER_TYPES, BehaviorSettings
from tf_policy_dists.training.settings.networks import Memory, NetworkSettings
from tf_policy_dists.training.settings.schema import Settings
from tf_policy_dists.training.settings.section import (
    Positive,
    Section,
    listed_spelling,
    with_booleans,
)
from tf_policy_dists.training.settings.yaml_text import MAX_DEPTH

logger = logging.getLogger(__name__)

_SAC_UPDATE_KEYS = ("train_interval", "num_update")
# ML-Agents 0.15 overwrote the paths, and read `gamma` only inside a reward signal.
_UNREAD_KEYS = ("summary_path", "model_path", "gamma")
_BLOCKS = ("reward_signals", "self_play", "behavioral_cloning")


def is_flat(given: Mapping[str, Any]) -> bool:
    """Whether a file's top level holds behaviours, and none of today's sections."""
    return not any(key in _keys(Settings) for key in given) and any(
        isinstance(entry, Mapping) and "trainer" in entry for entry in given.values()
    )


def from_flat(given: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Returns the same settings in today's layout, each behaviour with all that it inherits."""
    notices: list[str] = []
    behaviors = {}
    for name in given:
        try:
            entry = {**_entry(given, "default"), **_entry(given, name)}
            behaviors[name] = _converted(entry, notices)
        except ValueError as error:
            raise ValueError(
                f"Can't use {source}, a flat file of ML-Agents 0.15:\n  {name}: {error}"
            ) from None
    defaults = behaviors.pop("default", None)
    logger.info("Reading %s as a flat file of ML-Agents 0.15.", source)
    for notice in dict.fromkeys(notices):
        logger.warning("In %s, %s", source, notice)
    return {"default_settings": defaults, "behaviors": behaviors}


def _entry(given: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """An entry may be the name of another entry."""
    entry = given.get(name)
    for _ in range(MAX_DEPTH):
        if isinstance(entry, str) and entry in given:
            entry = given[entry]
    if not isinstance(entry, Mapping | None):
        raise ValueError(
            f"must be a block of keys or the name of another entry, but is {reprlib.repr(entry)}"
        )
    return entry or {}


def _converted(entry: dict[str, Any], notices: list[str]) -> dict[str, Any]:
    trainer = listed_spelling(entry.pop("trainer", "ppo"), TRAINER_TYPES)
    if not isinstance(trainer, str) or trainer not in TRAINER_TYPES:
        remedy = ". To imitate, add 'behavioral_cloning'" if str(trainer).endswith("_bc") else ""
        raise ValueError(f"trainer must be {' or '.join(TRAINER_TYPES)}, not {trainer!r}{remedy}")
    if entry.pop("burn_in_ratio", 0) not in (0, None):
        raise ValueError("'burn_in_ratio' has no counterpart. Remove it to train on every step")
    # In 0.15 these two always decayed, whatever the schedule of the learning rate.
    schedules = {"beta_schedule": "linear", "epsilon_schedule": "linear"}
    hyperparameters: dict[str, Any] = schedules if trainer == "ppo" else {}
    if trainer == "sac" and entry.keys() & _SAC_UPDATE_KEYS:
        hyperparameters["steps_per_update"] = _steps_per_update(entry, notices)
    network: dict[str, Any] = {"memory": _memory(entry)}
    behavior: dict[str, Any] = {"trainer_type": trainer, "hyperparameters": hyperparameters}
    behavior["network_settings"] = network

    places = dict.fromkeys(_keys(BehaviorSettings) - behavior.keys(), behavior)
    places |= dict.fromkeys(_keys(NetworkSettings) - network.keys(), network)
    places |= dict.fromkeys(_hyperparameter_keys(trainer), hyperparameters)
    of_any_trainer = set(_SAC_UPDATE_KEYS).union(*map(_hyperparameter_keys, TRAINER_TYPES))
    for key, value in entry.items():
        if key in places:
            places[key][key] = _updated_block(key, value, notices)
        elif key in of_any_trainer:
            notices.append(f"{key!r} is ignored where the trainer is {trainer}.")
        elif key in _UNREAD_KEYS:
            notices.append(f"a behaviour's own {key!r} is ignored, as it was by ML-Agents 0.15.")
        else:
            known = [*places, *Memory.model_fields, "trainer", "use_recurrent"]
            nearest = difflib.get_close_matches(str(key), known, n=1, cutoff=0.75)
            remedy = f"Did you mean {nearest[0]!r}?" if nearest else "Remove it"
            raise ValueError(f"the key {key!r} has no counterpart in today's settings. {remedy}")
    return behavior


def _memory(entry: dict[str, Any]) -> dict[str, Any] | None:
    """Takes the keys of the LSTM out of `entry`."""
    sizes = {key: entry.pop(key) for key in Memory.model_fields if key in entry}
    return sizes if _take(entry, "use_recurrent", bool, False) else None


def _steps_per_update(entry: dict[str, Any], notices: list[str]) -> float:
    """Takes SAC's two keys for the rate of updates out of `entry`."""
    notices.append(
        "'train_interval' / 'num_update' becomes steps_per_update, which counts the steps of "
        "every agent. To update as seldom as ML-Agents 0.15 did, multiply 'train_interval' by "
        "the number of agents."
    )
    return _take(entry, "train_interval", Positive, 1) / _take(entry, "num_update", Positive, 1)


def _take(entry: dict[str, Any], key: str, kind: Any, default: Any) -> Any:
    value = entry.pop(key, default)
    try:
        return pydantic.TypeAdapter(kind).validate_python(with_booleans(value))
    except pydantic.ValidationError as error:
        raise ValueError(f"{key}: {error.errors()[0]['msg']}, but is {value!r}") from None


def _updated_block(key: str, value: Any, notices: list[str]) -> Any:
    if key not in _BLOCKS or not isinstance(value, Mapping):
        return value
    block = dict(value)
    if key == "self_play" and "play_against_current_self_ratio" in block:
        block["play_against_latest_model_ratio"] = block.pop("play_against_current_self_ratio")
    if key == "reward_signals" and block.pop("reward_signal_num_update", None) is not None:
        notices.append("'reward_signal_num_update' has no counterpart, and is ignored.")
    return block


def _keys(section: type[Section]) -> set[str]:
    return {*section.model_fields, *section.ignored}


def _hyperparameter_keys(trainer: str) -> set[str]:
    return _keys(TRAINER_TYPES[trainer].hyperparameters_class())
