"""Calls a traced function with a fraction of the usual overhead."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf


class SessionCall:
    """Runs a function of one tensor in a Session, on a copy of its variables.

    Calling a `tf.function` costs several times more than evaluating a small policy. A Session that
    has no feeds and runs on the caller's thread skips most of that. The argument arrives through a
    callback, because feeding it would take the Session's slow path.
    """

    def __init__(self, function: Callable[[tf.Tensor], tf.Tensor], spec: tf.TensorSpec) -> None:
        # The wrapper keeps a compiled function as one call inside the imported graph.
        traced = tf.function(lambda x: function(x), autograph=False).get_concrete_function(spec)
        by_handle = {id(variable.handle): variable for variable in traced.variables}
        captures = [by_handle.get(id(tensor), tensor) for tensor in traced.captured_inputs]
        values = [capture.numpy() for capture in captures]
        self._argument: list[np.ndarray | None] = [None]
        argument = self._argument
        self._originals: dict[tf.Tensor, tf.Variable] = {}
        self._assignments: list[tf.Operation] = []

        with tf.Graph().as_default():
            inputs = [tf.numpy_function(lambda: argument[0], [], spec.dtype)]
            for capture, value in zip(captures, values, strict=True):
                if isinstance(capture, tf.Variable):
                    feed = tf.compat.v1.placeholder(capture.dtype, capture.shape)
                    copy = tf.Variable(feed)
                    self._originals[feed] = capture
                    self._assignments.append(copy.initializer)
                    inputs.append(copy.handle)
                else:
                    inputs.append(tf.constant(value))
            (result,) = tf.graph_util.import_graph_def(
                traced.graph.as_graph_def(),
                {old.name: new for old, new in zip(traced.inputs, inputs, strict=True)},
                [traced.outputs[0].name],
            )
            config = tf.compat.v1.ConfigProto(
                inter_op_parallelism_threads=-1,
                intra_op_parallelism_threads=tf.config.threading.get_intra_op_parallelism_threads(),
                device_count={"GPU": 0},
            )
            self._session = tf.compat.v1.Session(config=config)
        self._run = self._session.make_callable(result)
        self.refresh()

    def refresh(self) -> None:
        """Copies the variables' present values."""
        values = {feed: original.numpy() for feed, original in self._originals.items()}
        self._session.run(self._assignments, values)

    def __call__(self, argument: np.ndarray) -> np.ndarray:
        self._argument[0] = argument
        return self._run()
