"""The signature `serve_examples`, which reads a model's inputs from serialised `tf.Example`s.

A list is an input with one open size, such as candidates or their mask. Lists are never padded,
since a model may have no mask, or pool over its candidates. Instead the model runs once for each
group of examples whose lists have the same lengths.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.model.contract import describe_specs
from tf_policy_dists.model.graphs import FIND, Specs, Tensors
from tf_policy_dists.serving.export.rewrites import copy_op
from tf_policy_dists.specs.description import Description

EXAMPLES_SIGNATURE = "serve_examples"
_REQUEST_SPECS = {"examples": tf.TensorSpec([None], tf.string, "examples")}
# The field of a `tf.train.Feature` that holds each dtype.
_FIELDS = {tf.string: "bytes_list", tf.int64: "int64_list", tf.float32: "float_list"}


class ExampleReader:
    """Reads the inputs `specs` from the features of the same names.

    Raises:
        ValueError: If a `tf.Example` can't hold one of the inputs.
    """

    def __init__(self, specs: Specs) -> None:
        for name, spec in specs.items():
            if spec.dtype == tf.float64:
                raise ValueError(
                    f"`examples=True` can't serve the float64 input {name!r}: a tf.Example rounds "
                    "its floats to float32. Declare that input as float32 or int64."
                )
            if _sizes(spec).count(None) > 1:
                raise ValueError(
                    f"`examples=True` can't serve the input {name!r} of shape {spec.shape}: a "
                    "feature is a flat list, whose length gives only one open size. Fix the other "
                    "sizes with `input_signature`."
                )
        self._specs = specs
        self._fields = {name: _FIELDS[_feature_dtype(spec)] for name, spec in specs.items()}

    def add_to(self, description: Description) -> None:
        """Adds the signature and its features to an export's description."""
        description["signatures"][EXAMPLES_SIGNATURE] = describe_specs(_REQUEST_SPECS)
        description["example_features"] = self._fields

    def request_for(self, row: Arrays) -> Arrays:
        """The signature's input for one row of the model's inputs."""
        example = tf.train.Example()
        for name, spec in self._specs.items():
            values = row[name].astype(_feature_dtype(spec).as_numpy_dtype)
            feature = getattr(example.features.feature[name], self._fields[name])
            feature.value.extend(values.ravel().tolist())
        return {"examples": np.array([example.SerializeToString(deterministic=True)], object)}

    def endpoint(self, act: Any) -> tuple[Callable[[Tensors], Tensors], list[Specs]]:
        """The signature's function and specs, given a concrete function of the model's inputs."""
        specs = self._specs
        lists = {name: spec for name, spec in specs.items() if None in _sizes(spec)}
        pairs = _lists_of_one_length(act, lists)
        features = {
            name: tf.io.RaggedFeature(_feature_dtype(spec), row_splits_dtype=tf.int64)
            if name in lists
            else tf.io.FixedLenFeature(_sizes(spec), _feature_dtype(spec))
            for name, spec in specs.items()
        }

        @tf.autograph.experimental.do_not_convert
        def serve_examples(request: Tensors) -> Tensors:
            parsed = tf.io.parse_example(request["examples"], features)
            inputs = {name: _exact_cast(parsed[name], spec) for name, spec in specs.items()}
            if not lists:
                return act(inputs)
            lengths = _list_lengths(request["examples"], inputs, lists, pairs)
            return _act_by_length(act, inputs, lengths, specs)

        return serve_examples, [_REQUEST_SPECS]


def _sizes(spec: tf.TensorSpec) -> list[Any]:
    return spec.shape.as_list()[1:]


def _feature_dtype(spec: tf.TensorSpec) -> tf.DType:
    return tf.int64 if spec.dtype.is_integer or spec.dtype.is_bool else spec.dtype


def _require(is_met: tf.Tensor, rule: str) -> tf.Operation:
    """An op that fails the request, with the first few examples that break `rule`."""
    rows = tf.cast(tf.where(~is_met)[:, 0], tf.int32)
    return tf.Assert(tf.reduce_all(is_met), [f"{rule}. See the examples at:", rows], summarize=10)


