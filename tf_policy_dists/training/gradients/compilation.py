"""How the trainer compiles a function, and when it uses XLA."""

from __future__ import annotations

import functools
import math
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree
import tensorflow as tf

from tf_policy_dists.model.sublayers import with_sublayers
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.gradients.shared_graphs import WITHOUT_GRAPPLER, shared_copy
from tf_policy_dists.training.networks.policy_network import PolicyNetwork

# XLA takes seconds to compile an update. A run that learns from fewer rows never earns them back.
XLA_MIN_ROWS = 250_000
# XLA can't call Python, and it ignores the seeds of TensorFlow's stateful random ops.
_OPS_UNFIT_FOR_XLA = re.compile(r".*PyFunc.*|Random.*|Multinomial|(Parameterized)?TruncatedNormal")
# Rows are scored in batches, which bounds the memory that images need. Each call has a cost, so
# small rows go in larger batches, of about this many input numbers.
SCORING_ROWS, SCORING_NUMBERS = (1024, 16384), 2**17

_ARRAYS = (np.ndarray, np.generic, tf.Tensor)


def should_use_xla(settings: Any, policy: PolicyNetwork, cluster: Cluster) -> bool:
    """Whether XLA can compile a behaviour's updates, and they would take less time with it.

    The answer doesn't depend on a clock, so that one seed gives one result.
    """
    hyper = settings.hyperparameters
    if hasattr(hyper, "steps_per_update"):
        uses_of_a_step = hyper.batch_size / hyper.steps_per_update
    else:
        uses_of_a_step = getattr(hyper, "num_epoch", 1)
    if not settings.jit_compile or settings.max_steps * uses_of_a_step < XLA_MIN_ROWS:
        return False
    # XLA can't compile an exchange between workers. As in Keras, any one layer can turn it off.
    if cluster.size > 1 or not all(x.supports_jit for x in with_sublayers(policy.model)):
        return False
    # On a CPU, XLA's convolutions in a loop are several times slower than TensorFlow's own.
    has_convolutions = any(weight.ndim > 3 for weight in policy.model.weights)
    if has_convolutions and not tf.config.get_visible_devices("GPU"):
        return False
    act = as_tf_function(lambda inputs: policy.contract.run(inputs, deterministic=True).sample)
    graph = act.get_concrete_function(policy.input_specs).graph.as_graph_def()
    nodes = [*graph.node, *(node for called in graph.library.function for node in called.node_def)]
    return not any(_OPS_UNFIT_FOR_XLA.fullmatch(node.op) for node in nodes)


def compiled(
    function: Callable[..., Any],
    *,
    in_xla: bool = False,
    any_rows: bool = False,
    cluster: Cluster | None = None,
) -> Callable[..., Any]:
    """`function`, traced without AutoGraph at its first call with each set of shapes.

    Args:
        function: Takes nests, and returns a nest with at least one tensor. Arrays and numbers reach
            it as tensors. Others, such as bools, stay as they are, and each new value is traced.
        in_xla: Whether to compile with XLA.
        any_rows: Whether to leave the first axis of each array open, so that one trace serves any
            number of rows. XLA would still compile anew for each.
        cluster: The workers with which `function` exchanges tensors, if it does.
    """
    traces: dict[Any, Callable[..., Any]] = {}
    first_fixed_axis = int(any_rows)

    def trace(layout: Any, leaves: list[Any]) -> Callable[..., Any]:
        places = [place for place, x in enumerate(leaves) if isinstance(x, _ARRAYS)]
        constants = [None if isinstance(x, _ARRAYS) else x for x in leaves]
        specs = [_spec_of(leaves[place], any_rows) for place in places]

        def on_tensors(*tensors: tf.Tensor) -> Any:
            given = dict(zip(places, tensors, strict=True))
            args, kwargs = layout.unflatten(given.get(*pair) for pair in enumerate(constants))
            return function(*args, **kwargs)

        # An exchange must never go inside a `Program`. TensorFlow pairs the workers' exchanges by a
        # counter, which advances at each call of a `tf.function` but only at a Program's trace. So
        # the workers would hang as soon as one of them traced more often than another.
        if cluster is not None and cluster.size > 1:
            return as_tf_function(on_tensors, input_signature=specs)
        return Program(on_tensors, specs, in_xla)

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, layout = optree.tree_flatten((args, kwargs))  # type: ignore[arg-type,var-annotated]
        leaves = [tf.constant(x) if type(x) in (int, float) else x for x in leaves]
        kinds = [
            (x.dtype, x.ndim, *x.shape[first_fixed_axis:]) if isinstance(x, _ARRAYS) else x
            for x in leaves
        ]
        arrays = [x for x in leaves if isinstance(x, _ARRAYS)]
        if (key := (layout, *kinds)) in traces:
            return traces[key](*arrays)
        traces[key] = trace(layout, leaves)
        try:
            return traces[key](*arrays)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if not in_xla:
                raise
            raise ValueError(
                "XLA can't compile the update. Set `jit_compile: false`, or `supports_jit = False` "
                f"on the layer at fault. XLA says: {textwrap.shorten(error.message, 400)}"
            ) from error

    return call


