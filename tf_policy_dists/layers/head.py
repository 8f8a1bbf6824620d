"""The base of every head: features -> params -> distribution -> output tensors."""

import abc
import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, float_tensor, is_input_list, rows_of, with_width
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.math import large_batches
from tf_policy_dists.distributions.random.noise import Seed, as_noise
from tf_policy_dists.distributions.random.runtime_noise import BlockNoise
from tf_policy_dists.layers.interception import HeadCall, run_intercepted
from tf_policy_dists.layers.outputs import HeadOutput, head_output
from tf_policy_dists.layers.random_state import CallCounter, CountedNoise
from tf_policy_dists.layers.training_record import KeepsTrainingRecord
from tf_policy_dists.layers.variables import AssignsToVariables, Setting

register_head = keras.saving.register_keras_serializable(package="tf_policy_dists")

_params_are_current = contextvars.ContextVar("params_are_current", default=False)
_deferred_checks: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar(
    "deferred_checks", default=None
)


@contextlib.contextmanager
def current_params() -> Iterator[None]:
    """Tells heads, nested ones too, that the `params` they get match their present weights."""
    token = _params_are_current.set(True)
    try:
        yield
    finally:
        _params_are_current.reset(token)


def params_are_current() -> bool:
    """Whether the caller is inside `current_params`."""
    return _params_are_current.get()


@contextlib.contextmanager
def deferred_validation() -> Iterator[list[Any]]:
    """Lists the distributions of heads with `validate_args`, which then don't check them."""
    unchecked: list[Any] = []
    token = _deferred_checks.set(unchecked)
    try:
        yield unchecked
    finally:
        _deferred_checks.reset(token)


