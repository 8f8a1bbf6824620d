"""Checks that demonstrations fit a policy and its environment, and lays them out for the policy."""

from __future__ import annotations

import logging
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import tensorflow as tf

from tf_policy_dists.spaces.description import describe_space
from tf_policy_dists.specs.action_spaces import (
    ArraySpace,
    Space,
    check_action_spaces_match,
    subspaces,
)
from tf_policy_dists.specs.names import TreePath, leaves, tensor_name
from tf_policy_dists.training.demonstrations.recording import Recording, refusal
from tf_policy_dists.training.envs.action_masks import without_mask
from tf_policy_dists.training.networks.policy_network import PolicyNetwork, nested_spaces

logger = logging.getLogger(__name__)

_REMEDY = "Use demonstrations that were recorded in this environment, with the same wrappers."
_Parts = dict[TreePath, gymnasium.Space]


class ExpertSteps(NamedTuple):
    """T steps of an expert, laid out like those of a `Trajectory`.

    Attributes:
        inputs: The policy's observations and masks, by input name. There is no recurrent state.
        actions: Nested, shaped and typed like the heads' samples, and within the action space.
        ends_episode, terminated, starts_sequence: As in a `Recording`.
    """

    inputs: dict[str, np.ndarray]
    actions: Any
    ends_episode: np.ndarray
    terminated: np.ndarray
    starts_sequence: np.ndarray


def steps_for(recording: Recording, policy: PolicyNetwork, action_space: Space) -> ExpertSteps:
    """The steps of `recording` for `policy`. Raises ValueError if they are of other spaces."""
    if recording.is_normalized:
        raise refusal(
            recording.source,
            "were recorded behind NormalizeObservation, whose statistics are lost, so they can't "
            "teach a policy that takes raw observations. Record them without that wrapper.",
        )
    inputs = _observations(recording, policy)
    parts = _actions(recording, action_space)
    specs = policy.action_specs
    shaped = [
        part.reshape(-1, *spec.shape[1:]).astype(spec.dtype.as_numpy_dtype)
        for part, spec in zip(parts, tf.nest.flatten(specs), strict=True)
    ]
    return ExpertSteps(
        inputs | _masks(recording, policy),
        tf.nest.pack_sequence_as(specs, shaped),
        recording.ends_episode,
        recording.terminated,
        recording.starts_sequence,
    )


def require_unchanged_actions(policy: PolicyNetwork, feature: str) -> None:
    """Raises if the model alters a head's sample, which then isn't comparable with an expert's."""
    for head in policy.contract.heads:
        if head.is_action_changed:
            raise ValueError(
                f"{feature} compares the head's actions with recorded ones, but the model changes "
                f"the `sample` of {head.label}. Give the head bounds instead."
            )


def array_spaces(space: Space) -> list[ArraySpace]:
    """The parts of nested Dicts and Tuples, in the order of `tf.nest.flatten`."""
    if parts := subspaces(space):
        return [leaf for part in parts.values() for leaf in array_spaces(part)]
    return [ArraySpace(space)]


def _observations(recording: Recording, policy: PolicyNetwork) -> dict[str, np.ndarray]:
    recorded = dict(leaves(nested_spaces(without_mask(recording.observation_space))))
    wanted = {path: policy.spaces[name] for name, path in policy.observation_paths.items()}
    sources = _source_paths(recorded, wanted)
    if not sources:
        raise refusal(
            recording.source,
            f"have {_summary(recorded)}, but the environment has {_summary(wanted)}. {_REMEDY}",
        )
    arrays, inputs = dict(leaves(recording.observations)), {}
    for name, path in policy.observation_paths.items():
        spec = policy.input_specs[name]
        rows = arrays[sources[path]].reshape(recording.size, *spec.shape[1:])
        inputs[name] = rows.astype(spec.dtype.as_numpy_dtype, copy=False)
    return inputs


