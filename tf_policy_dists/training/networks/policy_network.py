"""Connects a policy model to the observations and action masks of one behaviour."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.layers.structured.parameterized import ParameterizedHead
from tf_policy_dists.masks.inputs import MaskReader
from tf_policy_dists.model import graphs
from tf_policy_dists.model.normalizers import Normalizers, record_training
from tf_policy_dists.model.policy_model import contract_of
from tf_policy_dists.model.sublayers import layers_within
from tf_policy_dists.specs.action_spaces import has_open_sizes
from tf_policy_dists.specs.names import TreePath, leaves, parent_paths, tensor_name

Tensors = dict[str, tf.Tensor]


def nested_spaces(space: gymnasium.Space) -> Any:
    """`space` as plain dicts and tuples of simple spaces."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: nested_spaces(part) for key, part in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(nested_spaces(part) for part in space)
    return space


class PolicyNetwork:
    """A policy model, with the part of the environment's step that feeds each of its inputs.

    Args:
        model: A Keras model that ends in heads, or a `PolicyModel`.
        observation_space: One agent's observation.
        mask: One batch of the environment's action masks, or None if it gives none.
        added_normalizers: The normalisers that the trainer put before a user's model, by input.

    Attributes:
        contract: Runs the model, and knows the role of each tensor.
        observation_paths: For each observation input, the keys that lead to its part.
        spaces: The space of each observation input.
        has_masks: Whether the environment gives action masks.
        input_specs: The shape and dtype in which each input is stored.
    """

    def __init__(
        self,
        model: keras.Model,
        observation_space: gymnasium.Space,
        mask: Any,
        added_normalizers: Normalizers | None = None,
    ) -> None:
        self.model, self.contract = model, contract_of(model)
        self._added_normalizers = added_normalizers or {}
        roles = self.contract.roles
        parts = dict(leaves(nested_spaces(observation_space)))
        paths = _match_observations(roles.observations, list(parts))
        if set(paths.values()) != set(parts):
            wanted = [tensor_name(("observation", *path)) for path in parts]
            advice = (
                f" Of those, {list(roles.masks)} are action masks, not observations. An "
                "observation's key for its mask must be `action_mask`."
            )
            raise ValueError(
                f"`model` needs one input for each part of the observation: {wanted}. "
                f"Its inputs are {list(self.contract.input_specs)}.{advice if roles.masks else ''}"
            )
        if unfed := [name for name in roles.observations if name not in paths]:
            raise ValueError(
                f"The observation has no part for the inputs {unfed} of `model`. If they are "
                "recurrent state, return `next_NAME` for each, or use tpd.PolicyModel(state=...)."
            )
        self.observation_paths = paths
        self.spaces = {name: parts[path] for name, path in paths.items()}

        self.has_masks = mask is not None
        if self.has_masks and not roles.masks:
            raise ValueError(
                "The environment gives action masks, but `model` has no input for them. Add a "
                "keras.Input, and pass it to the head as `action_mask`."
            )
        self.input_specs = dict(self.contract.input_specs)
        self.input_specs |= {name: self._observation_spec(name) for name in paths}
        rows = next((len(part) for _, part in leaves(mask)), 1)
        first = {name: np.empty((rows, *self.input_specs[name].shape[1:])) for name in paths}
        description = self.contract.describe()
        for name, array in MaskReader(description).read(mask, {}, first).items():
            # The first mask fixes any size that the model leaves open.
            shape = description["inputs"][name]["shape"] = [None, *array.shape[1:]]
            self.input_specs[name] = tf.TensorSpec(shape, self.input_specs[name].dtype)
        self._mask_reader = MaskReader(description)
        # Some heads accept a mask that allows nothing, so `breaks_own_masks` can't judge theirs.
        heads = layers_within(model, PolicyHead)
        may_be_empty = has_open_sizes(self.contract.action_space) or any(
            isinstance(head, ParameterizedHead) or getattr(head, "optional_branches", ())
            for head in heads
        )
        self._own_masks = set() if may_be_empty else roles.masks.keys() - self.contract.limit_inputs

    @functools.cached_property
    def action_specs(self) -> Any:
        """The heads' samples, nested like the action, with the sizes that `input_specs` fix."""
        heads = self.contract.heads
        specs = heads.join(head.sample for head in heads)
        if all(spec.shape[1:].is_fully_defined() for spec in tf.nest.flatten(specs)):
            return specs

        def samples(inputs: Tensors) -> Any:
            run = self.contract.run(inputs, seed=0, deterministic=True)
            return heads.join(output["sample"] for output in run.head_outputs)

        traced = graphs.trace(samples, self.input_specs).get_concrete_function()
        return tf.nest.map_structure(tf.TensorSpec.from_tensor, traced.structured_outputs)

    def record_training(self) -> None:
        """Records in the model's heads that it is trained, and behind which normalisers."""
        record_training(self.model, self._added_normalizers)

    def read_masks(self, mask: Any, rows: int) -> dict[str, np.ndarray]:
        """Each mask input for a batch of `rows` agents. A `mask` of None allows every action."""
        return self._mask_reader.read(mask, {}, {"rows": np.empty(rows)})

    def breaks_own_masks(self, inputs: Sequence[np.ndarray]) -> np.ndarray | np.bool_:
        """Bool [B]: whether a mask that the model applies by itself leaves a branch nothing.

        No head sees such a mask, so `valid` may not show it. `inputs` follow `input_specs`.
        """
        found: Any = np.False_
        if not self._own_masks:  # The usual case, and this runs at every step.
            return found
        for name, array in zip(self.input_specs, inputs, strict=True):
            if name in self._own_masks:
                found = found | self._mask_reader.slots[name].has_empty_branch(array)
        return found

    def regularization_loss(self) -> tf.Tensor:
        """The sum of the model's own losses, from its latest call."""
        losses = self.contract.model.losses
        return sum((tf.cast(loss, tf.float32) for loss in losses), tf.constant(0.0))

    def _observation_spec(self, name: str) -> tf.TensorSpec:
        spec, space = self.contract.input_specs[name], self.spaces[name]
        row = spec.shape[1:]
        if row.is_compatible_with(space.shape):
            row = space.shape
        elif row.num_elements() != math.prod(space.shape):
            raise ValueError(
                f"The input {name!r} has rows of shape {row}, but the environment gives "
                f"{space.shape}. Give its keras.Input that shape."
            )
        # As bytes, images take a quarter of the memory in the buffers.
        return tf.TensorSpec([None, *row], tf.uint8 if space.dtype == np.uint8 else spec.dtype)


def _match_observations(names: Sequence[str], paths: Sequence[TreePath]) -> dict[str, TreePath]:
    """Pairs inputs with the parts of an observation: by key for a Dict, and otherwise in order."""
    by_name = {tensor_name(path): path for path in paths}
    # A model may hold the whole observation under keys that the environment doesn't know.
    for outer_keys in sorted(parent_paths(names), key=lambda keys: (len(keys), keys)):
        inner = {name: name.removeprefix(f"{outer_keys}/") for name in names}
        if by_name.keys() <= set(inner.values()):
            return {name: by_name[keys] for name, keys in inner.items() if keys in by_name}
    has_keys = any(isinstance(key, str) for path in paths for key in path)
    # Guessing which key belongs to which input could swap two parts without an error.
    return {} if has_keys and len(paths) > 1 else dict(zip(names, paths, strict=False))
