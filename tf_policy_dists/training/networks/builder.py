"""Builds the policy and critic networks that the settings describe."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import keras
import numpy as np
from keras import ops

from tf_policy_dists.layers.activations import activation_named
from tf_policy_dists.layers.discrete.pointer import PointerHead
from tf_policy_dists.layers.structured.per_unit import PerUnitHead
from tf_policy_dists.model.sublayers import with_sublayers
from tf_policy_dists.spaces.observations import inputs_for_space
from tf_policy_dists.specs.names import leaves, tensor_name
from tf_policy_dists.training.envs.environment import SensorType
from tf_policy_dists.training.networks.attention import WIDTH, Entities, attend, layer_norm
from tf_policy_dists.training.networks.observations import ObservationEncoder, Part, flat, key_of
from tf_policy_dists.training.networks.pointing import choose_among, entity_scores
from tf_policy_dists.training.networks.policy_network import PolicyNetwork, nested_spaces
from tf_policy_dists.training.settings.networks import MAX_HIDDEN_WEIGHTS, NetworkSettings

_GOAL_LAYERS = 2


class _Encoded(NamedTuple):
    """An observation as the hidden layers take it.

    Attributes:
        features: [B, F] for each part, and last the mean of any entities.
        goals: Those of `features` from which a hypernetwork computes the last hidden layer.
        candidates: The entities that `points_at` names, after attention; or None.
    """

    features: list[Any]
    goals: list[Any]
    candidates: Any


class NetworkBuilder(ObservationEncoder):
    """Builds one behaviour's networks: encoded observations, then hidden layers, then outputs."""

    def with_settings(self, settings: NetworkSettings) -> NetworkBuilder:
        """A builder for a reward signal: the same observations, and normalisers of its own."""
        builder = NetworkBuilder(settings.model_copy(update={"points_at": None}), self.design)
        builder._sensor_types = self._sensor_types | builder._sensor_types
        return builder

    def policy(
        self, space: gymnasium.Space, mask: Any, head: keras.Layer, value_outputs: int = 0
    ) -> keras.Model:
        """The standard policy model.

        Args:
            space: One agent's observation.
            mask: One batch of action masks, or None.
            head: The output layer. With `points_at`, one from `head_for_entities`.
            value_outputs: The width of an output "value" on the policy's features; 0 for none.
        """
        needs_lists = any(isinstance(x, PerUnitHead | PointerHead) for x in with_sublayers(head))
        if needs_lists and self.settings.points_at is None:
            raise ValueError(
                "The standard network gives one vector of features, and this head needs them for "
                "each unit or candidate. Put it on a model of your own, and give that as `model`. "
                "Or, to choose one entity of the observation, set network_settings.points_at."
            )
        inputs, outputs = {"observation": inputs_for_space(space)}, {}
        symbols = dict(leaves(inputs["observation"]))
        self._check_keys(symbols)
        encoded = self._encode_all(
            Part(tensor_name(("observation", *path)), symbols[path], part, path)
            for path, part in leaves(nested_spaces(space))
        )
        features = self.hidden_layers(_joined(encoded.features), encoded.goals)

        if memory := self.settings.memory:
            inputs["state"] = keras.Input((memory.memory_size,), name="state")
            cell = keras.layers.LSTMCell(memory.memory_size // 2)
            features, state = cell(features, ops.split(inputs["state"], 2, axis=-1))
            outputs["next_state"] = ops.concatenate(state, axis=-1)
        if value_outputs:
            outputs["value"] = dense(value_outputs)(features)

        head_mask = None
        if mask is not None:
            head_mask, inputs["action_mask"] = _mask_inputs(mask, "action_mask")
            if _is_by_cell(head_mask, head):
                head_mask = flat(head_mask)
        if encoded.candidates is None:
            action = head(features, action_mask=head_mask)
        else:
            action = choose_among(encoded.candidates, features, head, head_mask)
        return keras.Model(inputs, {**action, **outputs})

    def critic(
        self, policy: PolicyNetwork, outputs: int, action_size: int = 0, per_entity: bool = False
    ) -> keras.Model:
        """A model from a list of the policy's inputs, then any action, to values [B, outputs].

        Args:
            policy: Of its inputs, the critic reads the observations and the recurrent state.
            outputs: How many values it gives.
            action_size: The width of the action [B, action_size]; 0 for none.
            per_entity: Whether it gives them for each of the N entities that `points_at` names, as
                [B, outputs * N]: the first value of every entity, then the second, and so on.
        """
        if per_entity and self.settings.points_at is None:
            raise ValueError("A critic with `per_entity` needs network_settings.points_at.")
        inputs, states = _critic_inputs(policy)
        action = [keras.Input((action_size,))] if action_size else []
        if per_entity:
            encoded = self._encode_inputs(policy, inputs)
            query = self.hidden_layers(_joined(encoded.features + states + action), encoded.goals)
            values = entity_scores(encoded.candidates, query, outputs)
        else:
            values = dense(outputs)(self.features(policy, inputs, states + action))
        return keras.Model([*inputs.values(), *action], values)

    def encoder(self, policy: PolicyNetwork) -> keras.Model:
        """The part of a `critic` that comes before its hidden layers, with features [B, F]."""
        inputs, states = _critic_inputs(policy)
        features = self._encode_inputs(policy, inputs).features + states
        return keras.Model(list(inputs.values()), keras.layers.Concatenate()(features))

    def features(
        self, policy: PolicyNetwork, inputs: Mapping[str, Any], extra: Sequence[Any] = ()
    ) -> Any:
        """The last hidden layer of a new network on the policy's observations.

        Args:
            policy: Says which inputs are observations.
            inputs: Symbolic tensors by input name. An observation that isn't here is left out.
            extra: Further symbolic tensors [B, F], which join the encoded observations.
        """
        encoded = self._encode_inputs(policy, inputs)
        return self.hidden_layers(_joined([*encoded.features, *extra]), encoded.goals)

    def hidden_layers(self, x: Any, goals: Sequence[Any] = ()) -> Any:
        """Applies new hidden layers to the symbolic `x` [B, F]. Any `goals` condition the last."""
        units, activation = self.settings.hidden_units, self.settings.activation
        count = max(self.settings.num_layers, 1 if self.design.follows_ml_agents else 0)
        for layer in range(1, count + 1):
            if goals and layer == count:
                x = goal_conditioned_dense(x, _joined(goals), units, activation)
            else:
                x = dense(units, activation)(x)
        return x

    def _encode_inputs(self, policy: PolicyNetwork, inputs: Mapping[str, Any]) -> _Encoded:
        self._check_keys(policy.observation_paths.values())
        return self._encode_all(
            Part(name, inputs[name], space, policy.observation_paths[name])
            for name, space in policy.spaces.items()
            if name in inputs
        )

    def _encode_all(self, parts: Iterable[Part]) -> _Encoded:
        settings, parts = self.settings, sorted(parts, key=lambda part: part.name)
        types = [self._sensor_type(part.path) for part in parts]
        is_hyper = settings.goal_conditioning_type == "hyper" and SensorType.GOAL in types
        features, goals = [], []
        sensors: dict[str, Entities] = {}
        for part, sensor_type in zip(parts, types, strict=True):
            if sensor_type is SensorType.VARIABLE_LENGTH:
                sensors[key_of(part.path)] = self._entities(part)
                continue
            x = self._encode(part)
            if is_hyper and self._image_layout(part.space) and not self.design.follows_ml_agents:
                # The hypernetwork grows with its input, so an image's features are narrowed first.
                x = dense(settings.hidden_units, settings.activation)(x)
            features.append(x)
            if is_hyper and sensor_type is SensorType.GOAL:
                goals.append(x)
        if not sensors:
            return _Encoded(features, goals, None)
        context = _joined(features) if features else None
        if settings.points_at not in sensors:
            summary = attend(list(sensors.values()), context).mean()
            return _Encoded([*features, summary], goals, None)
        target = sensors.pop(settings.points_at)  # It goes first, where `first` finds it.
        attended = attend([target, *sensors.values()], context, biased=True)
        # At full size, the mean's WIDTH features would drown out the other parts in the query.
        summary = attended.mean() / math.sqrt(WIDTH)
        return _Encoded([*features, summary], goals, attended.first(target.size))


def dense(units: int, activation: str | None = None) -> keras.layers.Dense:
    """A dense layer with the initial weights of the standard networks."""
    return keras.layers.Dense(
        units, activation_named(activation), kernel_initializer="lecun_normal"
    )


def goal_conditioned_dense(x: Any, goal: Any, units: int, activation: str) -> Any:
    """Returns activation(x @ kernel(goal) + bias(goal)), for symbolic x [B, F] and goal [B, G].

    As in ML-Agents, a hypernetwork (Ha et al. 2016) computes each row's kernel [F, units] from that
    row's goal. The hypernetwork's last layer has units * F * units weights.
    """
    width = x.shape[-1]
    if (weight_count := units * width * units) > MAX_HIDDEN_WEIGHTS:
        raise ValueError(
            f"goal_conditioning_type 'hyper' would need {weight_count:,} weights, and the limit is "
            f"{MAX_HIDDEN_WEIGHTS:,}. Lower hidden_units, or set goal_conditioning_type to 'none'."
        )
    for _ in range(_GOAL_LAYERS):
        goal = dense(units, "swish")(goal)
    # The goal's features have variance 1, so the kernel starts with variance 1 / (3 F).
    goal = layer_norm(goal)
    limit = 1 / math.sqrt(units * width)
    initializer = keras.initializers.RandomUniform(-limit, limit)
    kernel = keras.layers.Dense(width * units, kernel_initializer=initializer)(goal)
    bias = keras.layers.Dense(units, kernel_initializer="zeros")(goal)
    product = ops.matmul(ops.reshape(x, (-1, 1, width)), ops.reshape(kernel, (-1, width, units)))
    activate = keras.layers.Activation(activation_named(activation))
    return activate(ops.reshape(product, (-1, units)) + bias)


def _joined(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 else keras.layers.Concatenate()(list(parts))


def _critic_inputs(policy: PolicyNetwork) -> tuple[dict[str, Any], list[Any]]:
    """A symbol for each of the policy's inputs, and each recurrent state among them as [B, F]."""
    inputs = {
        name: keras.Input(spec.shape[1:], dtype=spec.dtype.name)
        for name, spec in policy.input_specs.items()
    }
    return inputs, [keras.layers.Flatten()(inputs[name]) for name in policy.contract.roles.states]


def _is_by_cell(mask: Any, head: Any) -> bool:
    """Whether `mask` is [B, *cells, N], as in microRTS, and `head` has branches for every cell."""
    shape, sizes = getattr(mask, "shape", ()), getattr(head.leaves()[0], "branches", ())
    if len(shape) < 3 or math.prod(shape[1:]) != head.mask_size:
        return False
    cells = math.prod(shape[1:-1])
    return sizes == sizes[: len(sizes) // cells] * cells


def _mask_inputs(mask: Any, name: str) -> tuple[Any, Any]:
    """Symbolic inputs for `mask`: nested as the head takes them, and as the model does.

    A part without a mask is None for the head. A model's inputs can't include None, so for the
    model a tuple becomes a dict by position, which leaves such parts out.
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
