"""Decides which of a model's tensors are observations, masks, recurrent state and the value."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_policy_dists.model.graphs import Specs, wire_dtype


@dataclasses.dataclass(frozen=True)
class Roles:
    """The roles of a model's tensors, by flat name.

    Attributes:
        observations: The inputs that hold the observation, in the model's order.
        masks: For each mask input, the path of its part within the whole action's mask. The path is
            "" for an input that holds the whole mask.
        states: For each recurrent input, the output that feeds it at the next step.
        value: The output that estimates the return, if there is one.
        positions: For each observation input that the model takes in a list, its index among the
            observations. A Tuple observation is matched to the inputs by these.
    """

    observations: list[str]
    masks: dict[str, str]
    states: dict[str, str]
    value: str | None
    positions: dict[str, int]

    def describe(self, name: str) -> dict[str, Any]:
        """The role of the input `name`, as an export's description stores it."""
        if name in self.masks:
            return {"role": "mask", "part": self.masks[name]}
        if name in self.states:
            return {"role": "state", "next": self.states[name]}
        if name in self.positions:
            return {"role": "observation", "position": self.positions[name]}
        return {"role": "observation"}


def find_roles(
    inputs: Specs,
    outputs: Specs,
    nested_names: Any,
    masks_of_heads: Mapping[str, str],
    state: Mapping[str, str] | None,
) -> Roles:
    """Applies the rules that `PolicyModel` documents.

    Args:
        inputs, outputs: The model's tensors, by flat name.
        nested_names: The names of the inputs, nested like the model's argument.
        masks_of_heads: The inputs that a head receives as its `action_mask`, each with its path.
        state: The user's pairs of recurrent input and output, or None to find them by name.
    """
    named_as_masks = {
        name: name.partition("/")[2] for name in inputs if name.split("/")[0] == "action_mask"
    }
    found_masks = {**named_as_masks, **masks_of_heads}
    masks = {name: found_masks[name] for name in inputs if name in found_masks}
    if state is None:
        state = _pair_by_name(inputs, outputs)
    _check_state(state, inputs, outputs)
    states = {name: state[name] for name in inputs if name in state and name not in masks}
    observations = [name for name in inputs if name not in masks and name not in states]
    if not observations:
        raise ValueError(
            f"A policy needs an observation, but each of the inputs {list(inputs)} is a mask or "
            "recurrent state. If one is not state, pass the pairs that are, or none: state={}."
        )
    listed = nested_names if isinstance(nested_names, list | tuple) else ()
    positions = {name: index for index, name in enumerate(observations) if name in listed}
    return Roles(observations, masks, states, "value" if "value" in outputs else None, positions)


def _pair_by_name(inputs: Specs, outputs: Specs) -> dict[str, str]:
    """Pairs an input `x_in` with an output `x_out`, and an input `x` with an output `next_x`."""
    return {
        name: output
        for name in inputs
        for output in (f"{name.removesuffix('_in')}_out", f"next_{name}")
        # A predicted next observation is an auxiliary output, not memory.
        if output in outputs
        and not name.startswith("obs")
        and _can_feed(outputs[output], inputs[name])
    }


def _check_state(state: Mapping[str, str], inputs: Specs, outputs: Specs) -> None:
    for name, output in state.items():
        if name not in inputs or output not in outputs:
            raise ValueError(
                f"`state` must map one of the inputs {list(inputs)} to one of the outputs "
                f"{list(outputs)}. Received: {name!r}: {output!r}."
            )
        if not _can_feed(outputs[output], inputs[name]):
            raise ValueError(
                f"`state` must pair tensors of one dtype and one fixed shape, and no strings. "
                f"Received {inputs[name]} and {outputs[output]}."
            )


def _can_feed(next_state: tf.TensorSpec, state: tf.TensorSpec) -> bool:
    # Under mixed precision, a float32 input comes back as float16.
    are_floats = state.dtype.is_floating and next_state.dtype.is_floating
    return (
        (are_floats or wire_dtype(state.dtype) == wire_dtype(next_state.dtype))
        and state.dtype != tf.string  # State starts from zeros.
        and state.shape[1:].is_fully_defined()
        and state.shape.is_compatible_with(next_state.shape)
    )
