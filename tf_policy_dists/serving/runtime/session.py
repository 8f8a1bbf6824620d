"""Calls the signatures of a SavedModel through a `Session`, with little overhead.

This file holds a trick, kept for its speed: on a CPU the graph isn't fed, but fetches its inputs
through `tf.numpy_function`. `Session.run` spends more time in Python on its feeds than a small
graph takes, and `make_callable` skips that work only for a call with no feeds. With feeds, `act`
takes about 1.7 times as long, and with a concrete function 3 times (`python -m benchmarks.acting`).
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.acting.runtime import Arrays, refused_inputs
from tf_policy_dists.notices import without_needless_notices

# The dtype and shape of each input, as an export's description gives them.
Specs = Mapping[str, Mapping[str, Any]]


class SignatureSession:
    """One load of a version folder. Threads may call `run` at the same time.

    On a CPU, the graph runs op by op on the caller's thread, so its callback finds that caller's
    inputs. A graph that may span a GPU needs TensorFlow's usual executor, and so is fed.
    """

    def __init__(self, folder: Path, signatures: Mapping[str, Specs]) -> None:
        self._has_gpu = bool(tf.config.get_visible_devices("GPU"))
        self._request = threading.local()
        self._inputs: dict[str, dict[str, tf.Tensor]] = {}
        self._outputs: dict[str, dict[str, tf.Tensor]] = {}
        self._callables: dict[tuple[str, ...], Callable[[], list[np.ndarray]]] = {}
        with tf.Graph().as_default() as graph, without_needless_notices():
            self._loaded = tf.saved_model.load(str(folder))
            for name, specs in signatures.items():
                self._inputs[name] = _inputs_from(self._request, specs)
                self._outputs[name] = self._loaded.signatures[name](**self._inputs[name])
            config = None if self._has_gpu else _cpu_config(graph)
            self._session = tf.compat.v1.Session(config=config)
            self._session.run(tf.compat.v1.global_variables_initializer())
            self._session.run(tf.compat.v1.tables_initializer())

    def run(self, inputs: Arrays, outputs: Sequence[str], signature: str) -> Arrays:
        """Returns the named `outputs` of `signature`. TensorFlow skips what they don't need."""
        try:
            if self._has_gpu:
                feeds = {tensor: inputs[name] for name, tensor in self._inputs[signature].items()}
                values = self._session.run(self._fetches(signature, outputs), feeds)
            else:
                self._request.inputs = inputs
                values = self._callable(signature, outputs)()
        except tf.errors.InvalidArgumentError as error:  # From `validate_args`, or a bad index.
            raise refused_inputs(inputs, error) from error
        except tf.errors.UnknownError as error:
            # TensorFlow wraps a Ctrl-C that arrives during the callback.
            if "KeyboardInterrupt" in error.message:
                raise KeyboardInterrupt from None
            raise
        return dict(zip(outputs, values, strict=True))

    def _callable(self, signature: str, outputs: Sequence[str]) -> Callable[[], list[np.ndarray]]:
        key = (signature, *outputs)
        if key not in self._callables:
            self._callables[key] = self._session.make_callable(self._fetches(signature, outputs))
        return self._callables[key]

    def _fetches(self, signature: str, outputs: Sequence[str]) -> list[tf.Tensor]:
        return [self._outputs[signature][name] for name in outputs]


def _inputs_from(request: threading.local, specs: Specs) -> dict[str, tf.Tensor]:
    """Returns tensors that take the values of `request.inputs` on the thread that runs them."""

    def fetch() -> Any:
        inputs = request.inputs
        return [inputs[name] for name in specs]

    tensors = tf.numpy_function(fetch, [], [spec["dtype"] for spec in specs.values()])
    inputs = dict(zip(specs, tf.nest.flatten(tensors), strict=True))
    for name, tensor in inputs.items():
        tensor.set_shape(specs[name]["shape"])
    return inputs


def _cpu_config(graph: tf.Graph) -> Any:
    """The options of a session that runs `graph` on the caller's thread."""
    config = tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=-1,  # The caller's thread.
        intra_op_parallelism_threads=tf.config.threading.get_intra_op_parallelism_threads(),
        device_count={"GPU": 0},
        allow_soft_placement=True,
    )
    config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"
    functions = graph.as_graph_def().library.function
    if not any("Conv" in node.op for function in functions for node in function.node_def):
        # Remapping fuses ops, which pays for convolutions. But oneDNN's fused dense layer is slow
        # to set up on each call.
        rewrites = config.graph_options.rewrite_options
        rewrites.remapping = rewrites.OFF
    return config
