"""Lets `PolicyModel` see and change the calls of the heads inside a model.

Keras has no public way to pass an argument down to a nested layer, so the interceptors travel in a
context variable. Each thread has its own, and other threads' calls are unaffected.

An interceptor doesn't reach into a nested graph, such as that of a `tf.function`: the graph is
cached, so the change would stay in it for every later caller.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.random.noise import Seed
from tf_policy_dists.layers.outputs import HeadOutput

# The name of an op that does nothing. It marks a graph in which a head ran without interceptors.
UNSTEERED = "unsteered_head"


@dataclasses.dataclass(frozen=True)
class HeadCall:
    """One call of a `PolicyHead`, once its distribution is known and before an action is chosen."""

    head: Any
    distribution: Distribution
    action_mask: Any
    given_action: Any
    seed: Seed
    deterministic: Any
    features: Any


Interceptor = Callable[[HeadCall], HeadCall]


class _Listener(NamedTuple):
    interceptor: Interceptor
    graph: tf.Graph  # The default graph when the interceptor was installed.
    head_outputs: list[Any]


# Innermost first.
_listeners: contextvars.ContextVar[tuple[_Listener, ...]] = contextvars.ContextVar(
    "head_listeners", default=()
)


@contextlib.contextmanager
def intercept_heads(interceptor: Interceptor) -> Iterator[list[Any]]:
    """Passes each head call on this thread to `interceptor`, which returns the call to make.

    It may replace `given_action`, `seed` and `deterministic`. Where interceptors are nested, the
    outermost has the last word. Yields a list that collects the heads' output dicts, in call order.
    """
    listener = _Listener(interceptor, tf.compat.v1.get_default_graph(), [])
    token = _listeners.set((listener, *_listeners.get()))
    try:
        yield listener.head_outputs
    finally:
        _listeners.reset(token)


def run_intercepted(call: HeadCall, run: Callable[[HeadCall], HeadOutput]) -> HeadOutput:
    """Returns `run(call)`, after the active interceptors have changed `call`."""
    graph = tf.compat.v1.get_default_graph()
    listeners = [listener for listener in _listeners.get() if listener.graph is graph]
    if not listeners and tf.inside_function():
        tf.no_op(name=UNSTEERED)
    for listener in listeners:
        call = listener.interceptor(call)
    output = run(call)
    for listener in listeners:
        listener.head_outputs.append(output)
    return output