def score_rows(score: Callable[[Any], tf.Tensor]) -> Callable[[Any], np.ndarray]:
    """Compiles `score`, from a nest of tensors [B, ...] to one [B, ...], for any number of rows."""
    program = compiled(score, any_rows=True)

    def in_batches(steps: Any) -> np.ndarray:
        arrays, layout = optree.tree_flatten(steps)
        row_size = sum(math.prod(array.shape[1:]) for array in arrays)
        size = np.clip(SCORING_NUMBERS // row_size, *SCORING_ROWS)
        batches = (
            layout.unflatten(array[start : start + size] for array in arrays)
            for start in range(0, len(arrays[0]), size)
        )
        return np.concatenate([program(batch).numpy() for batch in batches])

    return in_batches


class Program:
    """One trace of a function. It is quicker to call than a `tf.function`: see `shared_graphs.py`.

    Args:
        function: From tensors to a nest of tensors and Nones, with at least one tensor.
        specs: A `tf.TensorSpec` for each argument. Without XLA, open sizes cost nothing.
        in_xla: Whether to compile with XLA.
    """

    def __init__(
        self, function: Callable[..., Any], specs: Sequence[tf.TensorSpec], in_xla: bool = False
    ) -> None:
        # `shared_copy` keeps writes to variables only inside a function that the graph calls, and
        # only if that call has a result. Hence the two levels of `tf.function`.
        caller = as_tf_function(as_tf_function(function, jit_compile=in_xla))
        # The trace is kept, since it owns the Python side of any `tf.numpy_function` in the graph.
        self._traced = traced = caller.get_concrete_function(*specs)
        assert traced.outputs, "Without a result, the call would be pruned."
        self._layout = optree.tree_structure(traced.structured_outputs)
        self._captures = list(traced.captured_inputs)
        self._call = functools.partial(
            tf.raw_ops.StatefulPartitionedCall,
            Tout=[tensor.dtype for tensor in traced.outputs],
            f=shared_copy(traced, in_xla),
            config_proto=WITHOUT_GRAPPLER,
        )

    def __call__(self, *arrays: Any) -> Any:
        """The function's result, given an array or a tensor that fits each of `specs`."""
        # Given any NumPy array, TensorFlow would check every argument and variable in Python.
        tensors = [tf.constant(x) if isinstance(x, np.ndarray | np.generic) else x for x in arrays]
        return self._layout.unflatten(self._call(args=tensors + self._captures))


def as_tf_function(function: Callable[..., Any], **options: Any) -> Any:
    """`function` as a plain `tf.function` without AutoGraph."""
    # TensorFlow counts traces by Python function, so it would warn of retracing in a fifth run.
    return tf.function(functools.partial(function), autograph=False, **options)


def _spec_of(array: Any, any_rows: bool) -> tf.TensorSpec:
    shape = [None, *array.shape[1:]] if any_rows and array.ndim else array.shape
    return tf.TensorSpec(shape, array.dtype)
