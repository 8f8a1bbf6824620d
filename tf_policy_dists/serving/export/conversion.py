"""What LiteRT and ONNX exports share: tracing one graph, and trying its file in the runtime."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.acting.runtime import Arrays, Runtime
from tf_policy_dists.distributions.math.export_ops import tracing_for
from tf_policy_dists.distributions.random.runtime_noise import BlockNoise
from tf_policy_dists.layers.interception import HeadCall, intercept_heads
from tf_policy_dists.model import graphs, naming
from tf_policy_dists.model.graphs import Specs, Tensors
from tf_policy_dists.model.heads import ModelHead
from tf_policy_dists.model.policy_model import deployed_contract
from tf_policy_dists.model.served import PROPENSITY, ServedModel
from tf_policy_dists.serving.export.checks import (
    check_servable,
    find_example,
    open_axes,
    repeated,
    resized_examples,
    with_example_shapes,
)
from tf_policy_dists.serving.export.rewrites import Rules, rewritten
from tf_policy_dists.serving.export.special_functions import SPECIAL_FUNCTIONS
from tf_policy_dists.serving.export.tables import check_lookups, token_trials, without_model_tables
from tf_policy_dists.specs.checksums import BLANK_CHECKSUM, seal_file
from tf_policy_dists.specs.description import Description, encode_description
from tf_policy_dists.specs.names import tensor_name
from tf_policy_dists.storage import PathLike, local_path, raise_if_disk_is_full

# A converter may fix a size by mistake, so a file is tried at two batch sizes other than 1, and at
# several sizes of each open axis.
_TRIAL_BATCH_SIZES = (2, 3)
# The tolerance is wide, because the trial looks for a wrong graph and not for rounding.
_TRIAL_CLOSENESS: dict[str, Any] = {"rtol": 1e-2, "atol": 1e-2, "equal_nan": True}
_LONGEST_REASON = 1500
_ACTION_KEYS = ("sample", "raw_sample", "log_probs", "total_log_probs", "valid")

# Given the calls of the model's heads in order, returns extra tensors for the file to output.
Probes = Callable[[list[HeadCall]], Tensors]


@dataclasses.dataclass(frozen=True)
class FileFormat:
    """A single-file format: how to convert a traced function and its description, and run it."""

    name: str
    suffix: str
    convert: Callable[[Any, str], bytes]
    open: Callable[[bytes, Path], Runtime]
    rules: Rules
    string_ops: set[str]
    has_float64: bool


class MissingOpsError(ValueError):
    """A format lacks the ops of these TensorFlow `types`."""

    def __init__(self, message: str, types: Collection[str]) -> None:
        super().__init__(message)
        self.types = set(types)


class _ConversionError(Exception):
    """The converter or the runtime rejected a graph."""


class Conversion:
    """Converts one model to one format. The arguments are those of `export_litert`.

    Attributes:
        target: The file that the user asked for.
        served: The model, as the file serves it.
        example: One row of inputs that the model acts on.
        description: The description that the file will hold.
    """

    def __init__(
        self,
        file_format: FileFormat,
        model: Any,
        path: PathLike,
        input_signature: Any,
        state: Mapping[str, str] | None,
        noise_input: bool,
    ) -> None:
        self._format, self.target = file_format, local_path(path)
        if self.target.suffix.lower() != file_format.suffix or self.target.is_dir():
            raise ValueError(
                f"`path` must name a file that ends in {file_format.suffix}. "
                f"Received: {self.target}."
            )
        contract = deployed_contract(model, input_signature, state)
        self.served = served = ServedModel(contract, convertible=True)
        # Entropies are left out: acting needs none, and they use the ops that converters most lack.
        entropies = ("entropy", "entropy_estimate", "part_entropies")
        left_out = {name for head in contract.heads for name in self.outputs_of(head, entropies)}
        self._outputs = [name for name in served.output_specs if name not in left_out]
        counter = BlockNoise()
        try:
            self._act_greedily = graphs.trace(
                lambda inputs: served(inputs, counter, tf.fill([graphs.batch_size(inputs)], True)),
                served.input_specs,
            )
        except ValueError as error:
            if not open_axes(served):
                raise
            raise self._refusal("The model", error) from error
        check_servable(self._act_greedily)
        greedy = self._act_greedily.get_concrete_function()
        check_lookups(greedy, contract.model, file_format.name, file_format.string_ops)
        self.example = find_example(served, self._act_greedily)
        self._resized_examples = resized_examples(served, self._act_greedily, self.example)
        # Neither format has these special functions. `_convert` adds any that a converter reports.
        self._missing = {"Erfinv", "Ndtri", "Lgamma"}
        self._noise_width = counter.columns_used
        self._added_inputs: Specs = {
            "deterministic": tf.TensorSpec([None], tf.bool, "deterministic")
        }
        if noise_input and self._noise_width:
            self._added_inputs["noise"] = tf.TensorSpec([None, self._noise_width], name="noise")
        naming.check_distinct([*served.input_specs, *self._added_inputs], "inputs")
        self.description = self._describe(self._outputs)

    def convert(self, probes: Probes | None = None) -> bytes:
        """Returns the content of the file, once its runtime has run it. Writes nothing."""
        try:
            return self._convert(self._outputs, probes)
        except _ConversionError as error:
            self._refuse_float64_heads(error)
            raise self._refusal(self._find_culprit(), error) from error.__cause__

    def outputs_of(self, head: ModelHead, keys: Collection[str]) -> list[str]:
        """The flat names of the tensors that `head` returns under `keys`."""
        starts = tuple(tensor_name((head.prefix, key)) + "/" for key in keys)
        return [name for name in self.served.output_specs if f"{name}/".startswith(starts)]

    def _refuse_float64_heads(self, cause: Exception) -> None:
        for head in self.served.contract.heads:
            if head.params_dtype == tf.float64 and not self._format.has_float64:
                raise ValueError(
                    f"{head.label} computes in float64, which {self._format.name} lacks, so "
                    "nothing was written. Build the model in float32 (for `head_for_space`, from a "
                    "float32 space), or use export_onnx or export_saved_model."
                ) from cause

    def _refusal(self, culprit: str, cause: Exception) -> ValueError:
        remedy = "export_saved_model takes every head and layer."
        if names := list(dict.fromkeys(name for name, _ in open_axes(self.served))):
            remedy += (
                f" If a layer needs to know the open sizes of {names}, as a recurrent layer needs "
                "its number of steps, fix them with `input_signature`."
            )
        return ValueError(
            f"{culprit} can't be converted to {self._format.name} with built-in ops, so nothing "
            f"was written. {remedy} The cause: {str(cause)[:_LONGEST_REASON]}"
        )

    def _describe(self, outputs: Collection[str]) -> Description:
        specs = {name: self.served.output_specs[name] for name in outputs}
        description = self.served.describe({"serving_default": self._added_inputs}, specs)
        return with_example_shapes(description, self.example) | BLANK_CHECKSUM

    def _convert(self, outputs: Collection[str], probes: Probes | None = None) -> bytes:
        served = self.served

        def act(inputs: Tensors) -> Tensors:
            calls: list[HeadCall] = []

            def record(call: HeadCall) -> HeadCall:
                calls.append(call)
                return call

            if "noise" in self._added_inputs:
                block = inputs["noise"]
            else:
                block = _runtime_uniforms(graphs.batch_size(inputs), self._noise_width)
            with intercept_heads(record), tracing_for("converter"):
                tensors = served(inputs, BlockNoise(block), inputs["deterministic"])
            head_ops: set[tf.Operation] = set()
            for head, call in zip(served.contract.heads, calls, strict=True):
                actions = [tensors[name] for name in self.outputs_of(head, _ACTION_KEYS)]
                features = filter(tf.is_symbolic_tensor, tf.nest.flatten(call.features))
                head_ops |= graphs.ancestors(actions) - graphs.ancestors(features)
                params, valid = (tensor_name((head.prefix, key)) for key in ("params", "valid"))
                for part in _must_be_numbers(tensors[params], call.action_mask is None):
                    inner_axes = list(range(tensors[valid].shape.rank, part.shape.rank))
                    tensors[valid] &= tf.reduce_all(part <= math.inf, inner_axes)
            kept = {name: tensors[name] for name in outputs} | (probes(calls) if probes else {})
            return rewritten(kept, self._format.rules, head_ops, self._missing)

        specs = served.input_specs | self._added_inputs
        traced = graphs.trace(act, specs)
        if served.contract.reads_tables:
            traced = without_model_tables(traced, specs)
        description = encode_description(self._describe(outputs))
        try:
            content = seal_file(self._format.convert(traced, description))
            self._try_out(self._format.open(content, self.target), list(outputs))
        except Exception as error:  # Converters and runtimes raise errors of any class.
            # Only the converter knows what it lacks: LiteRT takes an erf that is part of a GELU.
            lacked = error.types if isinstance(error, MissingOpsError) else set()
            if replaceable := (lacked & SPECIAL_FUNCTIONS.keys()) - self._missing:
                self._missing |= replaceable
                return self._convert(outputs, probes)
            subject = f"a file in the temporary folder, for {self.target}"
            raise_if_disk_is_full(error, subject)
            if isinstance(error, OSError):
                raise OSError(f"Can't write {subject}. Is its disk full? {error}") from error
            raise _ConversionError(error.__cause__ or error) from error
        return content

    def _find_culprit(self) -> str:
        """Names the first stage that fails: the layers before a head, or that head."""
        for head in self.served.contract.heads:
            stages = {
                f"A layer before {head.label}": ("params",),
                head.label: _ACTION_KEYS,
            }
            for label, keys in stages.items():
                try:
                    self._convert(self.outputs_of(head, keys))
                except _ConversionError:
                    return label
        return "An output of the model"

    def _try_out(self, runtime: Runtime, outputs: list[str]) -> None:
        """Raises unless the file runs, and scores its greedy action as TensorFlow does."""
        examples = [self.example, *(self._resized_examples or [self.example])]
        for example, batch_size in zip(examples, itertools.cycle(_TRIAL_BATCH_SIZES)):
            inputs = repeated(example, batch_size)
            _compare(self._run(runtime, inputs, outputs), self._act_greedily(inputs))
        for inputs in token_trials(self._act_greedily.get_concrete_function(), self.example):
            try:
                expected = self._act_greedily(inputs)
            except tf.errors.InvalidArgumentError:  # Another layer may have no use for a token.
                continue
            _compare(self._run(runtime, inputs, outputs), expected, has_tokens=True)

    def _run(self, runtime: Runtime, inputs: Arrays, outputs: list[str]) -> Arrays:
        """The file's greedy reply."""
        batch_size = len(next(iter(inputs.values())))
        added = {
            name: np.ones([batch_size, *spec.shape[1:]], spec.dtype.as_numpy_dtype)
            for name, spec in self._added_inputs.items()
        }
        return runtime.run(inputs | added, outputs)


