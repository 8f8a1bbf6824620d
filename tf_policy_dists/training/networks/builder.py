"""Builds the policy and critic networks that the settings describe."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import keras
import numpy as np

from tf_policy_dists.layers.activations import activation_named
from tf_policy_dists.layers.discrete.pointer import PointerHead
from tf_policy_dists.layers.normalization import RunningNormalizer
from tf_policy_dists.layers.peak_scaling import PeakScaling
from tf_policy_dists.layers.structured.per_unit import PerUnitHead
from tf_policy_dists.model.sublayers import with_sublayers
from tf_policy_dists.spaces.observations import inputs_for_space
from tf_policy_dists.specs.names import TreePath, leaves, tensor_name
from tf_policy_dists.training.envs.environment import SensorType
from tf_policy_dists.training.networks.attention import attend
from tf_policy_dists.training.networks.design import NetworkDesign
from tf_policy_dists.training.networks.hypernetwork import goal_conditioned_dense
from tf_policy_dists.training.networks.images import (
    ImageLayout,
    as_channels_last,
    encode_image,
    encode_image_as_ml_agents,
    image_layout,
)
from tf_policy_dists.training.networks.policy_network import PolicyNetwork, nested_spaces
from tf_policy_dists.training.settings.networks import NetworkSettings


class _Observation(NamedTuple):
    """One part of the observation: its symbolic input, its space, and the keys that lead to it."""

    tensor: Any
    space: Any
    path: TreePath


class NetworkBuilder:
    """Builds one behaviour's networks, which share their observation normalisers.

    Args:
        settings: The behaviour's `network_settings`.
        design: The rules to build by. By default, the latest.
        sensor_types: What the environment says of its observations. See `Behavior`.

    Attributes:
        normalizers: The normaliser of each input that has one, by the input's name.
    """

    def __init__(
        self,
        settings: NetworkSettings,
        design: NetworkDesign | None = None,
        sensor_types: Mapping[TreePath, SensorType] | None = None,
    ) -> None:
        self.settings, self.design = settings, design or NetworkDesign()
        self.normalizers: dict[str, RunningNormalizer | PeakScaling] = {}
        self._scaled_images: dict[str, ImageLayout] = {}
        self._sensor_types = {_key(path): kind for path, kind in (sensor_types or {}).items()}
        self._sensor_types |= dict.fromkeys(settings.goal_observations, SensorType.GOAL)
        self._sensor_types |= dict.fromkeys(
            settings.variable_length_observations, SensorType.VARIABLE_LENGTH
        )

    def with_settings(self, settings: NetworkSettings) -> NetworkBuilder:
        """A builder with other settings and new normalisers, for the same observations."""
        builder = NetworkBuilder(settings, self.design)
        builder._sensor_types = self._sensor_types | builder._sensor_types
        return builder

    def policy(
        self, space: gymnasium.Space, mask: Any, head: keras.Layer, value_outputs: int = 0
    ) -> keras.Model:
        """The standard policy model.

        Args:
            space: One agent's observation.
            mask: One batch of action masks, or None.
            head: The output layer.
            value_outputs: The width of an output "value" on the policy's features; 0 for none.
        """
        if any(isinstance(x, PerUnitHead | PointerHead) for x in with_sublayers(head)):
            raise ValueError(
                "The standard network gives one vector of features, and this head needs them for "
                "each unit or candidate. Put it on a model of your own, and give that as `model`."
            )
        observations = inputs_for_space(space)
        symbols = dict(leaves(observations))
        self._check_keys(symbols)
        named = {
            tensor_name(("observation", *path)): _Observation(symbols[path], part, path)
            for path, part in leaves(nested_spaces(space))
        }
        inputs, outputs = {"observation": observations}, {}
        features = self._body(named)

        if memory := self.settings.memory:
            inputs["state"] = keras.Input((memory.memory_size,), name="state")
            cell = keras.layers.LSTMCell(memory.memory_size // 2)
            features, state = cell(features, keras.ops.split(inputs["state"], 2, axis=-1))
            outputs["next_state"] = keras.ops.concatenate(state, axis=-1)
        if value_outputs:
            outputs["value"] = dense(value_outputs)(features)

        head_mask = None
        if mask is not None:
            head_mask, inputs["action_mask"] = _mask_inputs(mask, "action_mask")
            if _is_by_cell(head_mask, head):
                head_mask = _flat(head_mask)
        return keras.Model(inputs, {**head(features, action_mask=head_mask), **outputs})

    def critic(self, policy: PolicyNetwork, outputs: int, action_size: int = 0) -> keras.Model:
        """A model from a list of the policy's inputs, then any action, to values [B, outputs].

        The action is [B, action_size]. Of the policy's inputs, the critic reads the observations
        and the recurrent state.
        """
        inputs, states = _critic_inputs(policy)
        action = [keras.Input((action_size,))] if action_size else []
        values = dense(outputs)(self.features(policy, inputs, states + action))
        return keras.Model([*inputs.values(), *action], values)

    def encoder(self, policy: PolicyNetwork) -> keras.Model:
        """The part of a `critic` that comes before its hidden layers, with features [B, F]."""
        inputs, states = _critic_inputs(policy)
        parts, _ = self._encoded(self._observations(policy, inputs))
        return keras.Model(list(inputs.values()), keras.layers.Concatenate()(parts + states))

    def hidden_layers(self, x: Any, goals: Sequence[Any] = ()) -> Any:
        """Applies new hidden layers to the symbolic `x` [B, F]. Any `goals` condition the last."""
        settings = self.settings
        count = (
            max(settings.num_layers, 1) if self.design.follows_ml_agents else settings.num_layers
        )
        for layer in range(1, count + 1):
            if goals and layer == count:
                x = goal_conditioned_dense(
                    x, _joined(list(goals)), settings.hidden_units, settings.activation
                )
            else:
                x = dense(settings.hidden_units, settings.activation)(x)
        return x

    def features(
        self, policy: PolicyNetwork, inputs: Mapping[str, Any], extra: Sequence[Any] = ()
    ) -> Any:
        """The last hidden layer of a new network on the policy's observations.

        Args:
            policy: Says which inputs are observations.
            inputs: Symbolic tensors by input name. An observation that isn't here is left out.
            extra: Further symbolic tensors [B, F], which join the encoded observations.
        """
        return self._body(self._observations(policy, inputs), extra)

    def is_vector(self, space: gymnasium.Space, path: TreePath) -> bool:
        """Whether `normalize` applies to the part of the observation at `path`."""
        if self._sensor_types.get(_key(path)) is SensorType.VARIABLE_LENGTH:
            return False  # Its padding must stay zero.
        is_box = isinstance(space, gymnasium.spaces.Box)
        return is_box and self._image_layout(space) is None

    def normalizer(self, name: str) -> RunningNormalizer:
        """The normaliser of the vector input `name`, which is made on first use."""
        if name not in self.normalizers:
            self.normalizers[name] = RunningNormalizer()
        return self.normalizers[name]

    def image_scale(self, name: str, space: gymnasium.Space) -> Any:
        """The factor that brings an image input to about 0 to 1; for any other input, 1."""
        if isinstance(scaling := self.normalizers.get(name), PeakScaling):
            peak = keras.ops.max(scaling.peak)
            return 1 / keras.ops.where(peak > 0, peak, scaling.bound)
        layout = self._image_layout(space)
        return layout.scale if layout else 1.0

    def one_hot(self, indices: Any, sizes: Any) -> Any:
        """Floats [B, sum of sizes], for `indices` [B, ...], each from 0 to below its size."""
        sizes = np.ravel(sizes)
        if self.design.pads_one_hots or np.ptp(sizes) == 0:
            return _flat(keras.ops.one_hot(indices, int(sizes.max())))
        # Entries of one size are encoded together, so that many entries need few operations.
        indices, parts = _flat(indices), []
        for size in np.unique(sizes).tolist():
            entries = keras.ops.take(indices, np.flatnonzero(sizes == size).astype("int32"), axis=1)
            parts.append(_flat(keras.ops.one_hot(entries, size)))
        return keras.ops.concatenate(parts, axis=1)

    def update_normalizers(
        self, inputs: Mapping[str, np.ndarray], sum_over_workers: Callable[[Any], np.ndarray]
    ) -> None:
        """Adds a batch of the policy's inputs to the normalisers' statistics."""
        for name, normalizer in self.normalizers.items():
            layout = self._scaled_images.get(name)
            rows = layout.by_channel(inputs[name]) if layout else inputs[name]
            normalizer.update(rows, sum_over_workers)

    def _observations(
        self, policy: PolicyNetwork, inputs: Mapping[str, Any]
    ) -> dict[str, _Observation]:
        self._check_keys(policy.observation_paths.values())
        return {
            name: _Observation(inputs[name], space, policy.observation_paths[name])
            for name, space in policy.spaces.items()
            if name in inputs
        }

    def _body(self, observations: Mapping[str, _Observation], extra: Sequence[Any] = ()) -> Any:
        parts, goals = self._encoded(observations)
        return self.hidden_layers(_joined([*parts, *extra]), goals)

    def _encoded(self, observations: Mapping[str, _Observation]) -> tuple[list[Any], list[Any]]:
        """The features of each observation, with attention over any entities; and the goals'."""
        settings = self.settings
        types = {name: self._sensor_types.get(_key(x.path)) for name, x in observations.items()}
        is_hyper = settings.goal_conditioning_type == "hyper" and SensorType.GOAL in types.values()
        parts, goals, entities = [], [], []
        for name, observation in sorted(observations.items()):
            if types[name] is SensorType.VARIABLE_LENGTH:
                entities.append(_as_entities(observation))
                continue
            part = self._encode(name, *observation)
            is_image = self._image_layout(observation.space) is not None
            if is_hyper and is_image and not self.design.follows_ml_agents:
                # The hypernetwork grows with its input, so an image's features are narrowed first.
                part = dense(settings.hidden_units, settings.activation)(part)
            parts.append(part)
            if is_hyper and types[name] is SensorType.GOAL:
                goals.append(part)
        if entities:
            parts.append(attend(entities, _joined(parts) if parts else None))
        return parts, goals

    def _check_keys(self, paths: Iterable[TreePath]) -> None:
        keys = sorted(map(_key, paths))
        for key, kind in self._sensor_types.items():
            if key not in keys:
                raise ValueError(
                    f"network_settings.{kind.value}_observations names {key!r}, but the parts of "
                    f"the observation are {keys}."
                )

    def _image_layout(self, space: gymnasium.Space) -> ImageLayout | None:
        return image_layout(space, channels_last=not self.design.infers_image_layout)

    def _encode(self, name: str, x: Any, space: Any, path: TreePath) -> Any:
        if layout := self._image_layout(space):
            return self._encode_image(name, x, layout)
        if isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete):
            index = keras.ops.cast(x, "int32")
            if np.any(space.start):
                index = index - np.reshape(space.start, x.shape[1:]).astype("int32")
            sizes = space.n if isinstance(space, gymnasium.spaces.Discrete) else space.nvec
            return self.one_hot(index, sizes)
        x = keras.ops.cast(x, "float32")
        if self.settings.normalize and self.is_vector(space, path):
            x = self.normalizer(name)(x)
        return _flat(x)

    def _encode_image(self, name: str, x: Any, layout: ImageLayout) -> Any:
        image, encoder = as_channels_last(x, layout), self.settings.vis_encode_type
        if layout.scale != 1 and self.design.scales_images_by_peak:
            if name not in self.normalizers:
                self.normalizers[name] = PeakScaling(1 / layout.scale)
                self._scaled_images[name] = layout
            image = self.normalizers[name](image)
        elif layout.scale != 1:
            image = keras.layers.Rescaling(layout.scale)(image)
        if self.design.follows_ml_agents:
            return encode_image_as_ml_agents(image, encoder, name, self.settings.hidden_units)
        return encode_image(image, encoder, name)


