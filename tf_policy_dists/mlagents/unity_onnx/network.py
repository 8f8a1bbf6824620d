"""Rewrites a Keras policy as a function of Unity's inputs, using only ops that Unity can run."""

import re
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.discrete.branches import branch_layout
from tf_policy_dists.layers.continuous.gaussian import GaussianHead
from tf_policy_dists.layers.discrete.categorical import MultiCategoricalHead
from tf_policy_dists.layers.discrete.pointer import PointerHead
from tf_policy_dists.layers.interception import HeadCall
from tf_policy_dists.layers.structured.composite import CompositeHead
from tf_policy_dists.mlagents.scaled_gaussian import ScaledGaussianHead
from tf_policy_dists.model import graphs
from tf_policy_dists.model.export_adjustments import for_export
from tf_policy_dists.model.graphs import Specs, Tensors
from tf_policy_dists.model.policy_model import deployed_contract
from tf_policy_dists.specs.names import leaves
from tf_policy_dists.specs.numbers import IMPOSSIBLE

MASKED_LOGITS = "masked_logits"
NOISE = "noise"

_KINDS: dict[type, str] = {
    GaussianHead: "continuous",
    ScaledGaussianHead: "continuous",
    MultiCategoricalHead: "discrete",
}
_SENSOR_NUMBER = re.compile(r"(?:obs_|observation/)?(\d+)")


class UnityNetwork:
    """Computes Unity's continuous actions and recurrent state, and the masked logits.

    Attributes:
        continuous_size: The number of continuous actions, which may be 0.
        branches: The size of each discrete branch. There may be none.
        memory_size: The width M of all recurrent inputs together.
    """

    def __init__(self, model: keras.Model) -> None:
        self._contract = contract = for_export(deployed_contract(model), convertible=True)
        self._inputs, roles = contract.input_specs, contract.roles
        if contract.control_inputs:
            raise ValueError(
                "Unity gives a model only observations, a mask and memory, but `model` also takes "
                f"{sorted(contract.control_inputs)}. Build one on the same layers without them."
            )
        sensors, self._masks, self._states = map(
            contract.in_declared_order, (roles.observations, roles.masks, roles.states)
        )
        numbers = {name: _SENSOR_NUMBER.fullmatch(name) for name in sensors}
        if all(numbers.values()):
            sensors.sort(key=lambda name: int(numbers[name][1]))  # type: ignore[index]
        self._sensors = sensors
        for name, spec in self._inputs.items():
            ranks = (2, 3, 4) if name in sensors else (2,)
            if None in spec.shape.as_list()[1:] or spec.shape.rank not in ranks:
                raise ValueError(
                    "Unity needs inputs of fixed sizes, of rank 2 to 4 for a sensor and else of "
                    f"rank 2. Received {name!r} with shape {spec.shape}."
                )
            if spec.shape.rank == 4 and not spec.dtype.is_floating:
                raise ValueError(
                    f"Unity gives images as floats from 0 to 1, but the input {name!r} is "
                    f"{spec.dtype.name}. Export a model that takes float32 and multiplies by 255."
                )
        self.memory_size = sum(self._inputs[name].shape[1] for name in self._states)
        self.continuous_size = 0
        self.branches: tuple[int, ...] = ()
        mask_width = sum(self._inputs[name].shape[1] for name in self._masks)
        graphs.trace(self._find_sizes, self._specs(mask_width))

    @property
    def input_specs(self) -> Specs:
        """Unity's inputs, in order."""
        return self._specs(sum(self.branches))

    def trace(self) -> Any:
        """The traced function. For continuous actions it also takes standard normal `NOISE`."""
        specs = self.input_specs
        if self.continuous_size:
            specs[NOISE] = tf.TensorSpec([None, self.continuous_size], name=NOISE)
        return graphs.trace(self._outputs, specs)

    def _outputs(self, inputs: Tensors) -> Tensors:
        parts, states = self._run(inputs)
        outputs: Tensors = {}
        if "continuous" in parts:
            head, features = parts["continuous"]
            outputs |= _continuous_actions(head, features, inputs[NOISE])
        if "discrete" in parts:
            outputs[MASKED_LOGITS] = _masked_logits(parts["discrete"], inputs["action_masks"])
        if states:
            outputs["recurrent_out"] = tf.reshape(tf.concat(states, 1), [-1, 1, self.memory_size])
        return outputs

    def _specs(self, mask_width: int) -> Specs:
        shapes: dict[str, Any] = {}
        for index, name in enumerate(self._sensors):
            shape = self._inputs[name].shape.as_list()[1:]
            shapes[f"obs_{index}"] = (shape[2], *shape[:2]) if len(shape) == 3 else shape
        if mask_width:
            shapes["action_masks"] = (mask_width,)
        if self.memory_size:
            shapes["recurrent_in"] = (1, self.memory_size)
        return {name: tf.TensorSpec([None, *shape], name=name) for name, shape in shapes.items()}

    def _find_sizes(self, inputs: Tensors) -> None:
        parts, _ = self._run(inputs)
        if "continuous" in parts:
            self.continuous_size = parts["continuous"][0].size
        if "discrete" in parts:
            self.branches = parts["discrete"].branches

    def _model_inputs(self, inputs: Tensors) -> Tensors:
        """Converts Unity's inputs to the model's, by name."""
        named = {}
        for index, name in enumerate(self._sensors):
            sensor = inputs[f"obs_{index}"]
            named[name] = tf.transpose(sensor, [0, 2, 3, 1]) if sensor.shape.rank == 4 else sensor
        if self._masks:
            named |= self._split(inputs["action_masks"], self._masks)
        if self.memory_size:
            memory = tf.reshape(inputs["recurrent_in"], [-1, self.memory_size])
            named |= self._split(memory, self._states)
        return named

    def _split(self, joined: tf.Tensor, names: list[str]) -> Tensors:
        widths = [self._inputs[name].shape[1] for name in names]
        parts = tf.split(joined, widths, 1) if len(names) > 1 else [joined]
        return dict(zip(names, parts, strict=True))

    def _run(self, inputs: Tensors) -> tuple[dict[str, Any], list[tf.Tensor]]:
        """Returns what the heads give for each kind of action, and the next recurrent states.

        That is the head and its features for "continuous", and a `_Choice` for "discrete".
        """
        # The heads' samples are discarded. The ONNX graph samples from the heads' input features.
        run = self._contract.run(self._model_inputs(inputs), seed=0)
        parts: dict[str, Any] = {}
        for call in run.head_calls:
            if "discrete" not in parts and (choice := _pointer_choice(call)):
                parts["discrete"] = choice
                continue
            _check_call(call, inputs)
            for head, features in _simple_heads(call.head, _float32(call.features)):
                kind = _KINDS.get(type(head))
                if kind is None or kind in parts:
                    raise ValueError(
                        "A model for Unity may have one GaussianHead and one MultiCategoricalHead. "
                        f"Received {'a second' if kind else 'the'} {type(head).__name__} "
                        f"{head.name!r}. `tpd.export_onnx` writes other heads, for other runtimes."
                    )
                parts[kind] = (head, features) if kind == "continuous" else _choice(head, features)
        return parts, [_float32(run.next_states[name]) for name in self._states]


