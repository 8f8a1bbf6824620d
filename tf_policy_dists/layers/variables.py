"""Reads and sets a head's public variables by name, also through a head that wraps others.

A traced function reads a variable, not an attribute. Replacing the attribute, as in
`head.epsilon = 0`, would go unnoticed there, so such a statement assigns to the variable instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists.specs.numbers import python_number

SETTINGS = ("temperature", "epsilon", "noise_sigma")
WEIGHTS = ("kernel", "bias", "log_sigma")


class Setting(keras.Variable):
    """A scalar weight that isn't trained, and refuses a value for which `check` raises.

    Keras loads weights through `assign` too. A value that a graph computes, or that
    `tf.train.Checkpoint` restores, can't be refused: the distribution then makes its rows invalid.
    """

    def __init__(self, name: str, value: float, dtype: str, check: Callable[[Any], None]) -> None:
        self._check = check
        check(value)
        start = keras.initializers.Constant(python_number(value))
        super().__init__(start, (), dtype, trainable=False, autocast=False, name=name)

    def assign(self, value: Any) -> Any:
        value = keras.ops.convert_to_tensor(value, self.dtype)
        known = tf.get_static_value(value)
        if known is not None:
            self._check(known)
        return super().assign(value)


class AssignsToVariables:
    """A mixin for heads: `head.epsilon = 0` assigns to that variable, if the head has it."""

    # The setting that is None unless the constructor gets a value. It can't be added later.
    _optional_setting: str | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        present = vars(self).get(name)
        has_variable = isinstance(present, Setting) or (name in SETTINGS and _is_variable(present))
        lacks_variable = name == self._optional_setting and value is not None
        if (has_variable or lacks_variable) and not _is_variable(value):
            _assign(self, [self], name, value)
        else:
            super().__setattr__(name, value)


def variable_of_parts(name: str) -> property:
    """Returns the property by which a head made of other heads shows their variable `name`."""

    def read(head: Any) -> Any:
        variables = _variables(head.leaves(), name)
        if len(variables) > 1:
            raise _ambiguous(head, name, len(variables))
        if not variables and not any(hasattr(leaf, name) for leaf in head.leaves()):
            raise _missing(head, name)
        return variables[0] if variables else None

    return property(read, lambda head, value: _assign(head, head.leaves(), name, value))


def _assign(head: Any, leaves: Sequence[Any], name: str, value: Any) -> None:
    variables = _variables(leaves, name)
    if not variables:
        raise _missing(head, name)
    if len(variables) > 1 and name in WEIGHTS:
        raise _ambiguous(head, name, len(variables))
    if value is None:
        raise TypeError(f"`{name}` is a variable, so it can't be removed. Set it to a number.")
    for variable in variables:
        variable.assign(value)


def _variables(leaves: Sequence[Any], name: str) -> list[Any]:
    found = (getattr(leaf, name, None) for leaf in leaves)
    return list({id(variable): variable for variable in found if _is_variable(variable)}.values())


def _is_variable(value: Any) -> bool:
    return isinstance(value, keras.Variable | tf.Variable)


def _missing(head: Any, name: str) -> AttributeError:
    remedy = (
        f"Make a head of a family that takes `{name}`, and give it a first value there."
        if name in SETTINGS
        else "A head has only the weights that its options call for, and only once it is built."
    )
    return AttributeError(f"This {type(head).__name__} has no variable `{name}`. {remedy}")


def _ambiguous(head: Any, name: str, count: int) -> AttributeError:
    return AttributeError(
        f"{count} parts of this {type(head).__name__} have a variable `{name}`. Pick a part from "
        f"`head.leaves()`, as in head.leaves()[0].{name}."
    )