def _exact_cast(feature: Any, spec: tf.TensorSpec) -> Any:
    """Casts a parsed feature, dense or ragged, and fails the request if a value would change."""
    if feature.dtype == spec.dtype:
        return feature
    low, high = (0, 1) if spec.dtype.is_bool else (spec.dtype.min, spec.dtype.max)
    low, high = int(low), min(int(high), tf.int64.max)
    fits = tf.reduce_all((feature >= low) & (feature <= high), list(range(1, feature.shape.rank)))
    rule = f"Feature {spec.name} is {spec.dtype.name}, and must lie between {low} and {high}"
    with tf.control_dependencies([_require(fits, rule)]):
        return tf.cast(feature, spec.dtype)


def _list_lengths(
    examples: tf.Tensor, inputs: dict[str, Any], lists: Specs, pairs: list[tuple[str, str]]
) -> Tensors:
    """The open size of each list in each example, int64 [B], once the lists have been checked."""
    names, lengths = _feature_names(examples), {}
    for name, spec in lists.items():
        # TensorFlow's parser reads a missing list as an empty one.
        is_there = tf.reduce_any(tf.equal(names, name), 1)
        count, width = inputs[name].row_lengths(), math.prod(filter(None, _sizes(spec)))
        rule = f"Feature {name} has shape {_sizes(spec)}, so it needs a multiple of {width} values"
        checks = [
            _require(is_there, f"Feature {name} is required but could not be found"),
            _require(tf.equal(count % width, 0), rule),
        ]
        with tf.control_dependencies(checks):
            lengths[name] = count // width
    checks = [
        _require(
            tf.equal(lengths[first], lengths[second]),
            f"Features {first} and {second} must list the same number of items",
        )
        for first, second in pairs
    ]
    with tf.control_dependencies(checks):
        return {name: tf.identity(length) for name, length in lengths.items()}


def _feature_names(examples: tf.Tensor) -> tf.Tensor:
    """The names of the features in each example: string [B, F], padded with ""."""
    # A name is field 1 of a map entry, which is field 1 of `Features`, which is field 1 of
    # `Example`. On the wire, each of those levels reads as a `BytesList`.
    parts = tf.concat([[""], examples], 0)  # The decoder refuses an empty batch.
    for _ in range(3):
        _, (parts,) = tf.io.decode_proto(parts, "tensorflow.BytesList", ["value"], [tf.string])
    shape = tf.shape(parts)
    return tf.reshape(parts, [shape[0], tf.reduce_prod(shape[1:])])[1:]


