"""Samples actions for a batch of agents in one call."""

from __future__ import annotations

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
from tf_policy_dists.layers.continuous.gaussian import GaussianHead
from tf_policy_dists.layers.discrete.categorical import MultiCategoricalHead
from tf_policy_dists.layers.interception import HeadCall
from tf_policy_dists.spaces.description import describe_space
from tf_policy_dists.specs.action_spaces import check_actions_lie_within
from tf_policy_dists.specs.names import leaves
from tf_policy_dists.training.data.litert_call import (
    HAS_LITERT,
    LiteRTCall,
    LiteRTError,
    is_convertible,
)
from tf_policy_dists.training.gradients.compilation import Program, as_tf_function, compiled
from tf_policy_dists.training.networks.policy_network import PolicyNetwork, nested_spaces

logger = logging.getLogger(__name__)

# LiteRT is quicker to call, and TensorFlow quicker to compute. TensorFlow wins above these numbers
# of weights, of rows, and of weights times rows.
_LITERT_MAX_WEIGHTS = 300_000
_LITERT_MAX_ROWS = 512
_LITERT_MAX_PRODUCTS = 8_000_000

Arrays = Sequence[np.ndarray]


class Decision(NamedTuple):
    """What the policy gives for a batch of agents.

    Attributes:
        environment_actions: The actions that the model returns, which it may have rescaled.
        actions, raw_actions, log_probs: As in a `Trajectory`.
        next_states: The recurrent state for the next step, by input name.
        has_no_action: True where the masks leave the policy no action. None if there are no masks.
    """

    environment_actions: Any
    actions: Any
    raw_actions: Any
    log_probs: Any
    next_states: dict[str, Any]
    has_no_action: Any


