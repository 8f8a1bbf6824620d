"""Exports a policy as a versioned SavedModel for TF Serving."""

import contextlib
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from tf_policy_dists.acting.actions import output_names
from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.distributions.math.export_ops import tracing_for
from tf_policy_dists.distributions.random.noise import SeededNoise
from tf_policy_dists.distributions.random.runtime_noise import StatefulNoise
from tf_policy_dists.model import graphs, naming
from tf_policy_dists.model.graphs import Specs, Tensors
from tf_policy_dists.model.policy_model import contract_of, deployed_contract
from tf_policy_dists.model.served import ServedModel, given_action_names, row_control_specs
from tf_policy_dists.model.sublayers import with_sublayers
from tf_policy_dists.notices import without_needless_notices
from tf_policy_dists.serving.export.checks import check_servable, find_example, with_example_shapes
from tf_policy_dists.serving.export.examples import EXAMPLES_SIGNATURE, ExampleReader
from tf_policy_dists.serving.export.session_graph import XLA_ATTRIBUTE, optimize_for_sessions
from tf_policy_dists.serving.runtime.saved_model import SavedModelRuntime
from tf_policy_dists.specs.checksums import describe_folder
from tf_policy_dists.specs.description import DESCRIPTION_FILE, encode_description
from tf_policy_dists.specs.names import tensor_name
from tf_policy_dists.storage import PathLike, check_writable, local_path, publish_version

# Larger weights stay variables. As constants they are slow to load, and gain a request little.
_MOST_CONSTANT_BYTES = 4 * 2**20
# The requests that TF Serving replays before it sends traffic to a new version.
_WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
# What TF Serving reads under --enable_per_model_batching_parameters.
_BATCHING = """\
max_batch_size { value: 4096 }
enable_large_batch_splitting { value: true }
max_execution_batch_size { value: 64 }
batch_timeout_micros { value: 1000 }
max_enqueued_batches { value: 256 }
"""


def export_saved_model(
    model: keras.Model,
    path: PathLike,
    *,
    input_signature: Any = None,
    state: Mapping[str, str] | None = None,
    examples: bool = False,
) -> Path:
    """Writes `model` as the next version under `path`, ready for TF Serving and `load_policy`.

    | signature | inputs beyond the model's own | gives |
    |---|---|---|
    | `serving_default` | none | a sampled action and its tensors |
    | `deterministic` | none | the greedy action and its tensors |
    | `seeded` | `seed` int64 [B], `deterministic` bool [B] | a replayable draw |
    | `evaluate` | `given_action` | that action's log-probs, and the entropy |

    Every tensor has a leading batch axis, and keeps its dtype or takes a wider one. Nested names
    are joined with `/`. Lookup tables and their vocabulary files travel with the export.
    Unseeded draws differ between requests, loads and replicas.

    A version appears whole or not at all, and is never overwritten. A broken model, such as one
    with NaN weights, is refused with a `ValueError`.

    Args:
        model: A Keras model that ends in one or more heads, or a `PolicyModel`.
        path: The folder that holds the versions. It is created if need be.
        input_signature: `keras.Input`s or `tf.TensorSpec`s, nested like the model's argument.
            A plain subclassed model needs it.
        state: The output that feeds each recurrent input, as in `{"memory": "new_memory"}`.
            The pairs `x`, `next_x` and `x_in`, `x_out` are found without it.
        examples: Whether to add the signature `serve_examples`. It draws as `serving_default`
            does, but its only input is `examples`, string [B]: serialised `tf.Example`s with a
            flat feature for each input. Their lists of candidates may differ in length.

    Returns:
        The new version's folder.

    >>> model = keras.Sequential([keras.Input((4,)), tpd.MultiCategoricalHead([2])])
    >>> tpd.export_saved_model(model, "saved_models/example").name
    '1'
    """
    base = versions_folder(path)
    served = ServedModel(deployed_contract(model, input_signature, state))
    reader = ExampleReader(served.input_specs, served.contract.heads) if examples else None
    signatures = _signatures(served)
    greedy = _trace_servable(served, *signatures["deterministic"])
    example = find_example(served, greedy)
    requests = _warmup_requests(served, example, greedy)
    on_constants = _traced_on_constants(served, greedy)
    archive = _archive(served, on_constants, greedy, reader)
    added_inputs = {name: added for name, (_, added) in signatures.items()}
    description = with_example_shapes(served.describe(added_inputs, served.output_specs), example)
    if reader:
        requests[EXAMPLES_SIGNATURE] = reader.request_for(example)
        reader.add_to(description)

    def write(folder: Path) -> None:
        try:
            # Custom gradients are left out: once TensorFlow has loaded them, it never frees the
            # export.
            options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
            archive.write_out(str(folder), options=options, verbose=False)
            optimize_for_sessions(folder, has_constant_weights=bool(on_constants))
            description.update(describe_folder(folder))
            (folder / DESCRIPTION_FILE).parent.mkdir()
            (folder / DESCRIPTION_FILE).write_text(encode_description(description), "utf-8")
            _write_warmup(folder, requests)
            if any(XLA_ATTRIBUTE in node.attr for node in graphs.nodes(greedy.graph)):
                _check_runs_without_xla(folder, example, list(served.output_specs))
            # An open size gets no batching: a server can't join requests of different sizes, and
            # its padding would change their values.
            if all(spec.shape[1:].is_fully_defined() for spec in served.input_specs.values()):
                (folder / "batching_params.pbtxt").write_text(_BATCHING, "utf-8")
        except tf.errors.OpError as error:
            raise OSError(f"Could not write a version in {base}: {error.message}") from error

    with without_needless_notices():
        return publish_version(base, write)


