"""Samples actions for a batch of agents in one call."""

from __future__ import annotations

import functools
import logging
import math
import weakref
from collections.abc import MutableMapping, Sequence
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
from tf_policy_dists.specs.names import leaves
from tf_policy_dists.training.data.litert_call import (
    HAS_LITERT,
    LiteRTCall,
    LiteRTError,
    is_convertible,
)
from tf_policy_dists.training.gradients.compilation import Program, as_tf_function
from tf_policy_dists.training.networks.policy_network import PolicyNetwork, nested_spaces

logger = logging.getLogger(__name__)

# Past these numbers of weights, rows, or both multiplied, TensorFlow's faster arithmetic makes up
# for its slower call.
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
    renews. All else runs in TensorFlow, on the device that trains. No trace depends on the number
    of rows.

    Args:
        policy: The policy.
        jit_compile: Whether LiteRT may be used.
        with_log_probs: Whether decisions include log-probs.
        deterministic: Whether to take the greedy action.

    Attributes:
        specs: A `Decision` of `tf.TensorSpec`s.
        layout: Turns the flat arrays that a call returns into a `Decision`.
        noise_width: How many uniform numbers each row needs.
    """

    specs: Decision
    layout: optree.PyTreeSpec
    noise_width: int

    def __init__(
        self,
        policy: PolicyNetwork,
        jit_compile: bool,
        with_log_probs: bool = False,
        deterministic: bool = False,
    ) -> None:
        self.policy = policy
        self._with_log_probs, self._deterministic = with_log_probs, deterministic
        self._weights = weights = policy.model.weights
        # The noise's width is open too, since only a trace tells it.
        self._argument_specs = [*policy.input_specs.values(), tf.TensorSpec([None, None])]
        self._litert: LiteRTCall | None = None
        self._litert_max_rows = 0
        # The policy's present weights, and frozen ones, as LiteRT takes them.
        self._present: Arrays | None = None
        self._transposed: MutableMapping[FrozenWeights, Arrays] = weakref.WeakKeyDictionary()

        count = sum(math.prod(weight.shape) for weight in weights)
        is_small = count <= _LITERT_MAX_WEIGHTS and all(weight.ndim <= 2 for weight in weights)
        # Either trace sets the attributes.
        if jit_compile and HAS_LITERT and is_small:
            self._for_litert = self._trace_for_litert()
            if is_convertible(self._for_litert):
                self._litert_max_rows = min(_LITERT_MAX_ROWS, _LITERT_MAX_PRODUCTS // (count or 1))
        else:
            _ = self._with_own_weights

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
        if len(noise) <= self._litert_max_rows and (litert := self._ready(arguments, weights)):
            outputs = litert(arguments)
        elif weights is None:
            outputs = [x.numpy() for x in self._with_own_weights(*arguments)]
        else:
            outputs = [x.numpy() for x in self._with_given_weights(*arguments, *weights.tensors)]
        return [outputs[position] for position in self._positions]

    def refresh(self) -> None:
        """Makes later calls use the policy's present weights."""
        self._present = None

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

    def _decide(self, *arguments: tf.Tensor) -> list[tf.Tensor]:
        """The distinct tensors of a `Decision`, given the inputs and then the noise."""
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

        tensors, self.layout = optree.tree_flatten(decision)
        self.specs = optree.tree_map(tf.TensorSpec.from_tensor, decision)  # type: ignore[assignment]
        self.noise_width = max(noise.columns_used, 1)
        distinct = list(dict.fromkeys(tensor.ref() for tensor in tensors))
        self._positions = [distinct.index(tensor.ref()) for tensor in tensors]
        return [reference.deref() for reference in distinct]

    def _decide_with(self, arguments: Sequence[tf.Tensor], values: Sequence[tf.Tensor]) -> Any:
        """`_decide`, with `values` in place of the policy's weights."""
        with keras.StatelessScope(list(zip(self._weights, values, strict=True))):
            return self._decide(*arguments)

    @functools.cached_property
    def _with_own_weights(self) -> Program:
        return Program(self._decide, self._argument_specs)

    @functools.cached_property
    def _with_given_weights(self) -> Program:
        count = len(self._argument_specs)
        specs = self._argument_specs + [tf.TensorSpec(x.shape, x.dtype) for x in self._weights]
        return Program(lambda *x: self._decide_with(x[:count], x[count:]), specs)

    def _trace_for_litert(self) -> Any:
        """The policy as a function of its arguments, and then of weights with kernels transposed.

        That is how LiteRT multiplies. Given plain kernels, it would transpose them at every step.
        """
        count = len(self._argument_specs)
        specs = [
            tf.TensorSpec(x.shape[::-1] if _is_kernel(x) else x.shape, x.dtype)
            for x in self._weights
        ]
        return as_tf_function(
            lambda *x: self._decide_with(x[:count], self._with_kernels_transposed(x[count:]))
        ).get_concrete_function(*self._argument_specs, *specs)

    def _ready(self, arguments: Arrays, weights: FrozenWeights | None) -> LiteRTCall | None:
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
    """Whether nothing can forbid a head's actions: no mask, given logit or rule of its own."""
    is_plain = type(call.head) in (MultiCategoricalHead, GaussianHead)
    return is_plain and call.head.project and call.action_mask is None
