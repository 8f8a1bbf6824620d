"""A model as every export format serves it: flat names, and dtypes that any client can send."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists import __version__
from tf_policy_dists.distributions.math.numerics import is_finite, keep_where
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.model.contract import CONTROL_NAMES, Contract, describe_specs, wire_specs
from tf_policy_dists.model.export_adjustments import for_export
from tf_policy_dists.model.graphs import Specs, Tensors, batch_size
from tf_policy_dists.model.heads import ModelHead
from tf_policy_dists.model.padded_inputs import outside_padding
from tf_policy_dists.specs.action_spaces import ArraySpace, unit_axes_of
from tf_policy_dists.specs.description import Description
from tf_policy_dists.specs.names import leaves, names_like, tensor_name

# The least number that rounds to infinity in float16.
_FLOAT16_OVERFLOW = 65520.0
PROPENSITY = "log_propensity"


class ServedModel:
    """Calls a model with one flat dict of tensors, and returns another.

    Args:
        convertible: Whether the graph is for LiteRT or ONNX.
        is_live: Whether the graph runs in this process, and must follow the model's weights.
            Otherwise some layers may be replaced by adjusted copies: see `for_export`.

    Attributes:
        traced_model: The Keras model that a call runs: the contract's, or its adjusted copy.
        input_specs, output_specs: The model's inputs and outputs, as a client sees them. The
            outputs gain `log_propensity`, unless the model has its own output of that name.
        given_action_specs: The further inputs that hold an action to score.

    Raises:
        TypeError, ValueError: If the model has a tensor that a server can't take or give.
    """

    def __init__(
        self, contract: Contract, convertible: bool = False, is_live: bool = False
    ) -> None:
        _check_tensors(contract)
        self.contract, self._convertible = contract, convertible
        self._traced = contract if is_live else for_export(contract, convertible)
        self.traced_model = self._traced.model
        self.input_specs = wire_specs(contract.input_specs)
        self.output_specs = wire_specs(contract.output_specs)
        self._adds_propensity = PROPENSITY not in self.output_specs
        if self._adds_propensity:
            is_wide = any(head.params_dtype == tf.float64 for head in contract.heads)
            dtype = tf.float64 if is_wide else tf.float32
            self.output_specs[PROPENSITY] = tf.TensorSpec([None], dtype, PROPENSITY)
        action_specs: Specs = {}
        for head in contract.heads:
            _check_description(head)
            names = (given_action_names(head), head.names("sample"))
            for given, output, sample in zip(*map(_flat, (*names, head.sample)), strict=True):
                _check_is_action(self.output_specs[output], sample)
                action_specs[given] = sample
        self.given_action_specs = wire_specs(action_specs)

    def __call__(
        self, inputs: Tensors, noise: Noise, deterministic: Any = False, evaluate: bool = False
    ) -> Tensors:
        """Runs the model. With `evaluate`, it scores the action in `inputs` and draws none.

        Each head's `valid` is also false for the rows that `check_inputs` finds unusable.
        """
        inputs, usable_rows = check_inputs(self.contract, inputs, self._convertible)
        heads, given_action = self.contract.heads, None
        if evaluate:
            # Not cast to the action's own dtype, which could wrap a wrong integer into the space.
            names = heads.join(map(given_action_names, heads))
            given_action = tf.nest.map_structure(inputs.__getitem__, names)
        run = self._traced.run(inputs, noise, deterministic, given_action)
        for name, index in self.contract.padded_inputs.items():
            if inputs[name].dtype.is_floating:
                is_bad = tf.equal(_is_number(self.contract, name, inputs, self._convertible), False)
                is_usable = _all_in_row(~outside_padding(is_bad, run.head_calls[index]))
                usable_rows = is_usable if usable_rows is None else usable_rows & is_usable
        named = run.named
        if self._adds_propensity:
            dtype = self.output_specs[PROPENSITY].dtype
            named[PROPENSITY] = _log_propensity(run.head_outputs, deterministic, dtype, inputs)
        if usable_rows is not None:
            for name in (tensor_name((head.prefix, "valid")) for head in heads):
                named[name] = _only_in_rows(named[name], usable_rows)
        return {name: tf.cast(named[name], spec.dtype) for name, spec in self.output_specs.items()}

    def describe(self, added_inputs: Mapping[str, Specs], outputs: Specs) -> Description:
        """An export's description, given the inputs that each of its signatures adds."""
        return {
            "libraries": {
                "tf_policy_dists": __version__,
                "tensorflow": tf.__version__,
                "keras": keras.__version__,
            },
            **self.contract.describe(),
            "outputs": describe_specs(outputs),
            "signatures": {name: describe_specs(specs) for name, specs in added_inputs.items()},
        }


def row_control_specs() -> Specs:
    """The inputs that choose, for each row, a seed and whether to act greedily."""
    return {
        "seed": tf.TensorSpec([None], tf.int64, "seed"),
        "deterministic": tf.TensorSpec([None], tf.bool, "deterministic"),
    }


def given_action_names(head: ModelHead) -> Any:
    """The names of the inputs that hold an action for `head` to score, nested like the action."""
    return names_like(head.sample, ("given_action", "" if head.key == "" else head.prefix))


