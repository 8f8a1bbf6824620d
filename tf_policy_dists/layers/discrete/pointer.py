"""The head that chooses among candidates whose number differs at each call."""

import math
from typing import Any

import tensorflow as tf

from tf_policy_dists.arguments import (
    is_input_list,
    last_size,
    leading_shape,
    named_inputs,
    shapes_of,
    with_width,
)
from tf_policy_dists.distributions.discrete.pointer import Pointer
from tf_policy_dists.distributions.math.export_ops import export_target
from tf_policy_dists.distributions.math.numerics import (
    is_finite,
    keep_where,
    with_gradient,
)
from tf_policy_dists.layers.head import PolicyHead, register_head
from tf_policy_dists.layers.sequence_mask import sequence_mask
from tf_policy_dists.specs.numbers import IMPOSSIBLE, positive_int


@register_head
class PointerHead(PolicyHead):
    """One of N candidates, or an ordered slate of k, as int64 [..., k]. N is free at each call.

    Call it as `head([query, candidates])`, on [..., F] and [..., N, E]. Candidates with fewer
    leading axes match the query's first ones: for queries [B, U, F], [B, N, E] is one list for each
    row. An axis of size 1 is shared too. The scores, which are `params` [..., N], are

        score_i = candidates_i . (query @ kernel + bias) / sqrt(E)

    `action_mask` is [..., N]. A masked candidate may hold anything, NaN too. A Keras mask on the
    candidates marks padding, whose score in `params` is -1e30. One on the query passes to the
    outputs. With fewer than k candidates allowed, the remaining places hold -1 and add 0. With
    none, `valid` is false.

    The head has no layer on the candidates, so encode them first. `act` needs a list for each row.
    As a family of `head_for_space`, it counts from the space's `start`, so that -1 becomes
    `start - 1`.

    | output | k = 1 | a slate |
    |---|---|---|
    | `log_probs` | [..., N], of every candidate | [..., k], of each place |
    | `branch_log_probs` | [..., 1] | [..., k], of each place |
    | `sample_onehot` | [..., N] | none |
    | entropy | `entropy` | `entropy_estimate` |

    `params_size` is None and `mask_size` is -1. See `PolicyHead` for the rest of the call and for
    further arguments, and `Pointer` for the maths.

    Args:
        top_k: The number of places, k.
        project: With False the head has no weights, and its one input is the scores, [..., N].

    Example:
        >>> head = tpd.PointerHead(top_k=2)
        >>> query, candidates = tf.ones([1, 8]), tf.ones([1, 3, 4])
        >>> head([query, candidates], action_mask=[[0, 0, 1]])["sample"].numpy()
        array([[ 2, -1]])
    """

    params_size: Any = None
    mask_size = -1

    def __init__(self, top_k: int = 1, project: bool = True, **kwargs: Any) -> None:
        super().__init__(project=project, **kwargs)
        self.top_k = positive_int(top_k, "top_k")
        self._list_input = "candidates" if project else "scores"
        self._candidate_width = 0

    @property
    def projection_size(self) -> int:
        return self._candidate_width

    def build(self, features_shape: Any) -> None:
        if not self.project:
            self._check_is_scores(features_shape)
            return
        query, candidates = self._two_inputs(features_shape)
        _check_shapes(query, candidates)
        self._candidate_width = candidates[-1]
        super().build(query)

    def _two_inputs(self, inputs: Any) -> Any:
        remedy = " For scores [..., N] from your own network, give the head `project=False`."
        return named_inputs(self, inputs, ("query", "candidates"), remedy)

    def _check_is_scores(self, inputs: Any) -> None:
        if is_input_list(inputs) or not len(shapes_of(inputs)):
            raise ValueError(
                "With `project=False` a PointerHead takes one tensor, the scores [..., N]. "
                f"Received: {shapes_of(inputs)}. For [query, candidates], leave `project` out."
            )

    def compute_params(self, features: Any) -> tf.Tensor:
        """The scores [..., N] for the input `[query, candidates]`, or for the given scores."""
        if self.project:
            scores, is_real = self._scores(*map(_unless_ragged, self._two_inputs(features)))
        else:
            self._check_is_scores(features)
            scores = _unless_ragged(features)
            is_real = sequence_mask(scores, scores.shape.rank)
        scores = tf.cast(scores, self.params_dtype)
        return scores if is_real is None else keep_where(is_real, scores, IMPOSSIBLE)

    def _scores(self, query: tf.Tensor, candidates: tf.Tensor) -> tuple[tf.Tensor, Any]:
        """The scores; and the candidates' Keras mask with as many axes, or None."""
        is_real = sequence_mask(candidates, candidates.shape.rank - 1)
        width = self._candidate_width
        candidates = with_width(candidates, width, "candidates", "as when the head was built")
        _check_shapes(query.shape, candidates.shape)
        while is_real is not None and is_real.shape.rank < query.shape.rank:
            is_real = tf.expand_dims(is_real, -2)
        query = super().compute_params(query) * (1 / math.sqrt(width))
        return _products(*(tf.cast(x, self.compute_dtype) for x in (query, candidates))), is_real

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Pointer:
        return Pointer(params, self.top_k, action_mask)

    def _params_output(self, params: tf.Tensor, distribution: Any) -> tf.Tensor:
        if distribution.allowed is None:
            return params
        return keep_where(distribution.allowed | is_finite(params), params, 0.0)

    def describe_actions(self) -> dict[str, Any]:
        return {"type": "MultiDiscrete", "nvec": [None] * self.top_k}

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "top_k": self.top_k}