def check_exportable(model: keras.Model) -> None:
    """Raises what `export_saved_model` would raise for `model`, without writing anything."""
    served = ServedModel(contract_of(model))
    # The other signatures run a subset of the seeded signature's ops.
    _trace_servable(served, *_signatures(served)["seeded"])
    naming.check_distinct([*served.input_specs, *served.given_action_specs], "inputs")


def versions_folder(path: PathLike) -> Path:
    """Returns `path`, once it is known that a version can be written there and then loaded."""
    base = local_path(path)
    if base.is_file() or (base / "saved_model.pb").exists():
        raise ValueError(
            f"`path` must be the folder that holds the versions, but {base} is a file or a "
            "SavedModel itself. Pass its parent, or a new folder."
        )
    if re.search(r"\[.*\]", str(base)):
        raise ValueError(
            f"`path` must not hold square brackets: TensorFlow would read {base} as a pattern and "
            "fail to load the export. Choose another folder."
        )
    check_writable(base)
    return base


def _signatures(served: ServedModel) -> dict[str, tuple[Callable[[Tensors], Tensors], Specs]]:
    """Returns each signature's function, and the inputs that it adds to the model's own."""

    def serving_default(inputs: Tensors) -> Tensors:
        return served(inputs, StatefulNoise())

    def deterministic(inputs: Tensors) -> Tensors:
        return served(inputs, StatefulNoise(), deterministic=True)

    def seeded(inputs: Tensors) -> Tensors:
        return served(inputs, SeededNoise(inputs["seed"]), inputs["deterministic"])

    def evaluate(inputs: Tensors) -> Tensors:
        return served(inputs, StatefulNoise(), evaluate=True)

    return {
        "serving_default": (serving_default, {}),
        "deterministic": (deterministic, {}),
        "seeded": (seeded, row_control_specs()),
        "evaluate": (evaluate, served.given_action_specs),
    }


def _trace_servable(
    served: ServedModel, function: Callable[[Tensors], Tensors], added_inputs: Specs
) -> Any:
    """Returns the concrete function of a signature, once it is known that a server can run it."""
    specs = served.input_specs | added_inputs
    naming.check_distinct(list(specs), "inputs")
    with tracing_for("session"):
        traced = graphs.trace(function, specs)
    check_servable(traced)
    return traced.get_concrete_function()


def _traced_on_constants(served: ServedModel, greedy: Any) -> dict[str, Any]:
    """Each signature with the weights as constants, or {} if they must stay variables.

    `greedy` is `deterministic`, traced on the variables.
    """
    model = served.traced_model
    if _can_use_constants(model, greedy):
        # Reading variables is a tenth of a small request, so this scope makes them constants. It
        # would also hide a write to a variable, but tracing `greedy` outside it has refused those.
        scope = keras.StatelessScope([(weight, weight.numpy()) for weight in model.weights])
        # A layer that calls a method which only a variable has, such as `read_value`, needs them.
        with contextlib.suppress(AttributeError), scope:
            return {name: _trace_servable(served, *x) for name, x in _signatures(served).items()}
    return {}