def _log_propensity(
    head_outputs: list[Any], deterministic: Any, dtype: tf.DType, inputs: Tensors
) -> tf.Tensor:
    """[B]: the log-prob that each row returned its action, over all heads and steps."""
    if deterministic is True:
        return tf.zeros([batch_size(inputs)], dtype)
    totals = (tf.cast(output["total_log_probs"], dtype) for output in head_outputs)
    drawn = functools.reduce(tf.add, (tf.reduce_sum(x, [*range(1, x.shape.rank)]) for x in totals))
    return drawn if deterministic is False else keep_where(~deterministic, drawn, 0.0)


def _flat(tree: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(tree)]


def _check_tensors(contract: Contract) -> None:
    if clashes := [name for name in contract.input_specs if name.split("/")[0] in CONTROL_NAMES]:
        raise ValueError(
            f"The signatures use the input names {CONTROL_NAMES}, but the model computes "
            f"with its own {clashes}. Rename that input."
        )
    for name, spec in (*contract.input_specs.items(), *contract.output_specs.items()):
        dtype = spec.dtype
        if not (dtype.is_floating or dtype.is_integer or dtype in (tf.bool, tf.string)):
            raise TypeError(
                f"An export takes and gives real numbers, bools and strings, but {name!r} is "
                f"{dtype.name}. Convert it outside the model."
            )
        if not spec.shape.rank or spec.shape[0] is not None:
            raise ValueError(
                "A server splits its reply along the batch axis, so every output must start with "
                f"it. Output {name!r} has shape {spec.shape}. Leave it out of the model, or repeat "
                "it for each row."
            )


def _check_description(head: ModelHead) -> None:
    """Refuses a head whose `describe_actions` gives another number of entries than its sample."""
    if "spaces" in head.action_space:
        return
    described = ArraySpace(head.action_space).shape
    actual = head.sample.shape[head.row_rank + unit_axes_of(head.action_space) :]
    if actual.num_elements() not in (None, math.prod(described)):
        raise ValueError(
            f"`describe_actions` of {head.label} gives actions of shape {described}, but each row "
            f"of its `sample` has the shape {actual}. Correct the description."
        )


def _check_is_action(output: tf.TensorSpec, sample: tf.TensorSpec) -> None:
    """Refuses a model whose `sample` output has another size or kind than its head's action."""
    of_head, returned = (
        (x.dtype.is_floating, math.prod(size or 1 for size in x.shape)) for x in (sample, output)
    )
    if of_head != returned:
        raise ValueError(
            f"Output {output.name!r} must keep the size and the kind of number of its head's "
            f"action, {sample.dtype.name} {sample.shape}. Received {output.dtype.name} "
            f"{output.shape}. Return it under another key."
        )


def check_inputs(
    contract: Contract, inputs: Tensors, convertible: bool = False
) -> tuple[Tensors, tf.Tensor | None]:
    """Returns inputs that the model can run on, and bool [B]: which rows were usable as sent.

    A row is unusable if its observation or state holds NaN, an index outside its space, or an
    infinity that the model can't take; or if any input holds a number outside the model's dtype.
    The heads can't see that: a ReLU or a tanh may turn NaN into a number, a one-hot turns a wrong
    index into zeros, and a cast wraps around. The flags are None if no input can be wrong.
    Padded inputs are left to `ServedModel`, since only a head knows where their padding is.
    """
    inputs, usable = dict(inputs), []
    for name, spec in contract.input_specs.items():
        sent, dtype = inputs[name], spec.dtype
        if dtype == tf.float16:
            size = tf.abs(sent)
            usable.append(_all_in_row((size < _FLOAT16_OVERFLOW) | tf.equal(size, math.inf)))
        elif dtype.is_integer and dtype != sent.dtype and name not in contract.bounds:
            usable.append(_all_in_row((sent >= int(dtype.min)) & (sent <= int(dtype.max))))
    for name in (*contract.roles.observations, *contract.roles.states):
        sent = inputs[name]
        if bounds := contract.bounds.get(name):
            # An embedding would fail the whole batch over one index that is out of range.
            low, high = (tf.constant(bounds[side], sent.dtype) for side in ("low", "high"))
            inputs[name] = tf.minimum(tf.maximum(sent, low), high)
            usable.append(_all_in_row(tf.equal(inputs[name], sent)))
        elif sent.dtype.is_floating and name not in contract.padded_inputs:
            usable.append(_all_in_row(_is_number(contract, name, inputs, convertible)))
    return inputs, functools.reduce(tf.logical_and, usable) if usable else None


def _is_number(contract: Contract, name: str, inputs: Tensors, convertible: bool) -> tf.Tensor:
    # LiteRT can't test float64.
    sent = tf.cast(inputs[name], tf.float32) if convertible else inputs[name]
    return is_finite(sent) if name in contract.finite_inputs else tf.equal(sent, sent)


def _only_in_rows(valid: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Returns `valid` [B, ...], made false wherever `rows` [B] is."""
    if valid.shape.rank > 1:
        rows = tf.reshape(rows, [-1] + [1] * (valid.shape.rank - 1))
    return tf.logical_and(tf.cast(valid, tf.bool), rows)


def _all_in_row(flags: tf.Tensor) -> tf.Tensor:
    inner_axes = list(range(1, flags.shape.rank))
    return tf.reduce_all(flags, inner_axes) if inner_axes else flags
