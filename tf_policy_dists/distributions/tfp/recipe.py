"""A TensorFlow Probability distribution as JSON data, from which it can be built again.

A recipe is {"version", "learned", "law"}. Each entry of `learned` has the "start" of one variable
before its "constraint". "law" is the distribution. It and the constraints are trees, whose nodes
are None, bools, integers, lists, or one of:

    {"kind": "distributions" or "bijectors", "name": ..., "arguments": {...}}
    {"kind": "learned", "index": ...}
    {"kind": "constant", "value": ..., "dtype": ...}
    {"kind": "dtype", "name": ...}

A name is only ever looked up among TFP's own distribution and bijector classes, and only numbers
and other such objects are passed to them, so a recipe can't run code of its own.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import leading_shape
from tf_policy_dists.distributions.tfp.support import within_support

VERSION = 1
MAX_DEPTH = 32


def write_recipe(template: Any) -> dict[str, Any]:
    """The recipe of a TFP distribution, whose variables become the learned parameters."""
    import tensorflow_probability as tfp

    if not isinstance(template, tfp.distributions.Distribution):
        raise TypeError(
            "`template` must be a TensorFlow Probability distribution with a `tf.Variable` for "
            f"each learned parameter, not a class or a function. Received: {template!r}."
        )
    indices: dict[int, int] = {}
    learned: list[dict[str, Any]] = []

    def write(value: Any, owner: Any, name: str, depth: int) -> Any:
        _check_depth(depth)
        if value is None or isinstance(value, bool | int):
            return value
        if isinstance(value, list | tuple):
            return [write(item, owner, name, depth + 1) for item in value]
        if isinstance(value, tfp.util.TransformedVariable | tf.Variable):
            if id(value) not in indices:
                constraint = getattr(value, "bijector", None) or _default_constraint(owner, name)
                entry = {"start": _start(value, constraint, name)}
                entry["constraint"] = write(constraint, None, name, depth + 1)
                indices[id(value)] = len(learned)
                learned.append(entry)
            return {"kind": "learned", "index": indices[id(value)]}
        if isinstance(value, float | np.ndarray | np.number | np.bool_ | tf.Tensor):
            array = np.asarray(value)
            return {"kind": "constant", "value": array.tolist(), "dtype": array.dtype.name}
        if name.endswith("dtype"):
            return {"kind": "dtype", "name": tf.as_dtype(value).name}
        for kind in ("distributions", "bijectors"):
            if _find_class(kind, type(value).__name__) is type(value):
                arguments = {
                    key: write(argument, value, key, depth + 1)
                    for key, argument in _arguments(value).items()
                }
                return {"kind": kind, "name": type(value).__name__, "arguments": arguments}
        raise TypeError(
            f"`{name}` can't be saved without code. Build the template from numbers, variables, "
            f"and the classes in tfp.distributions and tfp.bijectors. Received: {value!r}."
        )

    return {"version": VERSION, "law": write(template, None, "template", 0), "learned": learned}


def _arguments(instance: Any) -> dict[str, Any]:
    """What `instance` was constructed with, without its name and any default values."""
    declared = inspect.signature(type(instance).__init__).parameters
    return {
        key: value
        for key, value in instance.parameters.items()
        if key in declared
        and key not in ("self", "name", "parameters")
        and value is not declared[key].default
    }


def _default_constraint(owner: Any, name: str) -> Any:
    try:
        return owner.parameter_properties()[name].default_constraining_bijector_fn()
    except (AttributeError, KeyError, NotImplementedError, TypeError) as error:
        raise ValueError(
            f"TensorFlow Probability has no working default constraint for `{name}` of "
            f"{type(owner).__name__}. Make it a `tfp.util.TransformedVariable` or a constant; or, "
            "for a categorical, use `logits`."
        ) from error


def _start(variable: Any, constraint: Any, name: str) -> Any:
    value = tf.convert_to_tensor(variable)
    if value.dtype.is_floating:
        # TFP's default constraints hold float32 constants, so a float64 value needs a cast.
        start = constraint.inverse(tf.cast(value, constraint.dtype or value.dtype)).numpy()
        if np.isfinite(start).all():
            return start.tolist()
    raise ValueError(
        f"The variable for `{name}` must start at floats strictly inside its range, such as a "
        f"scale above 0. Received: {value.numpy()}."
    )


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"A template can be nested at most {MAX_DEPTH} levels deep.")


def _find_class(kind: str, name: str) -> type | None:
    import tensorflow_probability as tfp

    module, base = {
        "distributions": (tfp.distributions, tfp.distributions.Distribution),
        "bijectors": (tfp.bijectors, tfp.bijectors.Bijector),
    }[kind]
    found = vars(module).get(name)
    return found if isinstance(found, type) and issubclass(found, base) else None


def check_version(recipe: Mapping[str, Any]) -> None:
    """Raises unless this release can read `recipe`."""
    if recipe.get("version") != VERSION:
        raise ValueError(
            f"This release reads saved templates of version {VERSION}. Received version "
            f"{recipe.get('version')!r}. If it is higher, upgrade tf_policy_dists."
        )


def learned_sizes(recipe: Mapping[str, Any]) -> list[int]:
    """How many parameters each variable takes."""
    return [int(np.size(entry["start"])) for entry in recipe["learned"]]


def has_learned(node: Any) -> bool:
    """Whether any variable occurs in the tree `node`."""
    return "learned" in tf.nest.flatten(node)


def build_distribution(
    recipe: Mapping[str, Any], params: tf.Tensor, checks_support: bool = False
) -> Any:
    """The TFP distribution whose variables are constraint(start + their piece of `params`).

    With `checks_support`, its log-prob is right for any value, and not only for its own draws.
    """
    values: list[tf.Tensor] = []
    is_transformed = "bijectors" in tf.nest.flatten(recipe["law"])

    def build(node: Any, depth: int = 0) -> Any:
        _check_depth(depth)
        if node is None or isinstance(node, bool | int):
            return node
        if isinstance(node, list):
            return [build(item, depth + 1) for item in node]
        kind = node["kind"]
        if kind == "learned":
            return values[node["index"]]
        if kind == "constant":
            is_float = np.issubdtype(node["dtype"], np.floating)
            return tf.constant(node["value"], params.dtype if is_float else node["dtype"])
        if kind == "dtype":
            return tf.as_dtype(node["name"])
        found = _find_class(kind, node["name"])
        if found is None:
            raise ValueError(f"{node['name']!r} is not one of TensorFlow Probability's {kind}.")
        arguments = {key: build(value, depth + 1) for key, value in node["arguments"].items()}
        if checks_support and kind == "distributions":
            return within_support(found, arguments, is_transformed)
        return found(**arguments)

    pieces = tf.split(params, learned_sizes(recipe), -1)
    for entry, piece in zip(recipe["learned"], pieces, strict=True):
        start = tf.constant(entry["start"], params.dtype)
        free = start + tf.reshape(piece, [*leading_shape(params), *start.shape])
        values.append(build(entry["constraint"]).forward(free))
    return build(recipe["law"])