def _source_paths(recorded: _Parts, wanted: _Parts) -> dict[TreePath, TreePath]:
    """Where each wanted part of the observation was recorded. Empty unless all of them were.

    The environment may be behind a wrapper that keeps only some parts of a Dict, or picks one.
    """
    in_a_dict = [path for path in recorded if any(isinstance(key, str) for key in path)]
    if () in wanted and in_a_dict:
        fitting = [path for path in in_a_dict if _is_same_observation(recorded[path], wanted[()])]
        return {(): fitting[0]} if len(fitting) == 1 else {}
    fits = recorded.keys() - in_a_dict <= wanted.keys() and all(
        path in recorded and _is_same_observation(recorded[path], part)
        for path, part in wanted.items()
    )
    return {path: path for path in wanted} if fits else {}


def _is_same_observation(recorded: gymnasium.Space, wanted: gymnasium.Space) -> bool:
    if isinstance(recorded, gymnasium.spaces.Text):
        return False
    if isinstance(recorded, gymnasium.spaces.Box) and isinstance(wanted, gymnasium.spaces.Box):
        # Pixels from 0 to 1 are no substitute for bytes, but the bounds of a Box are often loose.
        kinds_match = (recorded.dtype.kind == "f") == (wanted.dtype.kind == "f")
        return kinds_match and recorded.shape == wanted.shape
    one, other = (ArraySpace(describe_space(space)) for space in (recorded, wanted))
    return one.shape == other.shape and np.array_equal([one.low, one.high], [other.low, other.high])


def _summary(spaces: _Parts) -> str:
    def described(space: gymnasium.Space) -> str:
        is_box = isinstance(space, gymnasium.spaces.Box)
        return f"{space.dtype} {space.shape}" if is_box else str(space)

    return " and ".join(
        f"`{tensor_name(('observation', *path))}` as {described(space)}"
        for path, space in spaces.items()
    )


def _masks(recording: Recording, policy: PolicyNetwork) -> dict[str, np.ndarray]:
    if not policy.contract.roles.masks:
        return {}
    try:
        masks = policy.read_masks(recording.action_mask, recording.size)
    except ValueError as error:
        raise refusal(recording.source, f"have action masks that don't fit. {error}") from None
    return {
        name: mask.astype(policy.input_specs[name].dtype.as_numpy_dtype)
        for name, mask in masks.items()
    }


def _actions(recording: Recording, space: Space) -> list[np.ndarray]:
    """Each part of the action, as [T, size]. Environments clip an action, and so does this."""
    recorded = describe_space(recording.action_space)
    if not _is_same_action(recorded, space):
        raise refusal(
            recording.source,
            f"have the action space {recording.action_space}, but it should be {space}. {_REMEDY}",
        )
    parts, is_clipped = [], np.zeros(recording.size, bool)
    for array, part in zip(tf.nest.flatten(recording.actions), array_spaces(space), strict=True):
        rows = array.reshape(recording.size, -1)
        parts.append(rows.clip(part.low, part.high))
        is_clipped |= ~np.isclose(parts[-1], rows).all(-1)
    if is_clipped.all():
        raise refusal(recording.source, f"have no action within the bounds of {space}. {_REMEDY}")
    if is_clipped.any():
        logger.warning(
            "%d of the %d actions in %s are outside the action space, and are clipped to it.",
            *(is_clipped.sum(), recording.size, recording.source),
        )
    return parts


def _is_same_action(recorded: Space, wanted: Space) -> bool:
    try:
        check_action_spaces_match(recorded, wanted)
    except ValueError:
        return False
    for one, other in zip(array_spaces(recorded), array_spaces(wanted), strict=True):
        bounds = np.array([[one.low, one.high], [other.low, other.high]], np.float64)
        # Other bounds mean other units, as behind a RescaleAction wrapper.
        if not np.allclose(*bounds[:, np.isfinite(bounds).all(0)]):
            return False
    return True
