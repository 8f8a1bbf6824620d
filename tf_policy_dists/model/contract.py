"""What exports, acting and training know about a model: its tensors' names, roles and heads."""

import contextvars
import copy
import functools
from collections.abc import Container, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.acting.observations import ObservationReader
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.math.numerics import is_finite
from tf_policy_dists.distributions.random.noise import Seed
from tf_policy_dists.distributions.random.runtime_noise import BlockNoise
from tf_policy_dists.distributions.structured.composite import Composite
from tf_policy_dists.layers.interception import HeadCall
from tf_policy_dists.layers.space_input import bounds_of
from tf_policy_dists.masks.inputs import MaskReader, check_cast_keeps_meaning
from tf_policy_dists.masks.parser import forgotten_mask
from tf_policy_dists.model import graphs, naming
from tf_policy_dists.model.graphs import Specs, Tensors
from tf_policy_dists.model.heads import ModelHeads
from tf_policy_dists.model.padded_inputs import find_padded_inputs
from tf_policy_dists.model.roles import find_roles
from tf_policy_dists.model.steering import (
    SteeredCall,
    call_steered,
    check_steerable,
    check_weights_are_read,
)
from tf_policy_dists.model.sublayers import layers_within, with_sublayers
from tf_policy_dists.specs.description import Description
from tf_policy_dists.specs.input_slot import InputSlot
from tf_policy_dists.specs.names import leaves, tensor_name

# The inputs that an export's signatures add to the model's own.
CONTROL_NAMES = ("given_action", "seed", "deterministic")


