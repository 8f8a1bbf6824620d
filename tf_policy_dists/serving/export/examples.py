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
from tf_policy_dists.model.graphs import Specs, Tensors
from tf_policy_dists.model.heads import ModelHeads
from tf_policy_dists.serving.export.padding import joined
from tf_policy_dists.serving.export.paired_lists import paired_lists
from tf_policy_dists.specs.description import Description

EXAMPLES_SIGNATURE = "serve_examples"
_REQUEST_SPECS = {"examples": tf.TensorSpec([None], tf.string, "examples")}
# The field of a `tf.train.Feature` that holds each dtype.
_FIELDS = {tf.string: "bytes_list", tf.int64: "int64_list", tf.float32: "float_list"}


class ExampleReader:
    """Reads the inputs `specs` of a model with `heads` from the features of the same names.

    Raises:
        ValueError: If a `tf.Example` can't hold one of the inputs.
    """

    def __init__(self, specs: Specs, heads: ModelHeads) -> None:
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
        self._specs, self._heads = specs, heads
        self._fields = {name: _FIELDS[_feature_dtype(spec)] for name, spec in specs.items()}

    def add_to(self, description: Description) -> None:
        """Adds the signature and its features to an export's description."""
        description["signatures"][EXAMPLES_SIGNATURE] = describe_specs(_REQUEST_SPECS)
        description["example_features"] = self._fields

    def request_for(self, row: Arrays) -> Arrays:
        """The signature's input for one row of the model's inputs."""
        return {"examples": np.array([serialized_example(row, self._fields)], object)}

    def endpoint(self, act: Any) -> tuple[Callable[[Tensors], Tensors], list[Specs]]:
        """The signature's function and specs, given a concrete function of the model's inputs."""
        specs = self._specs
        lists = {name: spec for name, spec in specs.items() if None in _sizes(spec)}
        pairs = paired_lists(act, lists)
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
            return _act_by_length(act, inputs, lengths, specs, self._heads)

        return serve_examples, [_REQUEST_SPECS]


def serialized_example(row: Arrays, fields: dict[str, str]) -> bytes:
    """A `tf.Example` of one row of inputs, given the field that holds each."""
    example = tf.train.Example()
    for name, field in fields.items():
        values = row[name].astype(np.int64) if field == "int64_list" else row[name]
        items = values.ravel().tolist()
        feature = getattr(example.features.feature[name], field)
        feature.value.extend(map(tf.compat.as_bytes, items) if field == "bytes_list" else items)
    return example.SerializeToString(deterministic=True)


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


def _act_by_length(
    act: Any, inputs: dict[str, Any], lengths: Tensors, specs: Specs, heads: ModelHeads
) -> Tensors:
    """Runs `act` on each group of rows with equal `lengths`, and joins the outputs."""
    distinct, group_of_row = tf.raw_ops.UniqueV2(x=tf.stack(list(lengths.values()), 1), axis=[0])

    def add_group(group: tf.Tensor, done: Tensors) -> tuple[tf.Tensor, Tensors]:
        rows = tf.where(tf.equal(group_of_row, group))[:, 0]
        batch = {name: tf.gather(x, rows) for name, x in inputs.items()}
        for name, length in zip(lengths, tf.unstack(distinct[group], len(lengths)), strict=True):
            sizes = [length if size is None else size for size in _sizes(specs[name])]
            batch[name] = tf.reshape(batch[name].flat_values, [tf.size(rows, tf.int64), *sizes])
        return group + 1, joined(done, act(batch), heads)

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
