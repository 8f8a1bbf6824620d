"""Drop-in replacements for `mlagents.trainers.distributions` of ML-Agents 0.15."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.continuous.gaussian import Gaussian
from tf_policy_dists.distributions.discrete.categorical import MultiCategorical
from tf_policy_dists.layers.continuous.gaussian import GaussianHead
from tf_policy_dists.layers.continuous.normal import check_clip
from tf_policy_dists.layers.discrete.categorical import MultiCategoricalHead
from tf_policy_dists.specs.numbers import positive_int, python_number

v1 = tf.compat.v1

_KERNEL_SCALE = 0.01


class OutputDistribution(abc.ABC):
    """The tensors of one action distribution, for a batch of B agents."""

    @property
    @abc.abstractmethod
    def sample(self) -> tf.Tensor:
        """The action: float32 [B, A], or int64 [B, K] for K discrete branches."""

    @property
    @abc.abstractmethod
    def log_probs(self) -> tf.Tensor:
        """[B, A], one per dimension of the sample; or [B, N], one for every discrete action."""

    @property
    @abc.abstractmethod
    def total_log_probs(self) -> tf.Tensor:
        """The log-prob of the whole sample, [B, 1]."""

    @property
    @abc.abstractmethod
    def entropy(self) -> tf.Tensor:
        """Each row's entropy, [B], summed over dimensions or branches."""


class DiscreteOutputDistribution(OutputDistribution):
    """An `OutputDistribution` over discrete branches."""

    @property
    @abc.abstractmethod
    def sample_onehot(self) -> tf.Tensor:
        """The one-hots of the sample's branches side by side, float32 [B, N]."""


class _FromHeadOutput(OutputDistribution):
    """Implements the properties by reading a head's output dict."""

    _output: Mapping[str, Any]

    @property
    def sample(self) -> tf.Tensor:
        return self._output["sample"]

    @property
    def log_probs(self) -> tf.Tensor:
        return self._output["log_probs"]

    @property
    def total_log_probs(self) -> tf.Tensor:
        return self._output["total_log_probs"]

    @property
    def entropy(self) -> tf.Tensor:
        return self._output["entropy"]


class GaussianDistribution(_FromHeadOutput):
    """Creates the dense layers `mu` and `log_std` on `logits`, and draws from their `Gaussian`.

    Build it once, on a symbolic Keras tensor or in a `tf.compat.v1` graph: each construction makes
    new weights. In such a graph, feeding `sample` makes the log-probs score the fed action, and
    `sample` has a gradient whatever `reparameterize` says, as behavioural cloning needs. In Keras,
    it has one only with `reparameterize`. New code should use `GaussianHead`.

    Args:
        logits: The last hidden layer, [B, F].
        act_size: A list whose first entry is the number of dimensions, A.
        reparameterize: Whether the log-probs' gradient flows through the sample.
        tanh_squash: Whether to squash the sample onto -1 to 1.
        log_sigma_min, log_sigma_max: The range that log-sigma is clipped to.
        condition_sigma: Whether log-sigma depends on the input, or is the free vector `log_std`.

    Example:
        >>> dist = tpd.mlagents.GaussianDistribution(keras.Input((8,)), [2], tanh_squash=True)
        >>> dist.sample.shape, dist.total_log_probs.shape
        ((None, 2), (None, 1))
    """

    def __init__(
        self,
        logits: TensorLike,
        act_size: Sequence[int],
        reparameterize: bool = False,
        tanh_squash: bool = False,
        log_sigma_min: float = -20,
        log_sigma_max: float = 2,
        *,
        condition_sigma: bool = True,
    ) -> None:
        if isinstance(python_number(log_sigma_min), bool):
            raise TypeError(
                f"`log_sigma_min` must be a number. Received: {log_sigma_min}. If that is the "
                "`condition_sigma` of ML-Agents 0.15.1, pass it by keyword."
            )
        check_clip(log_sigma_min, log_sigma_max, "hard")
        hidden, size = _hidden_layer(logits), _sizes(act_size)[0]
        if _is_for_keras(hidden):
            limits = log_sigma_min, log_sigma_max
            head = GaussianHead(
                size, tanh_squash, reparameterize, *limits, condition_sigma, project=False
            )
            widths = dict.fromkeys(["mu", "log_std"] if condition_sigma else ["mu"], size)
            self._output = head(_keras_dense(hidden, widths, use_bias=True))
            return

        with v1.variable_scope("mu", reuse=v1.AUTO_REUSE):
            mu = _graph_dense(hidden, size, use_bias=True)
        if condition_sigma:
            with v1.variable_scope("log_std"):
                log_sigma = _graph_dense(hidden, size, use_bias=True)
        else:
            log_sigma = v1.get_variable("log_std", [size], hidden.dtype, v1.zeros_initializer())
        log_sigma = tf.clip_by_value(log_sigma, float(log_sigma_min), float(log_sigma_max))
        gaussian = Gaussian(mu, log_sigma, tanh_squash, reparameterize)

        seed = tf.random.uniform((), 0, tf.int64.max, tf.int64)
        drawn = gaussian.draw(seed=seed)
        sample = tf.identity(gaussian.draw(seed=seed, reparameterize=True).sample)
        # A sample that wasn't fed is scored from its noise. Recovering the noise from the sample
        # would lose precision to rounding and tanh.
        is_fed = tf.reduce_any(tf.not_equal(sample, drawn.sample), -1, keepdims=True)
        fed = gaussian.score(tf.stop_gradient(sample))
        log_probs = tf.where(is_fed, fed.log_prob_terms, drawn.log_prob_terms)
        self._output = {"log_probs": log_probs, **_graph_output(gaussian, sample, log_probs)}