def _archive(
    served: ServedModel, on_constants: dict[str, Any], greedy: Any, reader: ExampleReader | None
) -> keras.export.ExportArchive:
    """Gathers every signature for saving: those `on_constants`, or else traces on the variables."""
    model, signatures = served.traced_model, _signatures(served)
    functions = on_constants or {
        name: greedy if name == "deterministic" else _trace_servable(served, *signature)
        for name, signature in signatures.items()
    }
    archive = keras.export.ExportArchive()
    for name, function in functions.items():
        specs = served.input_specs | signatures[name][1]
        archive.add_endpoint(name, _caller_of(function), [specs])
    if reader:
        archive.add_endpoint(EXAMPLES_SIGNATURE, *reader.endpoint(functions["serving_default"]))
    archive.add_variable_collection("variables", [weight.value for weight in model.weights])
    for table in _tables(model, greedy):
        archive.track(table)
    return archive


def _can_use_constants(model: keras.Model, function: Any) -> bool:
    """Whether to store the weights of `model` as constants, given its graph on variables."""
    # A `tf.function` inside the model caches its graph. If that graph held constants, the model
    # would go on using today's weights after more training. Loops gain nothing from constants.
    if function.graph.as_graph_def().library.function:
        return False
    sizes = (math.prod(weight.shape) * tf.as_dtype(weight.dtype).size for weight in model.weights)
    return sum(sizes) <= _MOST_CONSTANT_BYTES


def _tables(model: keras.Model, function: Any) -> list[Any]:
    """The lookup tables, and other resources that are no variables, that `function` uses."""
    used = set(map(id, graphs.table_handles(function)))
    # Each layer is searched, since TensorFlow doesn't see those that Keras keeps in a dict.
    views = map(tf.train.TrackableView, with_sublayers(model) if used else ())
    found = {id(x): x for view in views for x in view.descendants()}.values()
    resources = (x for x in found if isinstance(x, tf.saved_model.experimental.TrackableResource))
    return [resource for resource in resources if id(resource.resource_handle) in used]


def _caller_of(function: Any) -> Callable[[Tensors], Tensors]:
    """Saving traces each endpoint again. This endpoint reuses the graph that was checked."""
    return lambda inputs: function(inputs)


def _check_runs_without_xla(folder: Path, example: Arrays, outputs: list[str]) -> None:
    """Runs the written export once. Earlier checks ran with the XLA that it has since lost."""
    try:
        SavedModelRuntime(folder).run(example, outputs, "deterministic")
    except (ValueError, tf.errors.OpError) as error:
        raise ValueError(
            "`model` has an op that runs only under XLA, which a server lacks. If it is a grouped "
            f"or channels-first convolution, use Keras's own layer for it. The cause: {error}"
        ) from error


def _warmup_requests(
    served: ServedModel, inputs: Arrays, act_greedily: Callable[[Any], Tensors]
) -> dict[str, Arrays]:
    """The inputs of one request to each signature, given one row of the model's own `inputs`."""
    # A failed warm-up request stops a version from loading, so `evaluate` gets a legal action.
    outputs = act_greedily(keras.tree.map_structure(tf.constant, inputs))
    given_action = {}
    for head in served.contract.heads:
        # The parameters have the sizes of the rows, and of any units after them.
        sizes = outputs[tensor_name((head.prefix, "params"))].shape
        for name, output in zip(
            output_names(given_action_names(head)), output_names(head.names("sample")), strict=True
        ):
            # The model may have squeezed or cast the sample that it returns.
            spec = served.given_action_specs[name]
            shape = [sizes[axis] if size is None else size for axis, size in enumerate(spec.shape)]
            action = tf.reshape(outputs[output], shape)
            given_action[name] = tf.cast(action, spec.dtype).numpy()
    return {
        "serving_default": inputs,
        "deterministic": inputs,
        "seeded": inputs | {"seed": np.zeros(1, np.int64), "deterministic": np.zeros(1, bool)},
        "evaluate": inputs | given_action,
    }


def _write_warmup(folder: Path, requests: Mapping[str, Arrays]) -> None:
    """Writes one `PredictionLog` for each signature in `requests`, which holds their inputs."""
    with tf.io.TFRecordWriter(str(folder / _WARMUP_FILE)) as writer:
        for signature, inputs in requests.items():
            log = prediction_log_pb2.PredictionLog()
            log.predict_log.request.model_spec.signature_name = signature
            for name, value in inputs.items():
                log.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(value))
            writer.write(log.SerializeToString())