class Contract:
    """Traces a model once to find its roles and heads. Get one from `contract_of`.

    Args:
        model: A Keras model that calls at least one head.
        signature: `tf.TensorSpec`s, nested like the model's argument.
        state: The output that feeds each recurrent input, or None to find them by name.
        has_guessed_dtypes: Whether the floats of `signature` may stand for integer inputs.

    Attributes:
        signature: As given.
        input_specs: The inputs by flat name, in the model's own dtypes.
        bounds: The lowest and highest values of each input that stands for a space of indices.
        finite_inputs: The names of the inputs in which the model can't take an infinity.
        padded_inputs: For each input whose padding may hold NaN, the index of its head.
        limit_inputs: The names of the inputs from which a head's mask, or the units that are
            present, are computed.
        mask_sources: `limit_inputs`, without those that act only through an earlier head's action.
        control_inputs: The names of the inputs that only feed a head's `given_action`, `seed` or
            `deterministic`. `run` overrides those arguments, so `input_specs` leaves these out.
        output_specs: The outputs by flat name, with those of the heads that the model drops.
        roles: Which tensors are observations, masks, recurrent state and the value.
        head_dtypes: For each mask input, the dtype in which its head receives it.
        heads: The heads, in call order.
        reads_tables: Whether the model uses a resource that is no variable, such as a lookup table.
        action_space: The space of the whole action, as JSON data.
    """

    def __init__(
        self,
        model: keras.Model,
        signature: Any,
        state: Mapping[str, str] | None,
        has_guessed_dtypes: bool = False,
    ) -> None:
        _check_stateless(model)
        self.model, self.signature = model, signature
        self._has_guessed_dtypes = has_guessed_dtypes
        self._nested_names = naming.name_inputs(signature)
        names, specs = map(keras.tree.flatten, (self._nested_names, signature))
        self._declared = {
            name: tf.TensorSpec(spec.shape, spec.dtype, name)
            for name, spec in zip(names, specs, strict=True)
        }
        self.input_specs = self._declared
        self.bounds = {
            name: bounds
            for name, spec in zip(names, specs, strict=True)
            if (bounds := bounds_of(spec))
        }
        # This may run inside a steered call. A fresh context keeps that steering from the trace.
        contextvars.Context().run(self._inspect, state)
        self.action_space = self.heads.describe_actions()

    def with_model(self, model: keras.Model) -> "Contract":
        """This contract for a copy of its model, which has the same inputs, outputs and heads."""
        contract = copy.copy(self)
        contract.model = model
        return contract

    def build_model(self, eagerly: bool) -> None:
        """Calls a model that has no weights yet: on a row of ones, or else on symbolic tensors."""
        for space in layers_within(self.model, keras.utils.FeatureSpace):
            with tf.init_scope():
                space.get_inputs()  # A loaded one makes its encoders now, which fails in a graph.
        if not self.model.built:
            with tf.init_scope():
                make = _row_of_ones if eagerly else _symbolic_tensor
                inputs = keras.tree.map_structure(make, self.signature)
                call_steered(self.model, inputs, {"seed": 0})

    def nest(self, inputs: Mapping[str, Any]) -> Any:
        """Inputs by flat name, nested as the model is called."""
        return keras.tree.map_structure(inputs.__getitem__, self._nested_names)

    def in_declared_order(self, names: Container[str]) -> list[str]:
        """Some inputs in the order that the user wrote them. Elsewhere, dict keys are sorted."""
        return [name for _, name in leaves(self._nested_names) if name in names]

    def run(
        self,
        inputs: Tensors,
        seed: Seed = None,
        deterministic: Any = False,
        given_action: Any = None,
    ) -> "ModelRun":
        """Runs the model for inference on `inputs` by flat name, cast to the dtypes that it takes.

        The other arguments replace whatever the model itself passes to its heads. `given_action` is
        nested like the action space.
        """
        overrides = {"seed": seed, "deterministic": deterministic, "given_action": given_action}
        return self.call(self._argument(inputs), overrides)

    def call(
        self, inputs: Any, overrides: Mapping[str, Any], training: bool | None = False
    ) -> "ModelRun":
        """Like `run`, for `inputs` as the model takes them. Only `overrides` reach the heads."""
        given_action_for = None
        if overrides.get("given_action") is not None:
            actions = self.heads.split(overrides["given_action"], "given_action")

            def given_action_for(index: int, call: HeadCall) -> Any:
                self._check_head_count(index < len(self.heads))
                row_rank = call.distribution.params.shape.rank - 1
                return self.heads[index].shaped_like_sample(actions[index], row_rank)

        steered = call_steered(self.model, inputs, overrides, given_action_for, training)
        self._check_head_count(len(steered.head_calls) == len(self.heads))
        return ModelRun(self, steered)

    def check_masks(self, inputs: Any) -> None:
        """Raises ValueError if the model's `inputs` lack a mask, or a cast would spoil one."""
        given = naming.inputs_by_name(self.signature, inputs)
        if forgotten := [name for name in self.roles.masks if given[name] is None]:
            raise forgotten_mask(forgotten)
        for name, at_head in self.head_dtypes.items():
            mask, declared = given[name], self.input_specs[name].dtype.name
            # A functional model casts every input. A subclassed one may pass its mask on as it is.
            is_cast = declared != at_head or isinstance(self.model, keras.Function)
            dtype = tf.as_dtype(mask.dtype if hasattr(mask, "dtype") else np.asarray(mask).dtype)
            if is_cast and "int8" in (dtype.name, at_head):
                is_traced = tf.is_symbolic_tensor(mask) or isinstance(mask, keras.KerasTensor)
                values = None if is_traced else np.asarray(mask)
                slot = self._mask_reader.slots[name]
                check_cast_keeps_meaning(slot, values, dtype.name, declared, at_head)

    def read_table(self, table: Any) -> Any:
        """The model's argument, from a DataFrame with a column for each of its inputs."""
        inputs, _, named = ObservationReader(self.describe()).read(table, is_batch=True)
        inputs |= self._mask_reader.read(named.get("action_mask"), named, inputs)
        if missing := [name for name in self._declared if name not in inputs | named]:
            raise ValueError(f"`inputs` must have a column for each input, but lacks {missing}.")
        inputs |= {name: self.slots[name].read_batch(named[name]) for name in self.roles.states}
        specs = self.input_specs
        return self.nest({x: inputs[x].astype(specs[x].dtype.as_numpy_dtype) for x in specs})

    @functools.cached_property
    def slots(self) -> dict[str, InputSlot]:
        """What converts an array for each input."""
        return {name: InputSlot(name, entry) for name, entry in self.describe()["inputs"].items()}

    @functools.cached_property
    def id_dtypes(self) -> dict[str, tf.DType]:
        """The inputs that Keras casts to an integer dtype. It casts none for a subclassed model."""
        if not isinstance(self.model, keras.Function | keras.Sequential):
            return {}
        return {
            name: spec.dtype
            for name, spec in self.input_specs.items()
            if spec.dtype.is_integer and name not in self.roles.masks
        }

    @functools.cached_property
    def _mask_reader(self) -> MaskReader:
        return MaskReader(self.describe(), is_required=True)

    def name_outputs(self, steered: SteeredCall) -> naming.NamedOutputs:
        """The outputs of one call of the model, and of its heads, by flat name."""
        outputs, _, head_outputs = steered
        return naming.name_outputs(self.model, outputs, self._head_names, head_outputs)

    def describe(self) -> Description:
        """The part of an export's description that says how to feed the model and read actions."""
        inputs = describe_specs(wire_specs(self.input_specs))
        for name, entry in inputs.items():
            entry |= self.roles.describe(name)
            if (dtype := self.input_specs[name].dtype.name) != entry["dtype"]:
                entry["model_dtype"] = dtype
            if self._has_guessed_dtypes:
                entry["dtype_is_guessed"] = True
            if name in self.roles.masks:
                entry["head_dtype"] = self.head_dtypes[name]
            elif name in self.bounds:
                entry["bounds"] = self.bounds[name]
            elif name in self.padded_inputs:
                entry["has_padding"] = True
        return {
            "inputs": inputs,
            "outputs": describe_specs(wire_specs(self.output_specs)),
            "action_space": self.action_space,
            "action": self.heads.join(head.names("sample") for head in self.heads),
            "valid": [tensor_name((head.prefix, "valid")) for head in self.heads],
            "heads_score_as_given": not any(head.is_action_changed for head in self.heads),
            "probabilities": [head.probability for head in self.heads],
        }

    def _argument(self, inputs: Tensors) -> Any:
        """The model's nested argument. Control inputs get zeros, since `run` overrides them."""

        def fed(name: str, spec: tf.TensorSpec) -> tf.Tensor:
            if name in self.input_specs:
                return tf.cast(inputs[name], spec.dtype)
            sizes = [size or 1 for size in spec.shape[1:]]
            return tf.zeros([graphs.batch_size(inputs), *sizes], spec.dtype)

        return self.nest({name: fed(name, spec) for name, spec in self._declared.items()})

    def _check_head_count(self, is_as_traced: bool) -> None:
        if not is_as_traced:
            raise ValueError(
                f"{self.model.name!r} must call the same heads every time, but this call differs "
                f"from its first, which used {[head.label for head in self.heads]}."
            )

    def _inspect(self, state: Mapping[str, str] | None) -> None:
        def trace_once(inputs: Tensors) -> None:
            # Constant noise takes fewer ops to trace than a seed's.
            overrides = {"seed": BlockNoise(), "deterministic": False, "given_action": None}
            steered = call_steered(self.model, self.nest(inputs), overrides)
            check_steerable(self.model, steered)
            self._head_names = [call.head.name for call in steered.head_calls]
            named = self.name_outputs(steered)
            self.heads = ModelHeads(steered.head_calls, steered.head_outputs, named)
            self.output_specs = {name: _spec_of(name, x) for name, x in named.tensors.items()}
            self.finite_inputs = graphs.inputs_that_must_be_finite(inputs)
            self.padded_inputs = find_padded_inputs(
                steered.head_calls, steered.head_outputs, inputs, named.tensors
            )
            self.finite_inputs |= {
                name for name, i in self.padded_inputs.items() if steered.head_calls[i].head.project
            }
            self.limit_inputs = _limit_inputs(steered.head_calls, inputs)
            self.mask_sources = _limit_inputs(steered.head_calls, inputs, steered.head_outputs)
            self.control_inputs = _control_inputs(steered.head_calls, inputs, named.tensors)
            self.input_specs = {
                name: spec
                for name, spec in self._declared.items()
                if name not in self.control_inputs
            }
            masks = {
                name: tensor_name((head.key, *path))
                for head, call in zip(self.heads, steered.head_calls, strict=True)
                for path, mask in leaves(call.action_mask)
                if (name := graphs.input_behind(mask, inputs))
            }
            self.roles = find_roles(
                self.input_specs, self.output_specs, self._nested_names, masks, state
            )
            self.head_dtypes = {
                name: _dtype_at_head(name, inputs, steered.head_calls) for name in self.roles.masks
            }

        # During a symbolic build, a `tf.function` in the model would cache the initial weights as
        # constants. So such a model is built on real tensors.
        self.build_model(eagerly=not self.model.built and _holds_tf_function(self.model))
        traced = graphs.trace(trace_once, self._declared)
        check_weights_are_read(self.model, traced.get_concrete_function())
        self.reads_tables = bool(graphs.table_handles(traced.get_concrete_function()))


