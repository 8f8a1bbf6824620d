"""Keeps AutoGraph out of every distribution's methods, for the sake of the first trace.

Called from a `tf.function`, AutoGraph would rewrite the source of each method and of all that it
calls, although none branches on a tensor. That makes the first trace 4 to 10 times slower. Marking
only the base class's methods leaves it twice as slow, since callers also reach those of a family,
such as `entropy`. So each subclass is marked as it is defined.
"""

import inspect
from typing import TypeVar

import tensorflow as tf

_Class = TypeVar("_Class", bound=type)


def without_autograph(cls: _Class) -> _Class:
    """Applies `do_not_convert` to each public method that `cls` defines. It covers callees too."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, tf.autograph.experimental.do_not_convert(member))
    return cls
