"""Finds the lists that a model needs to be equally long, such as offers and their prices.

The model can't be left to fail on them in a request: it would broadcast a list of one item. So
each list gets a length of its own, and TensorFlow's shape inference shows which ones clash. Running
the model would show that too, but TensorFlow prints every failed run.
"""

import math
from typing import Any

import tensorflow as tf

from tf_policy_dists.model.graphs import FIND, Specs, Tensors
from tf_policy_dists.serving.export.rewrites import copy_op

# A known number of rows lets inference follow a length through a reshape, as in a `Dense`.
_ROWS = 2


def paired_lists(act: Any, lists: Specs) -> list[tuple[str, str]]:
    """The pairs among the inputs `lists` of the concrete function `act` that need one length."""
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
    fed = {
        x.name: [_ROWS, *(lengths[spec.name] if size is None else size for size in x.shape[1:])]
        for x, spec in zip(act.inputs, specs, strict=False)
    }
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
                if old.name in fed:
                    new.set_shape(fed[old.name])
                for shape in (old.shape, _uninferred_shape(op, rebuilt)):
                    if new.shape.is_compatible_with(shape):
                        new.set_shape(shape)
                rebuilt[old.name] = new
    return None


def _uninferred_shape(op: tf.Operation, rebuilt: Tensors) -> Any:
    """The shape of the result of a lookup or a recurrent layer, which inference loses. Or None."""
    if op.type == FIND and op.outputs[0].shape.rank == op.inputs[1].shape.rank:
        return rebuilt[op.inputs[1].name].shape
    if op.type == "TensorListStack" and (loop := op.inputs[0].op).type.endswith("While"):
        # The loop fills a list that was reserved with a place for each step.
        reserve = loop.inputs[op.inputs[0].value_index].op
        if reserve.type == "TensorListReserve" and (rank := op.outputs[0].shape.rank):
            steps = tf.fill([rebuilt[reserve.inputs[1].name]], 0).shape[0]
            return [steps, *[None] * (rank - 1)]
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