class ModelRun:
    """One call of a model, read through its contract.

    Attributes:
        outputs: What the model returned.
        head_calls, head_outputs: The call and the output dict of each head, in call order.
    """

    def __init__(self, contract: Contract, steered: SteeredCall) -> None:
        self._contract, self._steered = contract, steered
        self.outputs, self.head_calls, self.head_outputs = steered

    @functools.cached_property
    def named(self) -> Tensors:
        """Every output, by flat name."""
        return self._contract.name_outputs(self._steered).tensors

    @property
    def sample(self) -> Any:
        """The action that the model returns, nested like the action space."""
        heads = self._contract.heads
        names = heads.join(head.names("sample") for head in heads)
        return tf.nest.map_structure(self.named.__getitem__, names)

    @property
    def raw_sample(self) -> Any:
        """The action before squashing, clipping or scaling, which `distribution` scores exactly."""
        return self._contract.heads.join(output["raw_sample"] for output in self.head_outputs)

    @functools.cached_property
    def distribution(self) -> Distribution:
        """The distribution of the whole action, with the model's masks applied."""
        parts = self._contract.heads.join(call.distribution for call in self.head_calls)
        return parts if isinstance(parts, Distribution) else Composite(parts)

    @property
    def has_no_action(self) -> tf.Tensor:
        """Bool for each row: whether a mask leaves a head no action."""
        # Such a row is invalid with a finite log-prob. NaN parameters give NaN.
        rows = (~x["valid"] & is_finite(x["total_log_probs"][..., 0]) for x in self.head_outputs)
        return functools.reduce(tf.logical_or, rows)

    @property
    def next_states(self) -> Tensors:
        """The recurrent outputs, under the names and in the dtypes of the inputs that they feed."""
        specs, states = self._contract.input_specs, self._contract.roles.states
        return {name: tf.cast(self.named[out], specs[name].dtype) for name, out in states.items()}

    @property
    def value(self) -> tf.Tensor | None:
        """The model's estimate of the return, if it has one."""
        name = self._contract.roles.value
        return None if name is None else self.named[name]


