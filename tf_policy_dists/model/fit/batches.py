"""Makes one batch fit the model, inside a step: its structure, its shapes and its bad numbers."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.math.numerics import keep_where
from tf_policy_dists.model.fit.dropped_rows import can_be_squared
from tf_policy_dists.model.naming import name_inputs
from tf_policy_dists.model.raw_inputs import fits_dtype
from tf_policy_dists.specs.names import TreePath, leaves, names_like, tensor_name

if TYPE_CHECKING:
    from tf_policy_dists.model.contract import Contract, ModelRun


def used_columns(signature: Any, inputs: Any) -> Any:
    """From a dict that names every input, just those, nested as the model takes them.

    Any other `inputs` are returned as they are, for the model to match or to refuse.
    """

    def by_name(value: Any, path: TreePath) -> Iterator[tuple[str, Any]]:
        yield tensor_name(path), value
        if isinstance(value, Mapping):
            for key, child in value.items():
                yield from by_name(child, (*path, key))

    if not isinstance(inputs, Mapping):
        return inputs
    columns, names = dict(by_name(inputs, ())), name_inputs(signature)
    if not columns.keys() >= set(keras.tree.flatten(names)):
        return inputs
    return keras.tree.map_structure(columns.__getitem__, names)


def as_declared(signature: Any, inputs: Any) -> Any:
    """The inputs that the model uses, with [B] made [B, 1] where it takes that."""
    inputs = used_columns(signature, inputs)
    flat, specs = keras.tree.flatten(inputs), keras.tree.flatten(signature)
    if len(flat) != len(specs) or isinstance(inputs, Mapping) != isinstance(signature, Mapping):
        return inputs
    for index, (values, spec) in enumerate(zip(flat, specs, strict=True)):
        if not hasattr(values, "dtype"):
            continue
        if (spec.dtype == tf.string) != (tf.string == values.dtype):
            name = keras.tree.flatten(name_inputs(signature))[index]
            raise TypeError(
                f"Input {name!r} is declared as {spec.dtype.name}, but its data is "
                f"{tf.as_dtype(values.dtype).name}. Convert the data, or change the input's dtype."
            )
        if spec.shape[1:] == [1] and len(values.shape) == 1:
            flat[index] = values[:, None]
    return keras.tree.pack_sequence_as(inputs, flat)


def check_ranks(data: Any) -> None:
    """Refuses a batch with a tensor whose number of axes is unknown while the step is traced."""
    for path, values in leaves(data):
        if tf.is_tensor(values) and values.shape.rank is None:
            raise ValueError(
                f"Each tensor of a batch needs a known number of axes, but that at {path} has "
                "none. In a data set, declare its shape with tf.ensure_shape. If a generator now "
                "gives other axes than before, such as [B, 1] after [B], call `compile` again."
            )


def without_bad_numbers(
    contract: Contract, inputs: Any, id_dtypes: Mapping[str, tf.DType]
) -> tuple[Any, dict[str, tf.Tensor]]:
    """Replaces each number that the model can't take with 0. Also flags them, by input.

    Leaving a row out of the loss is not enough: its NaN would still reach the gradients, and the
    statistics of a batch normalisation. `id_dtypes` has the inputs that are cast to integers.
    """
    names: Iterable[str]
    checked = {*contract.roles.observations, *contract.roles.states, *contract.finite_inputs}
    checked |= id_dtypes.keys()
    if isinstance(inputs, Mapping):
        names = keras.tree.flatten(names_like(inputs, ()))
    else:
        own_names = collections.defaultdict(str, {name: name for name in checked})
        names = keras.tree.flatten(contract.nest(own_names))
    # With `run_eagerly`, `train_on_batch` passes the user's arrays on as they are.
    flat = [tf.constant(x) if isinstance(x, np.ndarray) else x for x in keras.tree.flatten(inputs)]
    bad_numbers = {}
    for index, (name, values) in enumerate(zip(names, flat, strict=False)):
        if not isinstance(values, tf.Tensor) or name not in checked:
            continue
        if name in id_dtypes and values.dtype not in (id_dtypes[name], tf.bool):
            is_usable = fits_dtype(values, id_dtypes[name])
        elif values.dtype.is_floating:
            must_be_finite = name in contract.finite_inputs
            is_usable = can_be_squared(values) if must_be_finite else ~tf.math.is_nan(values)
        else:
            continue
        flat[index] = tf.where(is_usable, values, tf.zeros((), values.dtype))
        bad_numbers[name] = tf.equal(is_usable, False)
    return keras.tree.pack_sequence_as(inputs, flat), bad_numbers


def usable_extras(extras: Any, rows: tf.Tensor) -> tuple[Any, tf.Tensor]:
    """The extras with floats in the dtype of `rows`, and which rows held a NaN or an infinity.

    The mean of the batch's other values replaces such a number. A 0 would not do: a loss may
    divide by it, and the gradient of even a dropped row would then be NaN.
    """
    flat = [tf.convert_to_tensor(values) for values in keras.tree.flatten(extras)]
    is_bad = tf.zeros_like(rows, tf.bool)
    for index, values in enumerate(flat):
        if not values.dtype.is_floating:
            continue
        values = tf.cast(values, rows.dtype)
        is_number = tf.math.is_finite(values)
        count = tf.reduce_sum(tf.cast(is_number, rows.dtype))
        mean = tf.reduce_sum(keep_where(is_number, values / count, 0.0))
        flat[index] = tf.where(is_number, values, keep_where(count > 0, mean, 1.0))
        # An extra [B, T, ...] spoils one step of a sequence, and an extra [B] the whole sequence.
        flags = tf.reduce_any(
            ~is_number, list(range(_shared_axes(values, rows), values.shape.rank))
        )
        is_bad |= per_row(flags, rows, "Each of the `extras`") > 0
    return keras.tree.pack_sequence_as(extras, flat), is_bad


def _shared_axes(values: tf.Tensor, rows: tf.Tensor) -> int:
    """How many leading axes of `values` are those of `rows`. The batch axis always is."""
    for axis in range(1, rank := min(values.shape.rank, rows.shape.rank)):
        if values.shape[axis] not in (None, rows.shape[axis]):
            return axis
    return rank


def logged_actions(contract: Contract, run: ModelRun, actions: Any) -> Any:
    """`actions` in the shapes of the heads' samples. Refuses a shape that would only broadcast."""
    shaped = []
    parts = contract.heads.split(actions, "actions")
    for head, action, output in zip(contract.heads, parts, run.head_outputs, strict=True):
        rows = output["valid"].shape
        shaped.append(head.shaped_like_sample(action, rows.rank))
        specs = dict(leaves(head.sample))
        for path, part in leaves(shaped[-1]):
            wanted = rows + specs[path].shape[head.row_rank :]
            if not wanted.is_compatible_with(part.shape):
                raise ValueError(
                    f"The actions for {head.label} must have the shape of its sample, {wanted}. "
                    f"Received shape {part.shape}. Give a discrete action as its index."
                )
    return contract.heads.join(shaped)


def per_row(values: Any, rows: tf.Tensor, name: str, remedy: str = "") -> tf.Tensor:
    """`values` for each entry of `rows`. For [B, T] they may be [B], [B, T] or [B, T, 1]."""
    values = given = tf.cast(values, rows.dtype)
    if values.shape.rank > 1 and values.shape[-1] == 1:
        values = values[..., 0]
    rank = values.shape.rank
    if not rank or not values.shape.is_compatible_with(rows.shape[:rank]):
        raise ValueError(
            f"{name} must have one number for each row, in shape {rows.shape}. "
            f"Received shape {given.shape}.{remedy}"
        )
    # Sizes that are unknown here are checked at run time: unlike a sum, this can't widen `rows`.
    values = tf.broadcast_to(values[(..., *[None] * (rows.shape.rank - rank))], tf.shape(rows))
    return tf.ensure_shape(values, rows.shape)