def _flat(x: Any) -> Any:
    return x if len(x.shape) == 2 else keras.layers.Flatten()(x)


def _key(path: TreePath) -> str:
    """How the settings name a part of the observation: "goal", "1" or "arm/target"."""
    return "/".join(map(str, path)) or "observation"


def _critic_inputs(policy: PolicyNetwork) -> tuple[dict[str, Any], list[Any]]:
    """A symbol for each of the policy's inputs, and each recurrent state among them as [B, F]."""
    inputs = {
        name: keras.Input(spec.shape[1:], dtype=spec.dtype.name)
        for name, spec in policy.input_specs.items()
    }
    return inputs, [keras.layers.Flatten()(inputs[name]) for name in policy.contract.roles.states]


def _as_entities(observation: _Observation) -> Any:
    tensor, space, path = observation
    if not isinstance(space, gymnasium.spaces.Box) or len(space.shape) != 2:
        raise ValueError(
            f"The variable-length observation {_key(path)!r} must be a Box of shape (most "
            f"entities, features), padded with rows of zeros. Its space is {space}."
        )
    if tensor.shape[1:] != space.shape:  # A user's model may take it in another shape.
        tensor = keras.ops.reshape(tensor, (-1, *space.shape))
    return keras.ops.cast(tensor, "float32")


