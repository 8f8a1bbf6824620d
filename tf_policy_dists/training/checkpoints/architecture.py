"""Finds how a network differs from a checkpoint's, even if their weights have the same shapes."""

from __future__ import annotations

import itertools
import json
import re
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from tf_policy_dists.training.checkpoints.files import Checkpoint
from tf_policy_dists.training.checkpoints.state import WINDOW, Arrays, Header
from tf_policy_dists.training.networks.variable_names import Variables
from tf_policy_dists.training.settings.networks import NetworkSettings
from tf_policy_dists.training.settings.rewards import RewardSignals

# Entries of a Keras config that don't change what trained weights compute, that only give a
# variable its first value, or that differ from one process to the next.
_IRRELEVANT = re.compile(
    r"name|module|registered_name|shared_object_id|inbound_nodes|(input|output)_layers|function"
    r"|(build|compile)_config|dtype|trainable|seed|validate_args|rate|.*dropout"
    r"|.*(initializer|regularizer|constraint)|temperature|epsilon|noise_sigma"
)
# Keras's classes, and those that our networks have in their place, which compute the same.
_REPLACED_CLASSES = {"InputLayer": "SpaceInput", "Silu": "Activation"}


class Difference(NamedTuple):
    """Something that has one value in a checkpoint, and another in this run."""

    subject: str
    saved: Any
    present: Any


def shaping_settings(settings: NetworkSettings) -> dict[str, Any]:
    """The settings that decide what the networks compute. The head's show in its own config."""
    keys = {"normalize", "hidden_units", "num_layers", "vis_encode_type", "activation"}
    keys |= {"goal_observations", "variable_length_observations", "points_at"}
    memory_size = settings.memory and settings.memory.memory_size
    return settings.model_dump(mode="json", include=keys) | {"memory_size": memory_size}


def shaping_signal_settings(signals: RewardSignals) -> dict[str, dict[str, Any]]:
    """For each reward signal in use, the settings that decide what its networks compute."""
    return {
        key: block.model_dump(include={"use_actions", "use_vail"})
        | (shaping_settings(x) if (x := getattr(block, "network_settings", None)) else {})
        for key, block in signals.in_use.items()
    }


def fitting_arrays(
    checkpoint: Checkpoint,
    header: Header,
    policy: keras.Model,
    variables: Variables,
    remedy: str,
    is_wanted: Callable[[str], bool] = lambda _: True,
) -> Arrays:
    """The wanted arrays of `checkpoint`. Raises unless it is of the present run's networks.

    Args:
        checkpoint: The checkpoint.
        header, policy, variables: The present run's.
        remedy: The last sentence of the error.
        is_wanted: Says by name which arrays are to be restored.
    """
    arrays = {name: x for name, x in checkpoint.arrays(variables).items() if is_wanted(name)}
    saved = {name: x.shape for name, x in arrays.items() if not name.startswith(f"{WINDOW}/")}
    present = {name: tuple(x.shape) for name, x in variables.items() if is_wanted(name)}
    found = itertools.chain(
        differences(
            checkpoint.header.network_settings, header.network_settings, "network_settings"
        ),
        layer_differences(checkpoint.policy_config(), policy),
        (
            Difference(name, saved.get(name, "absent"), present.get(name, "absent"))
            for name in (*present, *saved)
            if saved.get(name) != present.get(name)
        ),
    )
    if difference := next(found, None):
        raise mismatch(checkpoint, difference, remedy)
    return arrays


def mismatch(checkpoint: Checkpoint, difference: Difference, remedy: str) -> ValueError:
    """The error for a checkpoint of other networks."""
    saved, present = map(reprlib.repr, (difference.saved, difference.present))
    return ValueError(
        f"{checkpoint.path} doesn't fit this run: {difference.subject} is {saved} there and "
        f"{present} here. {remedy}"
    )


def signal_difference(saved: dict[str, Any], present: dict[str, Any]) -> Difference | None:
    """The first difference between two results of `shaping_signal_settings`."""
    if list(saved) != list(present):
        return Difference("reward_signals", list(saved), list(present))
    return next(differences(saved, present, "reward_signals"), None)


def layer_differences(saved_config: Any, model: keras.Model) -> Iterator[Difference]:
    """Compares the classes and options of `model`'s layers with a saved model's Keras config."""
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(model)))
    return differences(saved_config, config, "the model")


def differences(saved: Any, present: Any, subject: str) -> Iterator[Difference]:
    """Yields the differences between two configs.

    Keys that only one side has are skipped, since releases add keys.
    """
    saved, present = _function_name(saved), _function_name(present)
    if isinstance(saved, dict) and isinstance(present, dict):
        if _class_of(saved) != _class_of(present):
            yield Difference(subject, saved.get("class_name"), present.get("class_name"))
            return
        owner = saved.get("class_name", subject)
        for key in saved:
            if key in present and key != "class_name" and not _IRRELEVANT.fullmatch(key):
                part = owner if key == "config" else f"{owner}.{key}"
                yield from differences(saved[key], present[key], part)
    elif isinstance(saved, list) and isinstance(present, list):
        for index, (old, new) in enumerate(zip(saved, present, strict=False)):
            yield from differences(old, new, f"{subject}[{index}]")
        if len(saved) != len(present):
            yield Difference(f"the length of {subject}", len(saved), len(present))
    elif saved != present:
        yield Difference(subject, saved, present)


def _function_name(config: Any) -> Any:
    """Our `silu` computes the same as Keras's."""
    name = config.get("config") if isinstance(config, dict) else None
    return "silu" if name in ("silu", "tf_policy_dists>silu") else config


def _class_of(config: dict[str, Any]) -> Any:
    name = config.get("class_name")
    return _REPLACED_CLASSES.get(str(name), name)
