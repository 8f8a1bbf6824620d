"""Builds the policy and critic networks that the settings describe."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import keras
import numpy as np
from keras import ops

from tf_policy_dists.layers.discrete.pointer import PointerHead
from tf_policy_dists.layers.structured.per_unit import PerUnitHead
from tf_policy_dists.model.sublayers import with_sublayers
from tf_policy_dists.spaces.observations import inputs_for_space
from tf_policy_dists.specs.names import leaves, tensor_name
from tf_policy_dists.training.networks.dense import dense, flat, goal_conditioned_dense, joined
from tf_policy_dists.training.networks.observations import Encoded, ObservationEncoder, Part
from tf_policy_dists.training.networks.pointing import choose_among, entity_scores
from tf_policy_dists.training.networks.policy_network import PolicyNetwork, nested_spaces
from tf_policy_dists.training.settings.networks import NetworkSettings


class NetworkBuilder(ObservationEncoder):
    """Builds one behaviour's networks: encoded observations, then hidden layers, then outputs."""

    def with_settings(self, settings: NetworkSettings) -> NetworkBuilder:
        """A builder for a reward signal: the same observations, and normalisers of its own."""
        builder = NetworkBuilder(settings.model_copy(update={"points_at": None}), self.design)
        builder.sensor_types = self.sensor_types | builder.sensor_types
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
        self.check_keys(symbols)
        encoded = self.encode(
            Part(tensor_name(("observation", *path)), symbols[path], part, path)
            for path, part in leaves(nested_spaces(space))
        )
        features = self.hidden_layers(joined(encoded.features), encoded.goals)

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
            query = self.hidden_layers(joined(encoded.features + states + action), encoded.goals)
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
        return self.hidden_layers(joined([*encoded.features, *extra]), encoded.goals)

    def hidden_layers(self, x: Any, goals: Sequence[Any] = ()) -> Any:
        """Applies new hidden layers to the symbolic `x` [B, F]. Any `goals` condition the last."""
        units, activation = self.settings.hidden_units, self.settings.activation
        count = max(self.settings.num_layers, 1 if self.design.follows_ml_agents else 0)
        for layer in range(1, count + 1):
            if goals and layer == count:
                x = goal_conditioned_dense(x, joined(goals), units, activation)
            else:
                x = dense(units, activation)(x)
        return x

    def _encode_inputs(self, policy: PolicyNetwork, inputs: Mapping[str, Any]) -> Encoded:
        self.check_keys(policy.observation_paths.values())
        return self.encode(
            Part(name, inputs[name], space, policy.observation_paths[name])
            for name, space in policy.spaces.items()
            if name in inputs
        )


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
