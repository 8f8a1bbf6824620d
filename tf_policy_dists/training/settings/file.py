"""Reads settings from YAML or a dict, and writes them back."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pydantic

from tf_policy_dists.specs.numbers import python_number
from tf_policy_dists.storage import local_path
from tf_policy_dists.training.settings.behavior import BehaviorSettings, settings_class
from tf_policy_dists.training.settings.defaults import Defaults, behavior_defaults, run_defaults
from tf_policy_dists.training.settings.flat_layout import from_flat, is_flat
from tf_policy_dists.training.settings.schema import CheckpointSettings, Settings, without_team
from tf_policy_dists.training.settings.section import Section, with_booleans
from tf_policy_dists.training.settings.yaml_text import (
    MAX_DEPTH,
    MAX_VALUES,
    as_yaml,
    parse_yaml,
    read_yaml,
)

Config = str | os.PathLike[str] | Mapping[str, Any]
_Section = TypeVar("_Section", bound=Section)

# For these blocks null means "off", so a behaviour can use it to undo `default_settings`.
_OPTIONAL_BLOCKS = ("memory", "evaluation", "self_play", "behavioral_cloning")
# A file changes these sections key by key. It replaces others, such as `agents`, whole.
_RUN_SECTIONS = ("env_settings", "engine_settings", "checkpoint_settings")
# A run's record spells out every key of each behaviour, and must itself be readable.
_MAX_BEHAVIORS = 500
_MAX_INHERITED_VALUES = 5 * MAX_VALUES


def load_settings(
    config: Config | None,
    behavior_overrides: Mapping[str, Any] | None = None,
    *,
    defaults: Defaults = "gymnasium",
    resumed: str | None = None,
    **section_overrides: Mapping[str, Any],
) -> Settings:
    """Validates a YAML file or a dict of the same layout, and fills in what it leaves out.

    Args:
        config: The path of the file, or the dict. None is the same as an empty dict.
        behavior_overrides: Values that replace every behaviour's. A value of None is skipped.
        defaults: Whose defaults apply, unless `config` has the key `defaults`.
        resumed: The text of a run's configuration.yaml. Its values take the place of all defaults.
        **section_overrides: Values for top-level sections such as `env_settings`, by name.
    """
    source, given = _read({} if config is None else config)
    if (stated_defaults := given.pop("defaults", None)) is None:
        stated_defaults = defaults
    defaults = _validated(Settings, {"defaults": stated_defaults}, source).defaults
    inherits = not is_flat(given)
    if not inherits:
        largest = max(_size(entry, source) for entry in given.values())
        _check_inherited_size(len(given), largest, source)
        given = from_flat(given, source)

    base = run_defaults(defaults) if resumed is None else _read_record(resumed)
    resolved = base | given
    for key in {*_RUN_SECTIONS, *section_overrides}:
        section = _merged(base, {key: given.get(key)})[key]
        resolved[key] = _merged(section, _stated(section_overrides.get(key, {})))
    everywhere = _stated(behavior_overrides or {})

    def behavior(stated: Any, recorded: Any, *place: str) -> BehaviorSettings:
        stated = _with_inherited(_merged(stated, everywhere), recorded)
        try:
            trainer = settings_class(stated)
        except ValueError as error:
            raise ValueError(f"Can't use {source}:\n  {'.'.join(place)}: {error}") from None
        if recorded is None:
            stated = _merged(behavior_defaults(defaults, trainer, stated), stated)
        return _validated(trainer, stated, source, *place)

    shared, recorded_shared = given.get("default_settings"), base.get("default_settings")
    entries = _entries(given, base, source)
    _check_inherited_size(len(entries), _size(shared, source), source)
    if shared is not None or recorded_shared or not entries:
        stated = {} if shared is None else shared
        resolved["default_settings"] = behavior(stated, recorded_shared, "default_settings")
    # Behaviours inherit the values that follow from other keys of `default_settings`, unless the
    # run is resumed: its configuration.yaml already holds what each behaviour inherited.
    has_implied = shared is not None and resumed is None
    implied = resolved["default_settings"].implied_values() if has_implied else {}
    stated_self_play = shared.get("self_play") if shared and implied else None
    if defaults == "gymnasium" and "save_steps" not in (stated_self_play or {}):
        # Our intervals of self-play follow from `max_steps`, which a behaviour may change.
        implied.pop("self_play", None)
    resolved["behaviors"] = {}
    for name, (own, recorded) in entries.items():
        if inherits and isinstance(own, Mapping):
            in_changed_blocks = {key: block for key, block in implied.items() if own.get(key)}
            own = _with_inherited(own, _merged(shared, in_changed_blocks))
        resolved["behaviors"][name] = behavior(own, recorded, "behaviors", str(name))
    return _validated(Settings, resolved, source)


def checkpoint_settings_in(config: Config | None) -> CheckpointSettings:
    """Reads only the block that says where a run is, since a resume completes the other keys."""
    source, given = _read({} if config is None else config)
    block = given.get("checkpoint_settings")
    if isinstance(block, dict):  # `load_settings` gives the notice about ignored keys.
        block = {key: block[key] for key in block if key not in CheckpointSettings.ignored}
    return _validated(CheckpointSettings, block, source, "checkpoint_settings")


def settings_as_yaml(settings: Settings) -> str:
    """Returns every setting, defaults included, as YAML that `load_settings` reads back."""
    data = settings.model_dump(mode="json")
    # A behaviour that lacks one of the default reward signals must not inherit it when read back.
    signals = settings.default_settings.reward_signals.in_use if settings.default_settings else {}
    for behavior in data["behaviors"].values():
        behavior["reward_signals"] = dict.fromkeys(signals, False) | behavior["reward_signals"]
    return as_yaml(data)


def _read(config: Config) -> tuple[str, dict[str, Any]]:
    """The name of `config` for messages, and a copy of its content in Python's own types."""
    if isinstance(config, Mapping):
        source, given = "the settings", config
    elif isinstance(config, str | os.PathLike):
        source, given = str(config), _read_file(local_path(config))
    else:
        raise TypeError(
            "`config` must be the path of a YAML file, or a dict of the same layout. "
            f"Received: {config!r}. Give a model of your own as `model=`."
        )
    _size(given, source)
    return source, _plain(given)