def _compare(actual: Arrays, expected: Tensors, has_tokens: bool = False) -> None:
    """Raises unless a file's outputs match TensorFlow's, but for actions: ties may break anyhow."""
    samples = (name for name in actual if "sample" in name.split("/"))
    acts_alike = all(np.array_equal(actual[name], expected[name]) for name in samples)
    for name, array in actual.items():
        wanted, key = expected[name].numpy(), name.rpartition("/")[2]
        is_same = array.shape == wanted.shape
        if is_same and key in ("total_log_probs", PROPENSITY, "valid"):
            is_same = np.allclose(array, wanted, **_TRIAL_CLOSENESS)
        elif is_same and key == "params" and has_tokens:
            # An untrained head gives every token nearly the same log-prob, but not the same params.
            size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            is_same = np.allclose(array, wanted, rtol=0, atol=1e-2 * size + 1e-6, equal_nan=True)
        elif is_same and array.dtype == object and acts_alike:  # It may be the action's name.
            is_same = np.array_equal(array, wanted)
        if not is_same:
            raise ValueError(f"it gives {name!r} as {array}, not {wanted}.")


def _runtime_uniforms(batch_size: tf.Tensor, width: int) -> tf.Tensor:
    """Returns [batch_size, width] uniforms from the one random op that both converters take."""
    return tf.raw_ops.RandomUniform(shape=[batch_size, width], dtype=tf.float32, seed=0, seed2=0)