def _unless_ragged(value: Any) -> tf.Tensor:
    if isinstance(value, tf.RaggedTensor):
        raise TypeError(
            "A PointerHead takes padded lists. Received a RaggedTensor. For a ragged `x`, give "
            "x.to_tensor(), with action_mask=tf.sequence_mask(x.row_lengths())."
        )
    return tf.convert_to_tensor(value)


def _check_shapes(query: Any, candidates: Any) -> None:
    """Raises unless these are the shapes [..., F] and [..., N, E], with first axes that match."""
    rows, lists = tuple(query[:-1]), tuple(candidates[:-2])
    has_features = len(query) >= 1 and len(candidates) >= 2 and candidates[-1]
    # Beside a batch of queries, [N, E] is as likely to be [B, E] with the list's axis forgotten.
    lacks_batch = rows and not lists
    clashes = any(len({a, b} - {None, 1}) > 1 for a, b in zip(rows, lists, strict=False))
    if not has_features or lacks_batch or clashes or len(lists) > len(rows):
        raise ValueError(
            "`candidates` must be [..., N, E], with a known width E and the leading axes of the "
            f"query, {rows}, or the first of them. Received shape {tuple(candidates)}. For a list "
            "that a row's units or steps share, give [B, N, E]; for one that all rows share, "
            "candidates[None]."
        )


def _products(query: tf.Tensor, candidates: tf.Tensor) -> tf.Tensor:
    """The dot products [..., N] of `query` [..., E] with `candidates` [..., N, E]."""
    # Queries that share a list become the rows of one matrix product. Broadcasting would copy the
    # list for each of them, in the gradient and under XLA.
    while candidates.shape.rank > 2 and candidates.shape[-3] == 1:
        candidates = tf.squeeze(candidates, candidates.shape.rank - 3)
    shared_axes = len(query.shape[:-1]) - len(candidates.shape[:-2])
    if not shared_axes:
        return tf.squeeze(_matrix_products(tf.expand_dims(query, -2), candidates), -2)
    rows = leading_shape(query)
    outer, sharing = rows[:-shared_axes], rows[-shared_axes:]
    query = tf.reshape(query, [*outer, math.prod(sharing), query.shape[-1]])
    products = _matrix_products(query, candidates)
    return tf.reshape(products, [*leading_shape(products)[:-1], *sharing, last_size(products)])


def _matrix_products(queries: tf.Tensor, candidates: tf.Tensor) -> tf.Tensor:
    """`queries` [..., M, E] times the transpose of `candidates` [..., N, E].

    A masked score gets a gradient of 0, but 0 times a NaN feature is NaN. So the gradient reads
    such features as 0.
    """

    def forward(*inputs: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        return tf.matmul(*inputs, transpose_b=True), list(inputs)

    if export_target() == "session" and queries.shape[-2] == 1 and queries.dtype == tf.float32:
        # oneDNN, which is slow for a single query, replaces the op of `tf.matmul` but not this one.
        return tf.raw_ops.BatchMatMulV3(x=queries, y=candidates, Tout=queries.dtype, adj_y=True)
    if export_target():  # An export can't store a custom gradient.
        return forward(queries, candidates)[0]
    return with_gradient(forward, _product_gradients, queries, candidates)


def _product_gradients(
    queries: tf.Tensor, candidates: tf.Tensor, upstream: tf.Tensor
) -> list[tf.Tensor]:
    weights = tf.linalg.matrix_transpose(upstream)  # XLA is faster with this layout.
    candidates = tf.identity(candidates)  # Brings them into the graph of the gradient.
    # The sums need a gradient of their own, since XLA can't differentiate their `tf.cond`.
    sums = with_gradient(_weighted_sums, _sum_gradients, candidates, weights)
    of_queries, of_candidates = tf.linalg.matrix_transpose(sums), tf.matmul(weights, queries)
    return _summed_to([of_queries, of_candidates], queries, candidates)


def _weighted_sums(candidates: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The sums [..., E, M] of `candidates` by `weights` [..., N, M], and what their gradient needs.

    Clearing the candidates doubles the time of a training step, so it is done only where needed.
    """
    plain = tf.matmul(candidates, weights, transpose_a=True)
    sums = tf.cond(
        tf.reduce_all(is_finite(plain)),
        lambda: plain,
        lambda: tf.matmul(_cleared(candidates), weights, transpose_a=True),
    )
    return sums, [candidates, weights]


def _sum_gradients(
    candidates: tf.Tensor, weights: tf.Tensor, upstream: tf.Tensor
) -> list[tf.Tensor]:
    of_candidates = tf.matmul(weights, upstream, transpose_b=True)
    of_weights = tf.matmul(_cleared(candidates), upstream)
    return _summed_to([of_candidates, of_weights], candidates, weights)


def _cleared(candidates: tf.Tensor) -> tf.Tensor:
    return keep_where(is_finite(candidates), candidates, 0.0)


def _summed_to(gradients: list[tf.Tensor], *factors: tf.Tensor) -> list[tf.Tensor]:
    """The `gradients` of a product's two factors, summed over the axes that it broadcast."""
    shapes = list(map(tf.shape, factors))
    broadcast_axes = tf.raw_ops.BroadcastGradientArgs(s0=shapes[0][:-2], s1=shapes[1][:-2])
    return [
        tf.reshape(tf.reduce_sum(gradient, axes), shape)
        for gradient, axes, shape in zip(gradients, broadcast_axes, shapes, strict=True)
    ]