def _read_file(path: Path) -> Mapping[str, Any]:
    if not path.exists():
        raise FileNotFoundError(
            f"The settings file {path} does not exist. `config` must be a path, or a dict."
        )
    given = read_yaml(path)
    if not isinstance(given, Mapping):
        content = "nothing" if given is None else reprlib.repr(given)
        raise ValueError(f"{path} must hold keys such as 'behaviors', but holds {content}.")
    return given


def _read_record(text: str) -> dict[str, Any]:
    record = parse_yaml(text, "the run's configuration.yaml", keys_are_text=True)
    if not isinstance(record, dict) or not isinstance(record.get("behaviors") or {}, dict):
        raise ValueError("The run's configuration.yaml is damaged. Restore it from a backup.")
    return record


def _size(data: Any, source: str) -> int:
    """Counts the values in `data`, and refuses a dict that is endless, such as one in itself."""
    waiting, count = [(data, 0)], 0
    while waiting:
        value, depth = waiting.pop()
        count += 1 + (len(value) // 100 if isinstance(value, str) else 0)
        if depth > MAX_DEPTH or count > _MAX_INHERITED_VALUES:
            raise ValueError(
                f"Can't use {source}: the limits are {MAX_DEPTH} levels of nesting and "
                f"{_MAX_INHERITED_VALUES:,} values."
            )
        if isinstance(value, Mapping):
            value = [*value, *value.values()]
        if isinstance(value, list | tuple):
            waiting.extend((part, depth + 1) for part in value)
    return count


def _check_inherited_size(behaviors: int, inherited_values: int, source: str) -> None:
    if behaviors > _MAX_BEHAVIORS or behaviors * inherited_values > _MAX_INHERITED_VALUES:
        raise ValueError(
            f"Can't use {source}: {behaviors:,} behaviours would each inherit {inherited_values:,} "
            f"keys and values. The limits are {_MAX_BEHAVIORS:,} behaviours, and "
            f"{_MAX_INHERITED_VALUES:,} in all."
        )


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {python_number(key): _plain(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.tolist() if isinstance(value, np.ndarray) else python_number(value)


def _stated(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _plain(value) for key, value in overrides.items() if value is not None}


def _entries(given: dict[str, Any], record: dict[str, Any], source: str) -> dict[Any, Any]:
    """For each behaviour's name, its keys in `given`, and its values in `record` or None."""
    stated, recorded = given.get("behaviors") or {}, record.get("behaviors") or {}
    if not isinstance(stated, Mapping):
        _validated(Settings, {"behaviors": stated}, source)  # Raises.
    # A lone entry serves the only behaviour whatever its name, so a new file may rename it.
    is_whole = given.get("default_settings") is not None or not record.get("default_settings")
    if is_whole and len(stated) == len(recorded) == 1:
        recorded = dict(zip(stated, recorded.values(), strict=True))

    def entry(entries: Mapping[Any, Any], name: Any, fallback: Any) -> Any:
        found = entries.get(name if name in entries else without_team(str(name)))
        return fallback if found is None else found

    return {
        name: (entry(stated, name, {}), entry(recorded, name, record.get("default_settings")))
        for name in {**stated, **recorded}
    }


def _with_inherited(own: Any, inherited: Any) -> Any:
    """A behaviour of another trainer type inherits only the hyperparameters that its type has."""
    match own, inherited:
        case {"trainer_type": _}, {"hyperparameters": {**values}}:
            try:
                keys = settings_class(own).hyperparameters_class().model_fields
            except ValueError:
                return own  # Validation reports the unknown type.
            kept = {key: value for key, value in values.items() if key in keys}
            inherited = {**inherited, "hyperparameters": kept}
    return _merged(inherited, own)


def _merged(base: Any, changes: Any) -> Any:
    """Applies `changes` to `base`, block by block. Validation reports whatever is malformed."""
    if not isinstance(changes, Mapping):
        return changes
    if not isinstance(base, Mapping):
        # A block replaces a word for "off". Anything else that isn't a block is a fault to report.
        return changes if base is None or with_booleans(base) is False else base
    merged = dict(base)
    for key, change in changes.items():
        is_empty_block = change is None and isinstance(base.get(key), Mapping)
        if not is_empty_block or key in _OPTIONAL_BLOCKS:
            merged[key] = _merged(base.get(key), change)
    return merged


def _validated(section: type[_Section], given: Any, source: str, *place: str) -> _Section:
    try:
        return section.model_validate(given)
    except pydantic.ValidationError as error:
        faults = "".join(f"\n  {_describe(fault, place):.1000}" for fault in error.errors()[:10])
        raise ValueError(f"Can't use {source}:{faults}") from None


def _describe(fault: Any, place: tuple[str, ...]) -> str:
    where = ".".join(map(str, (*place, *fault["loc"]))) or "top level"
    if fault["type"] == "value_error":
        return f"{where}: {fault['ctx']['error']}"
    is_block = fault["type"] in ("model_type", "dict_type")
    rule = "must be a block of keys" if is_block else fault["msg"]
    return f"{where}: {rule}, but is {reprlib.repr(fault['input'])}"
