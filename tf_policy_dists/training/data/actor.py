"""Samples actions for a batch of agents in one compiled call."""

from __future__ import annotations

import collections
import functools
import logging
import math
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import keras
import numpy as np
import optree
import tensorflow as tf

from tf_policy_dists.distributions.random.runtime_noise import BlockNoise
from tf_policy_dists.specs.names import leaves
from tf_policy_dists.training.compilation import shared_program
from tf_policy_dists.training.data.litert_call import LiteRTCall, is_convertible
from tf_policy_dists.training.networks.policy_network import PolicyNetwork, nested_spaces

logger = logging.getLogger(__name__)

# Past this many weights, or weights times rows, the arithmetic costs more than TensorFlow's call.
_LITERT_MAX_WEIGHTS = 300_000
_LITERT_MAX_PRODUCTS = 8_000_000
# A policy reads very roughly this many input numbers in the time that a compilation takes.
_INPUTS_PER_COMPILATION = 20_000_000

Arrays = Sequence[np.ndarray]


class Decision(NamedTuple):
    """What the policy gives for a batch of agents.

    Attributes:
        environment_actions: The actions that the model returns, which it may have rescaled.
        actions, raw_actions, log_probs: As in a `Trajectory`.
        next_states: The recurrent state for the next step, by input name.
        has_no_action: True where the masks leave the policy no action.
    """

    environment_actions: Any
    actions: Any
    raw_actions: Any
    log_probs: Any
    next_states: dict[str, Any]
    has_no_action: Any


class FrozenWeights:
    """A copy of a policy's weights, with which an `Actor` can act in place of the present ones.

    Attributes:
        values: One array for each of the model's `weights`.
    """

    def __init__(self, values: Arrays) -> None:
        self.values = values

    @functools.cached_property
    def tensors(self) -> list[tf.Tensor]:
        return list(map(tf.constant, self.values))