def wire_specs(specs: Specs) -> Specs:
    """`specs` for any batch size, in the dtypes that an export takes and gives."""
    return {
        name: tf.TensorSpec([None, *spec.shape[1:]], graphs.wire_dtype(spec.dtype), name)
        for name, spec in specs.items()
    }


def describe_specs(specs: Specs) -> dict[str, dict[str, Any]]:
    """The dtype and shape of each tensor, as JSON data."""
    return {
        name: {"dtype": spec.dtype.name, "shape": spec.shape.as_list()}
        for name, spec in specs.items()
    }


def _check_stateless(model: keras.Model) -> None:
    for layer in layers_within(model, keras.layers.RNN):
        if layer.stateful:
            raise ValueError(
                f"{layer.name!r} has stateful=True, so all episodes and all requests to a server "
                "would share its state. Use an input `state` and an output `next_state` instead."
            )


def _holds_tf_function(model: keras.Model) -> bool:
    return any(
        isinstance(member, tf.types.experimental.PolymorphicFunction)
        for layer in with_sublayers(model)
        for owner in (layer, *type(layer).__mro__)
        for member in vars(owner).values()
    )


def _row_of_ones(spec: tf.TensorSpec) -> tf.Tensor:
    shape = [size or 1 for size in spec.shape]
    return tf.fill(shape, "1") if spec.dtype == tf.string else tf.ones(shape, spec.dtype)


def _symbolic_tensor(spec: tf.TensorSpec) -> keras.KerasTensor:
    return keras.KerasTensor(spec.shape.as_list(), spec.dtype.name)


def _control_inputs(calls: list[HeadCall], inputs: Tensors, outputs: Tensors) -> set[str]:
    """The inputs that are meant to steer the heads, and that no output depends on otherwise."""
    steering = keras.tree.flatten([(c.given_action, c.seed, c.deterministic) for c in calls])
    passed_to_heads = {name for x in steering if (name := graphs.input_behind(x, inputs))}
    reserved = {name for name in inputs if name.split("/")[0] in CONTROL_NAMES}
    computed = filter(tf.is_symbolic_tensor, outputs.values())
    return (reserved | passed_to_heads) - graphs.inputs_reached(computed, inputs)


def _limit_inputs(calls: list[HeadCall], inputs: Tensors, head_outputs: Any = ()) -> set[str]:
    """The inputs behind masks and `present`, other than through the actions in `head_outputs`."""
    limits = [(call.action_mask, getattr(call.distribution, "present", None)) for call in calls]
    actions = [
        x.get(key) for x in head_outputs for key in ("sample", "raw_sample", "sample_onehot")
    ]
    starts, ends = (filter(tf.is_symbolic_tensor, keras.tree.flatten(x)) for x in (limits, actions))
    return graphs.inputs_reached(starts, inputs, ends)


def _dtype_at_head(name: str, inputs: Tensors, calls: list[HeadCall]) -> str:
    """The dtype of the mask input `name` after the model's casts.

    It decides what a mask for bits means: only in int8 does a 1 force its bit on.
    """
    received = (mask for call in calls for _, mask in leaves(call.action_mask))
    passed_on = (x for x in received if graphs.origin(x, graphs.LAYOUT_OPS) is inputs[name])
    return next(passed_on, inputs[name]).dtype.name


def _spec_of(name: str, output: Any) -> tf.TensorSpec:
    tensor = tf.convert_to_tensor(output)
    return tf.TensorSpec(tensor.shape, tensor.dtype, name)