def _must_be_numbers(params: tf.Tensor, forbids_nan: bool) -> list[tf.Tensor]:
    """The tensors behind `params` in which a NaN must make the row invalid.

    A runtime's fast kernels turn NaN into numbers, which would hide it from the head's own check.
    Even a clip does, so this follows `params` back through the ops that assembled it, and returns
    its parts as they were before any clip.

    Args:
        params: A head's `params`, or a part of them.
        forbids_nan: False where a NaN may rightly be ignored, as under a mask. Then only clipped
            parts are returned, since no mask applies to those. Masked logits have `unless_nan`.
    """
    op = params.op
    if op.type == "Identity":
        return _must_be_numbers(op.inputs[0], forbids_nan)
    if op.type in ("Minimum", "Maximum") and op.inputs[0].shape == params.shape:
        return _must_be_numbers(op.inputs[0], forbids_nan=True)
    if op.type == "ConcatV2" and sum(x.shape[-1] or 0 for x in op.inputs[:-1]) == params.shape[-1]:
        return [found for part in op.inputs[:-1] for found in _must_be_numbers(part, forbids_nan)]
    found = [params] if forbids_nan else []
    if op.type == "SelectV2" and op.inputs[1].shape == params.shape:
        # This is where(present, inner params, filler), as in `PerUnitHead`. The result covers the
        # units that are present, but not a NaN that the inner head has already clipped away.
        found += _must_be_numbers(op.inputs[1], forbids_nan=False)
    return found
