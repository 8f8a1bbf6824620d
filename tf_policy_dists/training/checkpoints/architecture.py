"""Finds how a network differs from a checkpoint's, even if their weights have the same shapes."""

from __future__ import annotations

import itertools
import re
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from tf_policy_dists.training.checkpoints import upgrade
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


def arrays_to_resume(
    checkpoint: Checkpoint, header: Header, policy: keras.Model, variables: Variables
) -> Arrays:
    """All of `checkpoint`'s arrays. Raises unless it fits the run that the other arguments give."""
    remedy = "Resume with the environment, model and network settings that the run started with."
    types = (checkpoint.header.trainer_type, header.trainer_type)
    if types[0] != types[1]:
        raise _mismatch(checkpoint, Difference("trainer_type", *types), remedy)
    if difference := _signal_difference(checkpoint.header, header):
        remedy = "To change the reward signals, start a new run with `initialize_from`."
        raise _mismatch(checkpoint, difference, remedy)
    return _fitting_arrays(checkpoint, header, policy, variables, remedy, lambda _: True)


def arrays_to_start_from(
    checkpoint: Checkpoint, header: Header, policy: keras.Model, variables: Variables
) -> Arrays:
    """The weights of all networks, or only the policy's if the algorithm or the rewards differ."""
    takes_all = checkpoint.header.trainer_type == header.trainer_type
    takes_all &= not _signal_difference(checkpoint.header, header)

    def is_wanted(name: str) -> bool:
        group = name.partition("/")[0]
        return group == "policy" or (takes_all and group != "optimizer")

    remedy = (
        "To start from its weights, use its model, and the network settings in its "
        "configuration.yaml, since defaults differ between environments and releases."
    )
    return _fitting_arrays(checkpoint, header, policy, variables, remedy, is_wanted)


def _fitting_arrays(
    checkpoint: Checkpoint,
    header: Header,
    policy: keras.Model,
    variables: Variables,
    remedy: str,
    is_wanted: Callable[[str], bool],
) -> Arrays:
    """The arrays whose names are wanted. Raises unless they are of the present run's networks."""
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
        raise _mismatch(checkpoint, difference, remedy)
    return arrays


def _mismatch(checkpoint: Checkpoint, difference: Difference, remedy: str) -> ValueError:
    """The error for a checkpoint of other networks."""
    saved, present = map(reprlib.repr, (difference.saved, difference.present))
    return ValueError(
        f"{checkpoint.path} doesn't fit this run: {difference.subject} is {saved} there and "
        f"{present} here. {remedy}"
    )


def _signal_difference(saved_header: Header, present_header: Header) -> Difference | None:
    saved, present = saved_header.reward_signals, present_header.reward_signals
    if list(saved) != list(present):
        return Difference("reward_signals", list(saved), list(present))
    return next(differences(saved, present, "reward_signals"), None)


def layer_differences(saved_config: Any, model: keras.Model) -> Iterator[Difference]:
    """Compares the classes and options of `model`'s layers with a saved model's Keras config."""
    configs = saved_config, keras.saving.serialize_keras_object(model)
    saved, present = map(upgrade.comparable_config, configs)
    return differences(saved, present, "the model")


def differences(saved: Any, present: Any, subject: str) -> Iterator[Difference]:
    """Yields the differences between two configs.

    Keys that only one side has are skipped, since releases add keys.
    """
    if isinstance(saved, dict) and isinstance(present, dict):
        if saved.get("class_name") != present.get("class_name"):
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