class _Outline(NamedTuple):
    """What only a trace of the policy tells. See `Actor`'s attributes.

    `positions` has, for each flat part of a `Decision`, its place among the trace's outputs.
    """

    specs: Any
    layout: optree.PyTreeSpec
    noise_width: int
    positions: list[int]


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

    A small policy runs a small batch in LiteRT on the CPU, on a copy of the weights that `refresh`
    renews. All else runs in TensorFlow, on the device that trains.

    Args:
        policy: The policy.
        jit_compile: Whether LiteRT may be used.
        with_log_probs: Whether decisions include log-probs.
        deterministic: Whether to take the greedy action.
        in_xla: Whether XLA may compile the policy for one size of batch: the first large one.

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
        in_xla: bool = False,
    ) -> None:
        self.policy = policy
        self._in_xla = compiled(lambda *x: self._decide(x)[0], in_xla=True) if in_xla else None
        self._xla_rows = 0
        self._with_log_probs, self._deterministic = with_log_probs, deterministic
        self._weights = weights = policy.model.weights
        # The last argument is the noise. Its width is open, since only a trace tells it.
        self._argument_specs = [*policy.input_specs.values(), tf.TensorSpec([None, None])]
        self._litert: LiteRTCall | None = None
        self._litert_max_rows = 0
        # Copies for LiteRT, with kernels transposed: of the present weights, and of frozen ones.
        self._present: Arrays | None = None
        self._transposed: MutableMapping[FrozenWeights, Arrays] = weakref.WeakKeyDictionary()

        count = sum(math.prod(weight.shape) for weight in weights)
        is_small = count <= _LITERT_MAX_WEIGHTS and all(weight.ndim <= 2 for weight in weights)
        outlines: list[_Outline] = []

        def decide(arguments: Any, values: Any = None) -> list[tf.Tensor]:
            tensors, outline = self._decide(arguments, values)
            outlines.append(outline)
            return tensors

        # Tracing is slow, so only the version that will probably act is traced now.
        self._with_own_weights: Program | None = None
        if jit_compile and HAS_LITERT and is_small:
            self._for_litert = self._trace_for_litert(decide)
            if is_convertible(self._for_litert):
                self._litert_max_rows = min(_LITERT_MAX_ROWS, _LITERT_MAX_PRODUCTS // (count or 1))
        else:
            self._with_own_weights = Program(lambda *x: decide(x), self._argument_specs)
        self.specs, self.layout, self.noise_width, self._positions = outlines[0]

    def __call__(
        self, inputs: Arrays, noise: np.ndarray, weights: FrozenWeights | None = None
    ) -> list[np.ndarray]:
        """Returns the flat arrays of a `Decision`. Parts that are equal may be one array.

        Args:
            inputs: Arrays [n, ...], in the order and dtypes of the policy's `input_specs`.
            noise: Float32 [n, noise_width], uniform in [0, 1).
            weights: What to act with, in place of the policy's own weights.
        """
        arguments = [*inputs, noise]
        count = len(noise)
        if count <= self._litert_max_rows and (litert := self._loaded_litert(arguments, weights)):
            outputs = litert(arguments)
        elif weights is None and self._in_xla and self._suits_xla(count):
            padded = [np.concatenate([x, x[: self._xla_rows - count]]) for x in arguments]
            outputs = [x.numpy()[:count] for x in self._in_xla(*padded)]
        elif weights is None:
            if self._with_own_weights is None:
                self._with_own_weights = Program(
                    lambda *x: self._decide(x)[0], self._argument_specs
                )
            outputs = [x.numpy() for x in self._with_own_weights(*arguments)]
        else:
            outputs = [x.numpy() for x in self._with_given_weights(*arguments, *weights.tensors)]
        return [outputs[position] for position in self._positions]

    def refresh(self) -> None:
        """Makes later calls use the policy's present weights."""
        self._present = None

    def check_fits(self, space: gymnasium.Space) -> None:
        """Raises unless each part of the policy's action fits `space` in size and range."""
        shapes = {path: tuple(x.shape[1:]) for path, x in leaves(self.specs.environment_actions)}
        for path, part in leaves(nested_spaces(space)):
            if part.shape is None:
                continue
            if path not in shapes or math.prod(shapes[path]) != math.prod(part.shape):
                raise ValueError(
                    f"The head's samples, of shapes {list(shapes.values())}, don't fit the action "
                    f"space {space}. Use head_for_space."
                )
        # A model that changes a head's `sample`, or computes its mask, may keep it in range itself.
        heads = self.policy.contract.heads
        if not any(head.is_action_changed or head.has_computed_limits for head in heads):
            check_actions_lie_within(self.policy.contract.action_space, describe_space(space))

    def _suits_xla(self, count: int) -> bool:
        """A vector environment's batches are all its copies, less the few that are resetting."""
        if not self._xla_rows and count > _LITERT_MAX_ROWS:
            self._xla_rows = count
        return 0.75 * self._xla_rows <= count <= self._xla_rows

    def _decide(self, arguments: Any, values: Any = None) -> tuple[list[tf.Tensor], _Outline]:
        """A `Decision`'s tensors, each only once, and how to arrange them.

        Args:
            arguments: The policy's inputs, and then the noise.
            values: Tensors to use in place of the policy's weights.
        """
        if values is not None:
            with keras.StatelessScope(list(zip(self._weights, values, strict=True))):
                return self._decide(arguments)
        *inputs, block = arguments
        contract, noise = self.policy.contract, BlockNoise(block)
        by_name = dict(zip(self.policy.input_specs, inputs, strict=True))
        run = contract.run(by_name, seed=noise, deterministic=self._deterministic)
        log_probs = has_no_action = None
        if self._with_log_probs:
            # Scored as the update will score it, so that unchanged weights give a ratio of 1.
            terms = run.distribution.score_raw(run.raw_sample).log_prob_terms
            log_probs = tf.cast(terms, tf.float32)
        if contract.roles.masks or not all(map(_always_has_action, run.head_calls)):
            has_no_action = run.has_no_action
        actions = contract.heads.join(output["sample"] for output in run.head_outputs)
        decision: Any = Decision(
            run.sample, actions, run.raw_sample, log_probs, run.next_states, has_no_action
        )

        tensors, layout = optree.tree_flatten(decision)
        specs = optree.tree_map(tf.TensorSpec.from_tensor, decision)
        # Parts such as `actions` and `raw_actions` are often one tensor, and outputs take time.
        distinct = list(dict.fromkeys(tensor.ref() for tensor in tensors))
        positions = [distinct.index(tensor.ref()) for tensor in tensors]
        outline = _Outline(specs, layout, max(noise.columns_used, 1), positions)
        return [reference.deref() for reference in distinct], outline

    @functools.cached_property
    def _with_given_weights(self) -> Program:
        count = len(self._argument_specs)
        specs = self._argument_specs + [tf.TensorSpec(x.shape, x.dtype) for x in self._weights]
        return Program(lambda *x: self._decide(x[:count], x[count:])[0], specs)

    def _trace_for_litert(self, decide: Callable[..., Any]) -> Any:
        """Traces `decide`, with the weights as further arguments and their kernels transposed.

        LiteRT multiplies by transposed kernels. Given plain ones, it would transpose at every step.
        """
        count = len(self._argument_specs)
        specs = [
            tf.TensorSpec(x.shape[::-1] if _is_kernel(x) else x.shape, x.dtype)
            for x in self._weights
        ]
        return as_tf_function(
            lambda *x: decide(x[:count], self._with_kernels_transposed(x[count:]))
        ).get_concrete_function(*self._argument_specs, *specs)

    def _loaded_litert(self, arguments: Arrays, weights: FrozenWeights | None) -> LiteRTCall | None:
        """The policy in LiteRT, with `weights` loaded. None if it can't be converted after all."""
        if weights is not None:
            if weights not in self._transposed:
                tensors = self._with_kernels_transposed(weights.values)
                self._transposed[weights] = list(map(np.asarray, tensors))
            values = self._transposed[weights]
        else:
            if self._present is None:
                self._present = [x.numpy() for x in self._read_weights()] if self._weights else []
            values = self._present
        if self._litert is None:
            try:
                self._litert = LiteRTCall(self._for_litert, arguments, values)
            except LiteRTError as error:
                self._litert_max_rows = 0
                logger.warning(
                    "The policy %r acts in TensorFlow, which is slower for small batches. %s\n"
                    "To skip LiteRT, set `jit_compile: false`.",
                    self.policy.model.name,
                    error,
                )
                return None
        self._litert.set_weights(values)
        return self._litert

    @functools.cached_property
    def _read_weights(self) -> Program:
        """Reads the weights for LiteRT, all in one call."""
        return Program(lambda: self._with_kernels_transposed(self._weights), [])

    def _with_kernels_transposed(self, values: Sequence[Any]) -> list[tf.Tensor]:
        return [
            tf.transpose(x) if _is_kernel(weight) else x
            for weight, x in zip(self._weights, map(tf.convert_to_tensor, values), strict=True)
        ]


def _is_kernel(weight: keras.Variable) -> bool:
    return weight.name.endswith("kernel") and weight.ndim == 2


def _always_has_action(call: HeadCall) -> bool:
    """Whether a head is a built-in one that gets no mask, and no logits that could be -inf."""
    is_plain = type(call.head) in (MultiCategoricalHead, GaussianHead)
    return is_plain and call.head.project and call.action_mask is None