def _joined(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else keras.layers.Concatenate()(parts)


def dense(units: int, activation: str | None = None) -> keras.layers.Dense:
    """A dense layer with the initial weights of the standard networks."""
    return keras.layers.Dense(
        units, activation_named(activation), kernel_initializer="lecun_normal"
    )


def _is_by_cell(mask: Any, head: Any) -> bool:
    """Whether `mask` is [B, *cells, N], as microRTS gives it, and `head` has every cell."""
    shape, sizes = getattr(mask, "shape", ()), getattr(head.leaves()[0], "branches", ())
    if len(shape) < 3 or math.prod(shape[1:]) != head.mask_size:
        return False
    cells = math.prod(shape[1:-1])
    return sizes == sizes[: len(sizes) // cells] * cells


def _mask_inputs(mask: Any, name: str) -> tuple[Any, Any]:
    """Inputs for `mask`, nested once for the head and once for the model.

    A model's inputs can't include None, so there a tuple becomes a dict keyed by position.
    """
    if not isinstance(mask, Mapping | tuple | list):
        symbol = keras.Input(np.shape(mask)[1:], name=name)
        return symbol, symbol
    parts = dict(mask.items() if isinstance(mask, Mapping) else enumerate(mask))
    for_head, for_model = dict.fromkeys(parts), {}
    for index, (key, part) in enumerate(parts.items()):
        if any(leaves(part)):
            for_head[key], for_model[str(key)] = _mask_inputs(part, f"{name}_{index}")
    return for_head if isinstance(mask, Mapping) else tuple(for_head.values()), for_model