class _Choice(NamedTuple):
    """A discrete action. `allowed` is the model's own mask of 0s and 1s, or None."""

    branches: tuple[int, ...]
    logits: tf.Tensor
    allowed: tf.Tensor | None = None


def _choice(head: Any, features: tf.Tensor) -> _Choice:
    logits = _projected(head, features, slice(None))
    if head.temperature is not None:
        logits /= _float32(head.temperature)
    return _Choice(head.branches, logits)


def _pointer_choice(call: HeadCall) -> _Choice | None:
    """The choice of a pointer, if its action is one zero-based index into a fixed-size list."""
    head, *others = call.head.leaves()
    if others or type(head) is not PointerHead or head.top_k > 1:
        return None
    scores, space = call.distribution.params, call.head.describe_actions()
    if scores.shape.rank != 2 or not scores.shape[1] or np.any(space.get("start", 0)):
        return None
    masks = [_float32(tf.less(0.0, _float32(mask))) for _, mask in leaves(call.action_mask)]
    return _Choice((scores.shape[1],), _float32(scores), *masks)


def _check_call(call: HeadCall, inputs: Tensors) -> None:
    if isinstance(call.features, list | tuple):
        raise ValueError(
            f"A head for Unity takes one tensor, but {call.head.name!r} takes several. "
            "`tpd.export_onnx` writes such a head, for other runtimes."
        )
    if call.features.shape.rank != 2:
        raise ValueError(
            f"Unity decides one step at a time, so a head must take [batch, F]. Received shape "
            f"{call.features.shape} for {call.head.name!r}."
        )
    masks = [mask for _, mask in leaves(call.action_mask)]
    if masks and (
        not all(map(tf.is_symbolic_tensor, masks))
        or graphs.inputs_reached(masks, inputs) != {"action_masks"}
    ):
        raise ValueError(
            f"In Unity the game supplies the action mask, but that of {call.head.name!r} is fixed "
            "or computed in the model. Make the mask a separate input."
        )


def _simple_heads(head: Any, features: tf.Tensor) -> list[tuple[Any, tf.Tensor]]:
    if type(head) is not CompositeHead:
        return [(head, features)]
    parts = keras.tree.flatten(head.parts)
    widths = [part.projection_size for part in parts]
    pieces = [features] * len(parts) if head.project else tf.split(features, widths, 1)
    return [pair for part in zip(parts, pieces, strict=True) for pair in _simple_heads(*part)]


def _float32(value: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value), tf.float32)


def _projected(head: Any, features: tf.Tensor, columns: slice) -> tf.Tensor:
    """Some columns of the output of the head's dense layer.

    The weights are sliced, not the output, so that the converter can fold the slices away.
    """
    if not head.project:
        return features[:, columns]
    product = features @ _float32(head.kernel)[:, columns]
    return product + _float32(head.bias)[columns] if head.use_bias else product


def _continuous_actions(head: Any, features: tf.Tensor, noise: tf.Tensor) -> Tensors:
    mu = _projected(head, features, slice(head.size))
    if head.condition_sigma:
        log_sigma = _projected(head, features, slice(head.size, None))
    else:
        log_sigma = _float32(head.log_sigma)
    raws = {
        "continuous_actions": mu + noise * tf.exp(head._clip_log_sigma(log_sigma)),
        "deterministic_continuous_actions": mu,
    }
    # The squash or scaling doesn't depend on the distribution's parameters, so zeros will do.
    distribution = head.distribution(np.zeros([1, head.params_size], head.params_dtype))
    return {name: _float32(distribution.score_raw(raw).sample) for name, raw in raws.items()}


def _masked_logits(choice: _Choice, masks: tf.Tensor) -> tf.Tensor:
    if choice.allowed is not None:
        masks *= choice.allowed
    # ML-Agents' files have no select operator, so multiply by the mask of 0s and 1s instead. A
    # masked logit becomes a very low constant. The constant is highest for a branch's first action,
    # so that a wholly masked branch takes that action.
    is_first = branch_layout(choice.branches).index_in_branch == 0
    floors = np.where(is_first, IMPOSSIBLE, 2 * IMPOSSIBLE).astype(np.float32)
    return choice.logits * masks + (masks - 1) * -floors