class PolicyHead(AssignsToVariables, KeepsTrainingRecord, abc.ABC):
    """A Keras layer that turns features [..., F] into an action and its tensors.

    A subclass gives `params_size`, `make_distribution`, `describe_actions` and `get_config`. Under
    mixed precision only the dense product is low precision; the distribution is float32.

    Keras's own `fit`, `TimeDistributed` and `SpectralNormalization` fail on a head's dict, with a
    `KeyError` or "No loss to compute". Fit a `PolicyModel`, call the head on [B, T, F] as it is,
    or normalise a `Dense` in front of a head with `project=False`.

    Args:
        project: Whether a dense layer computes the parameters. With False the input is taken as
            the parameters, such as logits or Q-values.
        use_bias, kernel_initializer, bias_initializer, kernel_regularizer, bias_regularizer: As
            for `Dense`. The default kernel is `VarianceScaling(0.01)`, as in ML-Agents.
        validate_args: Whether to raise for an invalid row, naming it and its branch. XLA drops
            assertions: check the `valid` output there.

    Call arguments:
        features: [..., F]. A Keras sequence mask on it passes to every output.
        action_mask: 1 or True where allowed. Flat, [..., N], or a list with one array per branch.
            For features [B, T, F], a mask per sequence is [B, 1, N].
        given_action: An action shaped like `sample`, to score instead of drawing one.
        seed: One integer, or one int64 per row. A row's seed gives the same action in any batch.
            Two heads that get the same seed get the same noise.
        deterministic: A bool, or one per row: whether to take the greedy action.

    Returns:
        A `HeadOutput` dict.
    """

    # How many axes of `params`, between the rows and the last, run over units.
    _all_unit_axes = 0
    # What the pointers in this head read, "candidates" or "scores". None if it has no pointer.
    _list_input: str | None = None

    def __init__(
        self,
        *,
        project: bool = True,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        validate_args: bool = False,
        **kwargs: Any,
    ) -> None:
        _check_construction(kwargs)
        # Autocasting would round a given action to half precision.
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True
        self.project = project
        self.use_bias = use_bias
        self.kernel_initializer = keras.initializers.get(
            kernel_initializer or keras.initializers.VarianceScaling(0.01)
        )
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.validate_args = validate_args
        self.seed_generator = CallCounter()
        # A SavedModel finds its resources among a layer's own attributes.
        self._load_offset = self.seed_generator.load_offset
        self._output_count = 0

    @property
    @abc.abstractmethod
    def params_size(self) -> int:
        """The width P of the `params` output. None until built if P depends on F; None if on N."""

    @property
    def projection_size(self) -> int:
        """The width of the dense layer's output, or of the input if `project` is False."""
        return self.params_size

    @property
    def mask_size(self) -> Any:
        """The width of the flat action mask: -1 if each call decides it, None if it takes none."""
        return None

    @property
    def params_dtype(self) -> str:
        """The dtype of the distribution: float64 under that policy, else float32."""
        return "float64" if self.compute_dtype == "float64" else "float32"

    @abc.abstractmethod
    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Distribution:
        """For subclasses: builds the distribution from `params` [..., P], whose width is checked.

        It must read no trained weight, or stored `params` would change their meaning with training.
        Append such a weight to the parameters in `compute_params`. `action_mask` is None, or the
        caller's mask in any layout: pass it to one of our distributions, or to `as_mask`.
        """

    @abc.abstractmethod
    def describe_actions(self) -> dict[str, Any]:
        """The space of `sample` as JSON data, in Gymnasium's terms.

        For K indices, it is {"type": "MultiDiscrete", "nvec": [K sizes]}. For A real numbers, it is
        {"type": "Box", "shape": [A], "dtype": "float32", "low": [A bounds], "high": [A bounds]},
        where None is an infinite bound.
        """

    def leaves(self) -> list["PolicyHead"]:
        """The simple heads inside this head, in the order of its distribution's `leaves`."""
        return [self]

    def add_setting(self, name: str, value: float, check: Callable[[Any], None]) -> Setting:
        """For subclasses: a saved scalar, such as a temperature, to `assign` without retracing.

        Store it as an attribute. It isn't trained. `check(value)` raises for a value out of range.
        """
        with keras.name_scope(self.name):
            return Setting(name, value, self.params_dtype, check)

    def build(self, features_shape: Any) -> None:
        width = features_shape[-1] if len(features_shape) else None
        if not isinstance(width, int):
            raise ValueError(
                f"`features` must be one tensor [..., F] with a known width F. "
                f"Received shape {features_shape}. Flatten or concatenate it first."
            )
        if not self.project and width != self.projection_size:
            raise ValueError(
                f"With `project=False` the input is the parameters, so it must have width "
                f"{self.projection_size}. Received shape {features_shape}."
            )
        self._features_width = width
        if self.project:
            self.kernel = self.add_weight(
                shape=(width, self.projection_size),
                initializer=self.kernel_initializer,
                regularizer=self.kernel_regularizer,
                autocast=False,
                name="kernel",
            )
        if self.project and self.use_bias:
            self.bias = self.add_weight(
                shape=(self.projection_size,),
                initializer=self.bias_initializer,
                regularizer=self.bias_regularizer,
                autocast=False,
                name="bias",
            )

    def compute_params(self, features: tf.Tensor) -> tf.Tensor:
        """The parameters [..., P] for `features` [..., F]. The head must be built."""
        features = tf.convert_to_tensor(features)
        features = with_width(features, self._features_width, "features", "as when it was built")
        if not self.project:
            return tf.cast(features, self.params_dtype)
        kernel = keras.ops.cast(self.kernel, self.params_dtype)
        bias = keras.ops.cast(self.bias, self.params_dtype) if self.use_bias else None
        return _project(features, kernel, bias, self.compute_dtype, self._has_rows_innermost())

    def _has_rows_innermost(self) -> bool:
        """Whether the distribution starts by transposing its parameters."""
        return False

    @tf.autograph.experimental.do_not_convert
    def distribution(self, params: TensorLike, action_mask: Any = None) -> Distribution:
        """The distribution for `params` [..., P], such as a stored `params` output.

        Training the head doesn't change it. Like the mask, a `temperature`, `epsilon` or
        `noise_sigma` is not in `params`: the head's present value applies.
        """
        if action_mask is not None and self.mask_size is None:
            raise ValueError(
                f"`action_mask` is for discrete actions, and {type(self).__name__} has none. "
                "Leave it out; to limit a continuous action, give it bounds."
            )
        # An array, such as a float64 replay buffer, takes the head's precision.
        dtype = None if tf.is_tensor(params) else tf.as_dtype(self.params_dtype)
        params = float_tensor(params, "params", dtype)
        if self.params_size is not None:
            params = with_width(params, self.params_size, "params", "`params_size`")
        if tf.is_tensor(action_mask) or isinstance(action_mask, np.ndarray):
            self._check_mask_rows(action_mask, params)
        distribution = self.make_distribution(params, action_mask)
        _check_made(distribution, self)
        if self.validate_args:
            self._validate(distribution)
        return distribution

    def _validate(self, distribution: Distribution) -> None:
        if (unchecked := _deferred_checks.get()) is None:
            distribution.assert_valid()
        else:
            unchecked.append(distribution)

    def _check_mask_rows(self, mask: Any, params: tf.Tensor) -> None:
        """Refuses a flat mask that a family which doesn't call `as_mask` would read along time."""
        shape = tf.TensorShape(mask.shape)
        if shape.rank and shape.rank < params.shape.rank and shape[-1] == self.mask_size:
            rows_of(tf.convert_to_tensor(mask), params, "action_mask")

    def call(
        self,
        features: tf.Tensor,
        action_mask: Any = None,
        given_action: Any = None,
        seed: Seed = None,
        deterministic: TensorLike = False,
    ) -> HeadOutput:
        params = self.compute_params(features)
        with current_params():
            distribution = self.distribution(params, action_mask)
        call = HeadCall(
            self, distribution, action_mask, given_action, seed, deterministic, features
        )
        return self._answer(call, params)

    def _answer(self, call: HeadCall, params: tf.Tensor) -> HeadOutput:
        """Draws, picks or scores the action, as `call` asks once `PolicyModel` has steered it."""
        distribution = call.distribution
        params = self._params_output(params, distribution)

        def run(call: HeadCall) -> HeadOutput:
            draws_action = call.given_action is None and call.deterministic is not True
            counted = CountedNoise(self.seed_generator, draws_action)
            noise = counted if call.seed is None else as_noise(call.seed)
            return head_output(distribution, params, noise, call.given_action, call.deterministic)

        output = run_intercepted(call, run)
        self._output_count = len(keras.tree.flatten(output))
        return output

    def _params_output(self, params: tf.Tensor, distribution: Distribution) -> tf.Tensor:
        """The `params` to return. A pointer clears the NaN that `distribution` has masked."""
        return params

    def rematerialized_call(self, layer_call: Any, *args: Any, **kwargs: Any) -> Any:
        """A head made in a `keras.RematScope` isn't rematerialised: a second run would redraw."""
        return layer_call

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if isinstance(previous_mask, list | tuple):  # The first input has the rows.
            inputs, previous_mask = inputs[0], previous_mask[0]
        # A mask with an entry for each of a pointer's scores marks candidates, and not rows.
        if previous_mask is None or len(previous_mask.shape) == len(inputs.shape):
            return None
        return [previous_mask] * self._output_count

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(self.call).bind(*args, **kwargs)
        if bound.arguments.get("seed") is None:
            # Only shapes are wanted. Constant noise is quick to trace, and reads no random state.
            bound.arguments["seed"] = BlockNoise()
        # Traces `call`. The `Layer` version would give every output the same dtype.
        return keras.Operation.compute_output_spec(self, *bound.args, **bound.kwargs)

    def compute_output_shape(self, features_shape: Any) -> Any:
        if is_input_list(features_shape):
            output = self([keras.KerasTensor(shape) for shape in features_shape])
        else:
            output = self(keras.KerasTensor(features_shape, self.compute_dtype))
        return keras.tree.map_structure(lambda tensor: tensor.shape, output)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "project": self.project,
            "use_bias": self.use_bias,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
            "bias_regularizer": keras.regularizers.serialize(self.bias_regularizer),
            "validate_args": self.validate_args,
        }


