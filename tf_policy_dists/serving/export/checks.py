"""The checks that a model passes before any format is written.

Its graph must hold no op that a server can't run, its weights must be numbers, and it must have a
valid action for some made-up input. That input then serves as the export's example.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.masks.inputs import MaskReader
from tf_policy_dists.model import graphs
from tf_policy_dists.model.adapted import check_adapted
from tf_policy_dists.model.graphs import Tensors
from tf_policy_dists.model.heads import ModelHead
from tf_policy_dists.model.served import ServedModel
from tf_policy_dists.model.sublayers import with_sublayers
from tf_policy_dists.serving.export.known_keys import known_values
from tf_policy_dists.specs.action_spaces import has_open_sizes
from tf_policy_dists.specs.description import Description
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
    **dict.fromkeys(
        ("LookupTableInsertV2", "LookupTableRemoveV2"),
        "changes a lookup table, which all requests would share. Fill the table beforehand",
    ),
}
# The sizes to try for an axis that the model leaves open. A stack of convolutions needs a large
# size, a position embedding a small one, and a cut into patches a multiple of the patch.
_SIZES = (64, 16, 4, 1, 84, 120, 224, 512)
# Sizes for axes that differ, such as units and candidates, or a mask with one more entry to pass.
_UNEVEN_SIZES = (4, 5)
_MOST_SIZE_CHOICES = 256
_MOST_ENTRIES = 2**24
# The ranges from which float observations are made up. Zeros alone won't do: a sound model may
# divide by an observation or by the distance between two, or take a logarithm.
_RANGES = ((0, 0), (0, 1), (1, 1), (-1, 0), *[(-1, 1)] * 4, (1e2, 1e3), (1e11, 1e12))
# Past this, the product of two weights overflows float32.
_LARGEST_FACTOR = 2.0**64
_LONGEST_REASON = 500

# A size for each open axis of each input, in order.
Sizes = tuple[int, ...]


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
    choices = [*_equal_sizes(served), *_uneven_sizes(served), *_sizes_by_input(served)]
    fills = [known, {}] if (known := known_values(served.contract)) else [{}]
    rows = (_made_up_rows(served, _RANGES, dict.fromkeys(choices), fill) for fill in fills)
    for inputs in itertools.chain.from_iterable(rows):
        try:
            unsound = _unsound_heads(served, act_greedily, inputs)
        except tf.errors.OpError as error:
            if isinstance(error, tf.errors.FailedPreconditionError):
                check_adapted(served.contract.model)
            if failure is None or _is_unknown_token(error):
                failure = error
            continue
        if not unsound:
            return inputs
    if unsound or failure is None:
        raise _broken(f"{', '.join(unsound)} has no valid action for any input that was tried")
    if _is_unknown_token(failure):
        layers = with_sublayers(served.contract.model)
        strict = [x.name for x in layers if getattr(x, "num_oov_indices", None) == 0]
        raise ValueError(
            "`model` can't be exported: an export needs a sample request, but a lookup with "
            f"num_oov_indices=0, among {strict}, knew no token that was tried. The sample can "
            "only hold an integer or UTF-8 text from the vocabulary, so it fails if the model "
            "changes an input before the lookup, or if the tokens are other bytes. Give that "
            "lookup num_oov_indices=1, or feed it such tokens directly."
        ) from failure
    raise ValueError(
        "`model` can't be exported: on a CPU without XLA, it fails for every input that was tried. "
        "Fix any open size with `input_signature`, and convolve channels first only in Keras's own "
        "layers. The cause: "
        f"{failure.message[-_LONGEST_REASON:]}"
    ) from failure


def _is_unknown_token(error: tf.errors.OpError) -> bool:
    return "found OOV values" in error.message  # The words of the assertion in Keras's lookups.


def resized_examples(
    served: ServedModel, act_greedily: Callable[[Tensors], Tensors], example: Arrays
) -> list[Arrays]:
    """Up to two more rows like `example`: with other open sizes, and with sizes that differ."""
    axes = open_axes(served)
    used = tuple(example[name].shape[axis] for name, axis in axes)
    # A size that a converter has fixed by mistake shows only if it changes, so change every one.
    guesses = [*_equal_sizes(served), *_sizes_by_input(served)] if axes else []
    all_changed = [sizes for sizes in guesses if all(np.not_equal(sizes, used))]
    # TensorFlow logs each guess that fails. So sizes that differ are tried only where a converter
    # could confuse two axes of one tensor, and those of a grid come first.
    specs = (*served.input_specs.values(), *served.output_specs.values())
    uneven = [tuple(3 + axis for _, axis in axes), *_uneven_sizes(served)]
    has_two_open_axes = any(spec.shape.as_list()[1:].count(None) > 1 for spec in specs)
    found, fill = [], {name: x.flat[0] for name, x in example.items() if x.dtype.kind in "iuO"}
    fill = {name: value for name, value in fill.items() if value}
    for choices in (all_changed, uneven if has_two_open_axes else []):
        for inputs in _made_up_rows(served, [(0, 1)], choices, fill):
            with contextlib.suppress(tf.errors.OpError):
                if not _unsound_heads(served, act_greedily, inputs):
                    found.append(inputs)
                    break
    return found


def repeated(example: Arrays, rows: int) -> Arrays:
    """A batch of `rows` copies of what `find_example` returned."""
    return {name: array.repeat(rows, axis=0) for name, array in example.items()}


def with_example_shapes(description: Description, example: Arrays) -> Description:
    """Adds to `description` a shape that works for each open size, and a string or id that does."""
    for name, entry in description["inputs"].items():
        values = example[name].ravel().tolist()
        if entry["role"] == "observation" and "bounds" not in entry and len(set(values)) == 1:
            if entry["dtype"] == "string":
                entry["example_value"] = values[0].decode()
            elif values[0]:
                entry["example_value"] = values[0]
        if None in entry["shape"][1:]:
            entry["example_shape"] = example[name].shape
    return description


def open_axes(served: ServedModel) -> list[tuple[str, int]]:
    """The input's name and the axis, for each size past the batch's that a call decides."""
    return [
        (name, axis)
        for name, spec in served.input_specs.items()
        for axis, size in enumerate(spec.shape)
        if axis and size is None
    ]


def _equal_sizes(served: ServedModel) -> list[Sizes]:
    """Open axes are often one and the same, such as those of candidates and their mask."""
    # For candidates and units a few will do, which keeps the example request short.
    sizes = (
        sorted(_SIZES, key=lambda size: size != 4)
        if has_open_sizes(served.contract.action_space)
        else _SIZES
    )
    return [(size,) * len(open_axes(served)) for size in sizes]


def _uneven_sizes(served: ServedModel) -> list[Sizes]:
    choices = itertools.product(_UNEVEN_SIZES, repeat=len(open_axes(served)))
    return [x for x in itertools.islice(choices, _MOST_SIZE_CHOICES) if len(set(x)) > 1]


def _sizes_by_input(served: ServedModel) -> list[Sizes]:
    """One size for all the open axes of each input, such as for a sequence beside an image."""
    names = [name for name, _ in open_axes(served)]
    distinct = list(dict.fromkeys(names))
    choices = itertools.islice(itertools.product(_SIZES, repeat=len(distinct)), _MOST_SIZE_CHOICES)
    return [tuple(sizes[distinct.index(name)] for name in names) for sizes in choices]


def _made_up_rows(
    served: ServedModel,
    ranges: Iterable[tuple[float, float]],
    choices: Iterable[Sizes],
    fill: dict[str, Any],
) -> Iterator[Arrays]:
    """Yields rows of inputs, with masks that allow all, the lowest indices and a state of zeros.

    An input in `fill` has that value throughout. Any other string is empty.
    """
    contract, specs, axes = served.contract, served.input_specs, open_axes(served)
    fixed = {name: b"" for name, spec in specs.items() if spec.dtype == tf.string} | fill
    fixed |= {name: bounds["low"] for name, bounds in contract.bounds.items()}
    fixed |= dict.fromkeys(contract.roles.states, 0)
    fixed |= {name: x.allow_all for name, x in MaskReader(contract.describe()).slots.items()}
    generator = np.random.default_rng(0)

    def made_up(name: str, shape: list[int], low: float, high: float) -> np.ndarray:
        dtype = specs[name].dtype
        value = generator.uniform(low, high, shape) if dtype.is_floating else int(high > 0)
        return np.full(shape, np.array(fixed.get(name, value), dtype.as_numpy_dtype))

    for (low, high), sizes in itertools.product(ranges, choices):
        shapes = {name: [1, *spec.shape[1:]] for name, spec in specs.items()}
        for (name, axis), size in zip(axes, sizes, strict=True):
            shapes[name][axis] = size
        if all(math.prod(shapes[name]) <= _MOST_ENTRIES for name, _ in axes):
            yield {name: made_up(name, shape, low, high) for name, shape in shapes.items()}


def _unsound_heads(
    served: ServedModel, act_greedily: Callable[[Tensors], Tensors], inputs: Arrays
) -> list[str]:
    with tf.device("CPU"):  # A GPU overlooks an index that is out of range.
        outputs = act_greedily(keras.tree.map_structure(tf.constant, inputs))
    return [head.label for head in served.contract.heads if not _is_sound(head, outputs)]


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