def _lists_of_one_length(act: Any, lists: Specs) -> list[tuple[str, str]]:
    """The pairs of lists that the model needs to be equally long.

    The model can't be left to fail on them: it would broadcast a list of one item. So each list
    gets a length of its own, and two lengths that clash in an op are made one, until none clash.
    """
    # Primes that no layer is likely to have as a size.
    primes = (n for n in range(1009, 10_000) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    lengths, pairs = dict(zip(lists, primes, strict=False)), []
    while len(set(lengths.values())) > 1 and (pair := _first_clash(act, lengths)):
        kept, dropped = (lengths[name] for name in pair)
        lengths = {name: kept if n == dropped else n for name, n in lengths.items()}
        pairs.append(pair)
    return pairs


def _first_clash(act: Any, lengths: dict[str, int]) -> tuple[str, str] | None:
    """Rebuilds the graph of `act` for lists of these lengths, and names two that an op rejects."""
    specs = tf.nest.flatten(act.structured_input_signature)
    fed = {x.name: lengths.get(spec.name) for x, spec in zip(act.inputs, specs, strict=False)}
    list_of_length = {length: name for name, length in reversed(lengths.items())}
    rebuilt: Tensors = {}
    with tf.Graph().as_default():
        for op in act.graph.get_operations():  # In the order of creation.
            inputs = [rebuilt[tensor.name] for tensor in op.inputs]
            if (outputs := _rebuilt(op, inputs)) is None:
                seen = [list_of_length.keys() & set(x.shape) for x in inputs if x.shape.rank]
                seen = [each for each in seen if each] or [set()]
                clashing = sorted(set.union(*seen) - set.intersection(*seen))
                # The lengths are to blame only if the op takes its inputs once they are equal.
                if len(clashing) > 1 and _rebuilt(op, [_equalized(x, clashing) for x in inputs]):
                    return list_of_length[clashing[0]], list_of_length[clashing[1]]
                outputs = [tf.raw_ops.Placeholder(dtype=x.dtype) for x in op.outputs]
            for old, new in zip(op.outputs, outputs, strict=True):
                if length := fed.get(old.name):
                    new.set_shape([None, *(size or length for size in old.shape[1:])])
                elif op.type == FIND and old.shape.rank == op.inputs[1].shape.rank:
                    new.set_shape(inputs[1].shape)  # TensorFlow infers no shape for a lookup.
                elif new.shape.is_compatible_with(old.shape):
                    new.set_shape(old.shape)
                rebuilt[old.name] = new
    return None


def _rebuilt(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor] | None:
    """The outputs of a copy of `op` on other inputs, or None if their shapes don't suit it."""
    try:
        return copy_op(op, inputs)
    except (ValueError, tf.errors.OpError):
        return None


def _equalized(tensor: tf.Tensor, lengths: list[int]) -> tf.Tensor:
    """A stand-in for `tensor`, whose sizes that are among `lengths` become the first of them."""
    if not tensor.shape.rank or set(tensor.shape).isdisjoint(lengths):
        return tensor
    shape = [lengths[0] if size in lengths else size for size in tensor.shape]
    return tf.raw_ops.Placeholder(dtype=tensor.dtype, shape=shape)


def _act_by_length(act: Any, inputs: dict[str, Any], lengths: Tensors, specs: Specs) -> Tensors:
    """Runs `act` on each group of rows with equal `lengths`, and pads the outputs with zeros."""
    distinct, group_of_row = tf.raw_ops.UniqueV2(x=tf.stack(list(lengths.values()), 1), axis=[0])

    def add_group(group: tf.Tensor, done: Tensors) -> tuple[tf.Tensor, Tensors]:
        rows = tf.where(tf.equal(group_of_row, group))[:, 0]
        batch = {name: tf.gather(x, rows) for name, x in inputs.items()}
        for name, length in zip(lengths, tf.unstack(distinct[group], len(lengths)), strict=True):
            sizes = [length if size is None else size for size in _sizes(specs[name])]
            batch[name] = tf.reshape(batch[name].flat_values, [tf.size(rows, tf.int64), *sizes])
        outputs = act(batch)
        return group + 1, {name: _joined(done[name], outputs[name]) for name in done}

    shapes = {name: [None, *x.shape[1:]] for name, x in act.structured_outputs.items()}
    no_rows = {
        name: tf.zeros([size or 0 for size in shapes[name]], x.dtype)
        for name, x in act.structured_outputs.items()
    }
    _, outputs = tf.while_loop(
        lambda group, _: group < tf.shape(distinct)[0],
        add_group,
        (0, no_rows),
        (tf.TensorShape([]), {name: tf.TensorShape(shape) for name, shape in shapes.items()}),
    )
    place = tf.math.invert_permutation(tf.argsort(group_of_row, stable=True))
    return {name: tf.gather(output, place) for name, output in outputs.items()}


def _joined(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The rows of both tensors, padded to the same sizes with zeros."""
    if first.shape[1:].is_fully_defined():
        return tf.concat([first, second], 0)
    largest = tf.maximum(tf.shape(first), tf.shape(second))[1:]

    def padded(x: tf.Tensor) -> tf.Tensor:
        # Only the end of each axis past the first grows.
        widths = tf.pad((largest - tf.shape(x)[1:])[:, None], [[1, 0], [1, 0]])
        return tf.pad(x, widths, constant_values=tf.zeros([], x.dtype))

    return tf.ensure_shape(tf.concat([padded(first), padded(second)], 0), [None, *first.shape[1:]])