def _check_construction(layer_arguments: Mapping[str, Any]) -> None:
    """Raises if a head is being made on another backend, or copied by `Bidirectional`."""
    if (backend := keras.config.backend()) != "tensorflow":
        raise RuntimeError(
            f"tf_policy_dists needs Keras's TensorFlow backend, and Keras is using {backend!r}. "
            "Set the environment variable KERAS_BACKEND=tensorflow before Keras is imported. "
            "To act beside another backend, load an exported policy with `load_policy`."
        )
    if "go_backwards" in layer_arguments:
        raise ValueError(
            "A head is not a recurrent layer, so `Bidirectional` can't wrap it. Put the head after "
            "the recurrent layer, as in `head(Bidirectional(GRU(64))(x))`."
        )


def _project(
    features: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor | None,
    compute_dtype: str,
    rows_innermost: bool,
) -> tf.Tensor:
    """`features` [..., F] times `kernel` [F, P], plus `bias` [P], in the dtype of the weights.

    Args:
        compute_dtype: The precision of the product alone.
        rows_innermost: Whether the distribution will transpose the result.
    """
    features = tf.cast(features, compute_dtype)

    def plain() -> tf.Tensor:
        product = tf.cast(keras.ops.matmul(features, tf.cast(kernel, compute_dtype)), kernel.dtype)
        if bias is None:
            return product
        # TensorFlow fuses `bias_add`, but not `+`, into a product of matrices.
        return tf.nn.bias_add(product, bias) if product.shape.rank == 2 else product + bias

    return large_batches.dense(plain, features, kernel, bias, rows_innermost)


def _check_made(distribution: Any, head: PolicyHead) -> None:
    """Raises unless `make_distribution` returned a `Distribution` with usable `params`."""
    if not isinstance(distribution, Distribution):
        raise TypeError(
            f"`{type(head).__name__}.make_distribution` must return a tf_policy_dists "
            f"Distribution. Received: {type(distribution).__name__}. For a distribution of "
            "TensorFlow Probability, use TfpHead."
        )
    params = distribution.params
    if not (tf.is_tensor(params) and params.dtype.is_floating and params.shape.rank):
        raise TypeError(
            f"`{type(distribution).__name__}.params` must be a float tensor [..., P]. "
            f"Received: {params!r}."
        )
