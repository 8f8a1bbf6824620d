"""Gives flat, stable names to a model's nested inputs and outputs."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tf_policy_dists.specs.names import TreePath, leaves, tensor_name

# The names that Keras gives to unnamed inputs. Their numbers would change between exports.
_AUTOMATIC_NAME = re.compile(r"(keras_tensor|input_layer)(_\d+)?(CLONE)*")


def name_inputs(signature: Any) -> Any:
    """Returns `signature` with a name for each input: its dict keys, or else its own name."""
    located = keras.tree.flatten_with_path(signature)
    names = [_keyed_name(path) or _chosen_name(leaf) for path, leaf in located]
    only_one_unnamed = names.count("") == 1 and "observation" not in names
    names = [
        name or ("observation" if only_one_unnamed else f"input_{position}")
        for position, name in enumerate(names)
    ]
    check_distinct(names, "inputs")
    return keras.tree.pack_sequence_as(signature, names)


def inputs_by_name(signature: Any, inputs: Any) -> dict[str, Any]:
    """What `inputs` hold for each input, or None. As in Keras, names or order may match them."""
    declared = keras.tree.flatten_with_path(signature)
    names = keras.tree.flatten(name_inputs(signature))
    given = keras.tree.flatten_with_path(inputs)
    if len(given) == len(declared) and not isinstance(inputs, Mapping):
        return {name: value for name, (_, value) in zip(names, given, strict=True)}

    def find(path: tuple[Any, ...], spec: Any) -> Any:
        for place, value in given:
            # A subclassed model may get a mask by branch in one call, and flat in another.
            depth = min(len(place), len(path))
            if value is not None and (place == (spec.name,) or place[:depth] == path[:depth] != ()):
                return value
        return None

    return {name: find(*entry) for name, entry in zip(names, declared, strict=True)}


@dataclasses.dataclass(frozen=True)
class NamedOutputs:
    """A model's outputs by name, with every tensor of its heads.

    Attributes:
        tensors: The outputs by flat name.
        head_prefixes: For each head, in call order, what the names of its outputs start with.
        head_positions: For each head, its place among the heads, if the model returns a list.
    """

    tensors: dict[str, Any]
    head_prefixes: list[str]
    head_positions: list[int] | None


def name_outputs(
    model: Any, outputs: Any, head_names: Sequence[str], head_outputs: Sequence[Mapping[str, Any]]
) -> NamedOutputs:
    """Names what `model` returned, and adds the outputs of its heads that it left out."""
    returned = list(leaves(outputs))
    places = [_place_of(own, returned) for own in head_outputs]
    if len(places) == 1:
        prefixes, positions = [_keyed_name(places[0] or ())], None
    else:
        prefixes, positions = _tell_apart(head_names, head_outputs, places, returned)
    check_distinct(prefixes, "heads")
    tensors = {
        tensor_name((prefix, *path)): tensor
        for prefix, own in zip(prefixes, head_outputs, strict=True)
        for path, tensor in leaves(own)
    }
    from_heads = {id(tensor) for tensor in tensors.values()}
    prefix_of_key = {
        (*place, key): prefix
        for place, prefix, own in zip(places, prefixes, head_outputs, strict=True)
        for key in own
        if place is not None
    }
    layer_names = _layer_names(model, outputs)
    named = []
    for position, (path, tensor) in enumerate(returned):
        depth = next((d for d in range(len(path)) if path[: d + 1] in prefix_of_key), None)
        if depth is not None:
            named.append((tensor_name((prefix_of_key[path[: depth + 1]], *path[depth:])), tensor))
        elif _keyed_name(path):
            named.append((_keyed_name(path), tensor))
        elif id(tensor) not in from_heads:
            named.append((layer_names.get(id(tensor), f"output_{position}"), tensor))
    check_distinct([name for name, _ in named], "outputs")
    return NamedOutputs(tensors | dict(named), prefixes, positions)


def check_distinct(names: Sequence[str], what: str) -> None:
    """Refuses names that TensorFlow can't tell apart: it ignores case and punctuation."""
    seen: dict[str, str] = {}
    for name in names:
        folded = re.sub(r"\W", "_", name).lower()
        if folded in seen:
            raise ValueError(
                f"The {what} of an export need names that differ in more than case or punctuation. "
                f"Received {seen[folded]!r} and {name!r}. Give them distinct names or dict keys."
            )
        seen[folded] = name


def _keyed_name(path: TreePath) -> str:
    """Returns a path's name from its first dict key on: a place in a list names nothing."""
    return tensor_name(itertools.dropwhile(lambda key: isinstance(key, int), path))


def _chosen_name(leaf: Any) -> str:
    name = leaf.name or ""
    return "" if _AUTOMATIC_NAME.fullmatch(name) else tensor_name([name])


def _tell_apart(
    head_names: Sequence[str],
    head_outputs: Sequence[Mapping[str, Any]],
    dict_places: Sequence[TreePath | None],
    returned: list[tuple[TreePath, Any]],
) -> tuple[list[str], list[int] | None]:
    """Returns the prefixes and positions of several heads, by where their dicts or samples are."""
    places = [
        (_place_of(own["sample"], returned) or ()) if place is None else place
        for own, place in zip(head_outputs, dict_places, strict=True)
    ]
    prefixes = [
        _keyed_name(place) or tensor_name([name])
        for name, place in zip(head_names, places, strict=True)
    ]
    if not all(places) or any(map(_keyed_name, places)):
        return prefixes, None
    # Keras calls the deepest head first, wherever the model lists it.
    return prefixes, [sorted(places).index(place) for place in places]


def _place_of(own: Any, returned: list[tuple[TreePath, Any]]) -> TreePath | None:
    """Returns where the nest `own` sits among the model's outputs, if any of it is there."""
    own_paths = {(id(tensor), path) for path, tensor in leaves(own)}
    # Match by `params` only as a last resort: with `project=False`, heads may share that tensor.
    for path, tensor in sorted(returned, key=lambda leaf: leaf[0][-1:] == ("params",)):
        for depth in range(len(path) + 1):
            if (id(tensor), path[depth:]) in own_paths:
                return path[:depth]
    return None


def _layer_names(model: Any, outputs: Any) -> dict[int, str]:
    """Returns the name of the layer behind each output, which only a functional model knows."""
    names = getattr(model, "output_names", ())
    tensors = keras.tree.flatten(outputs)
    return {id(tensor): tensor_name([name]) for tensor, name in zip(tensors, names, strict=False)}