class MultiCategoricalDistribution(_FromHeadOutput, DiscreteOutputDistribution):
    """Creates a dense layer without bias for each branch, and draws from their `MultiCategorical`.

    Build it once, on a symbolic Keras tensor or in a `tf.compat.v1` graph: each construction makes
    new weights, named `dense`, `dense_1` and so on. In such a graph, feeding `sample` makes
    `sample_onehot` and `total_log_probs` follow the fed action. A masked action is never drawn,
    and its log-prob is -1e30.

    Args:
        logits: The last hidden layer, [B, F].
        act_size: The K branch sizes, which sum to N.
        action_masks: [B, N], 1 where allowed.

    Example:
        >>> hidden, masks = keras.Input((8,)), keras.Input((5,))
        >>> dist = tpd.mlagents.MultiCategoricalDistribution(hidden, [3, 2], masks)
        >>> model = keras.Model([hidden, masks], dist.sample)
        >>> model([np.zeros((1, 8)), np.array([[0, 0, 1, 1, 0]])]).numpy()
        array([[2, 0]])
    """

    def __init__(
        self, logits: TensorLike, act_size: Sequence[int], action_masks: TensorLike
    ) -> None:
        hidden, sizes = _hidden_layer(logits), _sizes(act_size)
        if _is_for_keras(hidden):
            widths = {branch_layer_name(branch): size for branch, size in enumerate(sizes)}
            head = MultiCategoricalHead(sizes, project=False)
            params = _keras_dense(hidden, widths, use_bias=False)
            self._output = head(params, action_mask=action_masks)
            return

        branches = []
        for size in sizes:
            with v1.variable_scope(None, default_name="dense"):
                branches.append(_graph_dense(hidden, size, use_bias=False))
        categorical = MultiCategorical(tf.concat(branches, -1), sizes, action_masks)
        sample = tf.identity(categorical.sample())
        scored = categorical.score(sample)
        self._output = {
            **categorical.head_outputs(scored),
            **_graph_output(categorical, sample, scored.log_prob_terms),
        }

    @property
    def sample_onehot(self) -> tf.Tensor:
        return self._output["sample_onehot"]


def branch_layer_name(branch: int) -> str:
    """The name that TensorFlow 1 gave the dense layer of a branch."""
    return f"dense_{branch}" if branch else "dense"


def _sizes(act_size: Any) -> list[int]:
    if not isinstance(act_size, Sequence | np.ndarray) or np.ndim(act_size) != 1:
        raise TypeError(f"`act_size` must be a list of sizes, such as [2]. Received: {act_size!r}.")
    if len(act_size) == 0:
        raise ValueError("`act_size` must hold at least one size, such as [2]. Received: [].")
    return [positive_int(size, f"act_size[{i}]") for i, size in enumerate(act_size)]


def _hidden_layer(logits: TensorLike) -> Any:
    is_symbolic = keras.backend.is_keras_tensor(logits)
    hidden = logits if is_symbolic else tf.convert_to_tensor(logits, dtype_hint=tf.float32)
    shape = tf.TensorShape(hidden.shape)
    if (shape.rank or 0) < 2 or shape[-1] is None:
        raise ValueError(
            f"`logits` must be the last hidden layer, [batch, F], with a known width F. "
            f"Received shape {shape}."
        )
    return hidden


def _is_for_keras(hidden: Any) -> bool:
    return keras.backend.is_keras_tensor(hidden) or tf.executing_eagerly()


def _keras_dense(hidden: Any, widths: Mapping[str, int], use_bias: bool) -> Any:
    """Concatenates the outputs of one dense layer for each name.

    The layers are in a nested model, so that two heads in one model can use the same layer names.
    """
    features = keras.Input(hidden.shape[1:], dtype=keras.backend.standardize_dtype(hidden.dtype))
    parts = [
        keras.layers.Dense(
            width,
            use_bias=use_bias,
            kernel_initializer=keras.initializers.VarianceScaling(_KERNEL_SCALE),
            name=name,
        )(features)
        for name, width in widths.items()
    ]
    return keras.Model(features, keras.ops.concatenate(parts, -1))(hidden)


def _graph_dense(hidden: tf.Tensor, width: int, use_bias: bool) -> tf.Tensor:
    initializer = v1.variance_scaling_initializer(_KERNEL_SCALE)
    kernel = v1.get_variable("kernel", [hidden.shape[-1], width], hidden.dtype, initializer)
    product = tf.matmul(hidden, kernel)
    if not use_bias:
        return product
    bias = v1.get_variable("bias", [width], hidden.dtype, v1.zeros_initializer())
    return tf.nn.bias_add(product, bias)


def _graph_output(
    distribution: Distribution, sample: tf.Tensor, log_prob_terms: tf.Tensor
) -> dict[str, tf.Tensor]:
    return {
        "sample": sample,
        "total_log_probs": tf.reduce_sum(log_prob_terms, -1, keepdims=True),
        "entropy": distribution.entropy(),
    }
