"""The checks that a model passes before any format is written.

Its graph must hold no op that a server can't run, its weights must be numbers, and it must have a
valid action for some made-up input. That input then serves as the export's example.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.masks.inputs import MaskReader
from tf_policy_dists.model import graphs
from tf_policy_dists.model.graphs import Tensors
from tf_policy_dists.model.heads import ModelHead
from tf_policy_dists.model.served import ServedModel
from tf_policy_dists.specs.names import tensor_name

_UNSERVABLE_OPS = {
    **dict.fromkeys(
        ("PyFunc", "PyFuncStateless", "EagerPyFunc"),
        "calls back into Python, which a server can't do. Write that step in TensorFlow ops",
    ),
    **dict.fromkeys(
        ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"),
        "changes a variable, which all requests would share. Pass state in and out, "
        "and leave random draws to the heads",
    ),
    **dict.fromkeys(
        ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"),
        "runs only on a GPU. Give that layer use_cudnn=False",
    ),
}
# The sizes to try for an axis that the model leaves open. A stack of convolutions needs a large
# size, a position embedding a small one, and a cut into patches a multiple of the patch.
_SIZES = (64, 16, 4, 1, 84, 120, 224, 512)
_MOST_SIZE_CHOICES = 256
_MOST_ENTRIES = 2**24
# The ranges from which float observations are made up. Zeros alone won't do: a sound model may
# divide by an observation or by the distance between two, or take a logarithm.
_RANGES = ((0, 0), (0, 1), (1, 1), (-1, 0), *[(-1, 1)] * 4, (1e2, 1e3), (1e11, 1e12))
# Past this, the product of two weights overflows float32.
_LARGEST_FACTOR = 2.0**64
_LONGEST_REASON = 500


def check_servable(traced: Any) -> None:
    """Raises if a traced `tf.function` needs Python, or can't serve several requests at once."""
    for node in graphs.nodes(traced.get_concrete_function().graph):
        if node.op in _UNSERVABLE_OPS:
            raise ValueError(f"`model` can't be exported: {node.name} {_UNSERVABLE_OPS[node.op]}.")


def check_weights(model: keras.Model) -> None:
    """Raises ValueError if training has left NaN or an overflow in the weights of `model`."""
    for weight in model.weights:
        if not tf.as_dtype(weight.dtype).is_floating:
            continue
        values = np.asarray(weight).astype(np.float64)
        is_broken = np.isnan(values)
        if weight.name.endswith(("kernel", "embeddings")):
            is_broken |= np.abs(values) > _LARGEST_FACTOR
        elif weight.name == "bias":  # A bias of -inf forbids an action.
            is_broken |= np.isposinf(values)
        # Other fixed weights may rightly be infinite, such as the bounds of an action.
        elif weight.trainable or weight.name.endswith(("mean", "variance")):
            is_broken |= np.isinf(values)
        if is_broken.any():
            raise _broken(f"its weight {weight.path!r} holds {values[is_broken].flat[0]}")


def find_example(served: ServedModel, act_greedily: Callable[[Tensors], Tensors]) -> Arrays:
    """Returns one row of inputs on which the model acts soundly, on a CPU.

    Raises:
        ValueError: If the model's weights are broken, or there is no such row.
    """
    check_weights(served.contract.model)
    failure, unsound = None, []
    for inputs in _candidates(served):
        try:
            with tf.device("CPU"):  # A GPU overlooks an index that is out of range.
                outputs = act_greedily(keras.tree.map_structure(tf.constant, inputs))
        except tf.errors.OpError as error:
            failure = failure or error
            continue
        unsound = [head.label for head in served.contract.heads if not _is_sound(head, outputs)]
        if not unsound:
            return inputs
    if unsound or failure is None:
        raise _broken(f"{', '.join(unsound)} has no valid action for any input that was tried")
    raise ValueError(
        "`model` can't be exported: on a CPU without XLA, it fails for every input that was tried. "
        "Fix any open size with `input_signature`, and convolve channels first only in Keras's own "
        "layers. The cause: "
        f"{failure.message[-_LONGEST_REASON:]}"
    ) from failure


def repeated(example: Arrays, rows: int) -> Arrays:
    """A batch of `rows` copies of what `find_example` returned."""
    return {name: array.repeat(rows, axis=0) for name, array in example.items()}


def _candidates(served: ServedModel) -> Iterator[Arrays]:
    """Yields rows of inputs, with masks that allow all, the lowest indices and a state of zeros."""
    contract, specs = served.contract, served.input_specs
    fixed = {name: bounds["low"] for name, bounds in contract.bounds.items()}
    fixed |= dict.fromkeys(contract.roles.states, 0)
    fixed |= {name: x.allow_all for name, x in MaskReader(contract.describe()).slots.items()}
    opened = [name for name, spec in specs.items() if None in spec.shape.as_list()[1:]]
    # Inputs with an open axis usually share one time axis, so equal sizes are tried first.
    equal = [(size,) * len(opened) for size in _SIZES]
    mixed = itertools.islice(itertools.product(_SIZES, repeat=len(opened)), _MOST_SIZE_CHOICES)
    choices = dict.fromkeys([*equal, *mixed])
    generator = np.random.default_rng(0)

    def made_up(name: str, shape: list[int], low: float, high: float) -> np.ndarray:
        dtype = specs[name].dtype
        value = generator.uniform(low, high, shape) if dtype.is_floating else int(high > 0)
        return np.full(shape, fixed.get(name, value), dtype.as_numpy_dtype)

    for (low, high), sizes in itertools.product(_RANGES, choices):
        size_of = dict(zip(opened, sizes, strict=True))
        shapes = {
            name: [1, *(size_of[name] if size is None else size for size in spec.shape[1:])]
            for name, spec in specs.items()
        }
        if all(math.prod(shapes[name]) <= _MOST_ENTRIES for name in opened):
            yield {name: made_up(name, shape, low, high) for name, shape in shapes.items()}


def _is_sound(head: ModelHead, outputs: Tensors) -> bool:
    """Whether `head` has a valid action, or lacks one only because the model forbids them all."""
    valid, params = (outputs[tensor_name((head.prefix, key))] for key in ("valid", "params"))
    if np.all(valid):
        return True
    # A mask or bounds that the model computes may rightly allow nothing for a made-up observation.
    has_own_limits = head.has_computed_limits or np.isneginf(params).any()
    return bool(has_own_limits and np.all(params < math.inf))


def _broken(finding: str) -> ValueError:
    return ValueError(
        f"`model` is broken, so nothing was written: {finding}. Load the last good weights. If "
        "training diverged, look for NaN in its data, or lower the learning rate."
    )