class Actor:
    """Runs a policy on NumPy arrays. Its actions are a pure function of the inputs and the noise.

    A small policy runs in LiteRT on the CPU, on a copy of the weights that `refresh` renews. Any
    other runs in TensorFlow, on the device that trains it.

    Args:
        policy: The policy.
        jit_compile: Whether to compile, with LiteRT or XLA.
        with_log_probs: Whether decisions include log-probs.
        deterministic: Whether to take the greedy action.

    Attributes:
        specs: A `Decision` of `tf.TensorSpec`s.
        layout: Turns the flat arrays that a call returns into a `Decision`.
        noise_width: How many uniform numbers each row needs.
    """

    def __init__(
        self,
        policy: PolicyNetwork,
        jit_compile: bool,
        with_log_probs: bool = False,
        deterministic: bool = False,
    ) -> None:
        self.policy, self._jit_compile = policy, jit_compile
        self._with_log_probs, self._deterministic = with_log_probs, deterministic
        self._weights = policy.model.weights
        self._calls: dict[int, LiteRTCall | _TensorFlowCall] = {}
        self._wasted: collections.Counter[int] = collections.Counter()
        # The weights in each LiteRT call. None stands for the policy's present ones.
        self._loaded: dict[int, FrozenWeights | None] = {}
        self._for_litert: MutableMapping[FrozenWeights, Arrays] = weakref.WeakKeyDictionary()
        self._present_for_litert: Arrays | None = None

        def inspect(*inputs: tf.Tensor) -> None:
            counter = BlockNoise()
            decision = self._decide(inputs, counter)
            self.specs = optree.tree_map(tf.TensorSpec.from_tensor, decision)  # type: ignore[arg-type]
            self.noise_width = max(counter.columns_used, 1)

        tf.function(inspect, autograph=False).get_concrete_function(*policy.input_specs.values())
        self.layout = optree.tree_structure(self.specs)

    def __call__(
        self, inputs: Arrays, noise: np.ndarray, weights: FrozenWeights | None = None
    ) -> list[np.ndarray]:
        """Returns the flat arrays of a `Decision`.

        Args:
            inputs: Arrays [n, ...], in the order and dtypes of the policy's `input_specs`.
            noise: Float32 [n, noise_width], uniform in [0, 1).
            weights: The weights to act with. By default, the policy's own.
        """
        return self._run([*inputs, noise], weights)

    def refresh(self) -> None:
        """Makes later calls use the policy's present weights."""
        self._loaded.clear()
        self._present_for_litert = None

    def check_fits(self, space: gymnasium.Space) -> None:
        """Raises unless each part of the policy's action has the size of that part of `space`."""
        shapes = {path: tuple(x.shape[1:]) for path, x in leaves(self.specs.environment_actions)}
        for path, part in leaves(nested_spaces(space)):
            if part.shape is None:
                continue
            if path not in shapes or math.prod(shapes[path]) != math.prod(part.shape):
                raise ValueError(
                    f"The head's samples, of shapes {list(shapes.values())}, don't fit the action "
                    f"space {space}. Use head_for_space."
                )

    def _run(self, arguments: Arrays, weights: FrozenWeights | None) -> list[np.ndarray]:
        count = size = len(arguments[0])
        if self._calls and count not in self._calls:
            size = self._padded_size(count, sum(array[0].size for array in arguments))
            rows = np.arange(size) % count
            arguments = [array.take(rows, axis=0) for array in arguments]
        if size not in self._calls:
            self._calls[size] = self._compile(arguments)
        call = self._calls[size]
        if isinstance(call, LiteRTCall):
            if size not in self._loaded or self._loaded[size] is not weights:
                call.set_weights(self._litert_values(weights))
                self._loaded[size] = weights
            outputs = call(arguments)
        else:
            outputs = call(arguments, weights)
        return outputs if size == count else [array[:count] for array in outputs]

    def _padded_size(self, count: int, row_size: int) -> int:
        """Each batch size is compiled separately, so varying sizes share a few padded ones.

        They are powers of two. A larger one stands in until its padding has cost as much as a
        compilation would.
        """
        size = 1 << (count - 1).bit_length()
        larger = min((each for each in self._calls if each >= count), default=size)
        self._wasted[size] += max(larger - size, 0) * row_size
        return larger if self._wasted[size] < _INPUTS_PER_COMPILATION else size

    def _decide(self, inputs: Sequence[tf.Tensor], noise: BlockNoise) -> Decision:
        contract = self.policy.contract
        by_name = dict(zip(self.policy.input_specs, inputs, strict=True))
        run = contract.run(by_name, seed=noise, deterministic=self._deterministic)
        log_probs = None
        if self._with_log_probs:
            # Scored as the update will score it, so that unchanged weights give a ratio of 1.
            terms = run.distribution.score_raw(run.raw_sample).log_prob_terms
            log_probs = tf.cast(terms, tf.float32)
        actions = contract.heads.join(output["sample"] for output in run.head_outputs)
        return Decision(
            run.sample, actions, run.raw_sample, log_probs, run.next_states, run.has_no_action
        )

    def _decide_flat(self, *arguments: tf.Tensor) -> list[tf.Tensor]:
        *inputs, noise = arguments
        return optree.tree_leaves(self._decide(inputs, BlockNoise(noise)))  # type: ignore[arg-type]

    def _decide_with(self, values: Sequence[Any], arguments: Sequence[tf.Tensor]) -> Any:
        """`_decide_flat`, with `values` in place of the policy's weights."""
        with keras.StatelessScope(list(zip(self._weights, values, strict=True))):
            return self._decide_flat(*arguments)

    def _litert_values(self, weights: FrozenWeights | None) -> Arrays:
        if weights is None:
            if self._present_for_litert is None:
                self._present_for_litert = [np.asarray(value) for value in self._read_weights()]
            return self._present_for_litert
        if weights not in self._for_litert:
            tensors = _kernels_transposed(self._weights, weights.values)
            self._for_litert[weights] = list(map(np.asarray, tensors))
        return self._for_litert[weights]

    @functools.cached_property
    def _read_weights(self) -> Callable[[], list[tf.Tensor]]:
        """Reads all weights in one call, for LiteRT. It would transpose kernels at every step."""
        weights = self._weights
        return _trace(lambda: _kernels_transposed(weights, weights), [], jit_compile=False)

    def _compile(self, arguments: Arrays) -> LiteRTCall | _TensorFlowCall:
        weight_count = sum(math.prod(weight.shape) for weight in self._weights)
        most_weights = min(_LITERT_MAX_WEIGHTS, _LITERT_MAX_PRODUCTS // len(arguments[0]))
        is_small = weight_count <= most_weights
        if self._jit_compile and is_small and (call := self._in_litert(arguments)):
            return call
        return _TensorFlowCall(self._decide_flat, self._decide_with, self._jit_compile)

    def _in_litert(self, arguments: Arrays) -> LiteRTCall | None:
        """The policy in LiteRT, if it converts and gives TensorFlow's results for `arguments`."""
        weights, count = self._litert_values(None), len(arguments)

        def decide(*tensors: tf.Tensor) -> list[tf.Tensor]:
            values = _kernels_transposed(self._weights, tensors[count:])
            return self._decide_with(values, tensors[:count])

        traced = _trace(decide, [*arguments, *weights], jit_compile=False)
        if not is_convertible(traced):
            return None
        expected = traced(*map(tf.constant, [*arguments, *weights]))
        try:
            call = LiteRTCall(traced)
            call.set_weights(weights)
            for found, wanted in zip(call(arguments), expected, strict=True):
                np.testing.assert_allclose(found, wanted.numpy(), 1e-3, 1e-4, strict=True)
        except Exception as error:  # The converter's error class is private.
            logger.debug("The policy acts in TensorFlow, because LiteRT failed: %s", error)
            return None
        return call


class _TensorFlowCall:
    """The policy for one batch size. It is traced once for its own weights, and once for others."""

    def __init__(
        self, decide: Callable[..., Any], decide_with: Callable[..., Any], jit_compile: bool
    ) -> None:
        self._decide, self._decide_with, self._jit_compile = decide, decide_with, jit_compile
        self._own: Any = None
        self._frozen: Any = None

    def __call__(self, arguments: Arrays, weights: FrozenWeights | None) -> list[np.ndarray]:
        tensors, count = list(map(tf.constant, arguments)), len(arguments)
        if weights is None:
            if self._own is None:
                self._own = _trace(self._decide, arguments, self._jit_compile)
            return [x.numpy() for x in self._own(*tensors)]
        if self._frozen is None:
            self._frozen = _trace(
                lambda *x: self._decide_with(x[count:], x[:count]),
                [*arguments, *weights.values],
                self._jit_compile,
            )
        return [x.numpy() for x in self._frozen(*tensors, *weights.tensors)]


def _kernels_transposed(weights: Sequence[keras.Variable], values: Sequence[Any]) -> list[Any]:
    """`values` as tensors, with those of the matrix kernels among `weights` transposed."""
    return [
        tf.transpose(x) if weight.name.endswith("kernel") and x.shape.rank == 2 else x
        for weight, x in zip(weights, map(tf.convert_to_tensor, values), strict=True)
    ]


def _trace(function: Callable[..., Any], examples: Arrays, jit_compile: bool) -> Any:
    specs = [tf.TensorSpec(array.shape, array.dtype) for array in examples]
    return shared_program(function, jit_compile).get_concrete_function(*specs)
