"""What the heads that are called on a list of tensors share."""

from collections.abc import Sequence
from typing import Any


def is_input_list(inputs: Any) -> bool:
    """Whether `inputs` is a list of tensors or of shapes, and not one tensor or one shape."""
    return isinstance(inputs, list | tuple) and not any(
        entry is None or isinstance(entry, int | float) for entry in inputs
    )


def shapes_of(inputs: Any) -> Any:
    """The shape of each tensor in `inputs`, for a message. Shapes stay as they are."""
    if is_input_list(inputs):
        return list(map(shapes_of, inputs))
    return tuple(inputs.shape) if hasattr(inputs, "shape") else inputs


def named_inputs(head: Any, inputs: Any, names: Sequence[str], remedy: str = "") -> Sequence[Any]:
    """Returns `inputs`, or raises unless they are a tensor or a shape for each of `names`."""
    if not (is_input_list(inputs) and len(inputs) == len(names)):
        raise ValueError(
            f"{type(head).__name__} takes a list of {len(names)} tensors: call it as "
            f"head([{', '.join(names)}]). Received: {shapes_of(inputs)}.{remedy}"
        )
    return inputs
