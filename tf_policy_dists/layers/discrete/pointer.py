"""The head that chooses among candidates whose number differs at each call."""

import math
from typing import Any

import tensorflow as tf

from tf_policy_dists.arguments import last_size, leading_shape, with_width
from tf_policy_dists.distributions.discrete.pointer import Pointer
from tf_policy_dists.distributions.math.numerics import is_finite, keep_where, with_gradient
from tf_policy_dists.layers.head import PolicyHead, register_head
from tf_policy_dists.layers.sequence_mask import sequence_mask
from tf_policy_dists.layers.several_inputs import is_input_list, named_inputs, shapes_of
from tf_policy_dists.specs.numbers import IMPOSSIBLE, positive_int


@register_head
class PointerHead(PolicyHead):
    """One of N candidates, or an ordered slate of k, as int64 [..., k]. N is free at each call.

    Call it as `head([query, candidates])`, on [..., F] and [..., N, E]. A leading axis of the
    candidates may be 1, for a list that rows share. The scores, which are `params` [..., N], are

        score_i = candidates_i . (query @ kernel + bias) / sqrt(E)

    `action_mask` is [..., N]. A masked candidate may hold anything, NaN too. A Keras mask on the
    candidates marks padding, whose score in `params` is -1e30. One on the query passes to the
    outputs. With fewer than k candidates allowed, the remaining places hold -1 and add 0. With
    none, `valid` is false.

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
        self._candidate_width: Any = None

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
            query, candidates = map(_dense, self._two_inputs(features))
            scores = self._scores(query, candidates)
            is_real = sequence_mask(candidates, scores.shape.rank)
        else:
            self._check_is_scores(features)
            scores = _dense(features)
            is_real = sequence_mask(scores, scores.shape.rank)
        scores = tf.cast(scores, self.params_dtype)
        return scores if is_real is None else keep_where(is_real, scores, IMPOSSIBLE)

    def _scores(self, query: tf.Tensor, candidates: tf.Tensor) -> tf.Tensor:
        width = self._candidate_width
        candidates = with_width(candidates, width, "candidates", "as when the head was built")
        _check_shapes(query.shape, candidates.shape)
        query = super().compute_params(query) * (1 / math.sqrt(width))
        return _products(*(tf.cast(x, self.compute_dtype) for x in (query, candidates)))

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> Pointer:
        return Pointer(params, self.top_k, action_mask)

    def _params_output(self, params: tf.Tensor, distribution: Any) -> tf.Tensor:
        return distribution._finite_where_masked()

    def describe_actions(self) -> dict[str, Any]:
        return {"type": "MultiDiscrete", "nvec": [None] * self.top_k}

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "top_k": self.top_k}


def _dense(value: Any) -> tf.Tensor:
    if isinstance(value, tf.RaggedTensor):
        raise TypeError(
            "A PointerHead takes padded lists. Received a RaggedTensor. For a ragged `x`, give "
            "x.to_tensor(), with action_mask=tf.sequence_mask(x.row_lengths())."
        )
    return tf.convert_to_tensor(value)


def _check_shapes(query: Any, candidates: Any) -> None:
    """Raises unless these are the shapes [..., F] and [..., N, E], with rows that broadcast."""
    fits = len(candidates) == len(query) + 1 > 1 and bool(candidates[-1])
    pairs = zip(query[:-1], candidates[:-2], strict=False)
    if not fits or any(len(set(pair) - {None, 1}) > 1 for pair in pairs):
        raise ValueError(
            "`candidates` must be [..., N, E], with a known width E and the leading axes of the "
            f"query, {tuple(query[:-1])}. Received shape {tuple(candidates)}. For a list that rows "
            "share, give that axis the size 1, as in candidates[None] or candidates[:, None]."
        )


def _products(query: tf.Tensor, candidates: tf.Tensor) -> tf.Tensor:
    """The dot products [..., N] of `query` [..., E] with `candidates` [..., N, E]."""
    # The last leading axes along which the list is shared become the rows of one matrix product.
    # Broadcasting along them would copy the list for each row, in the gradient and under XLA.
    own = rank = query.shape.rank - 1
    while own and candidates.shape[own - 1] == 1:
        own -= 1
    if own == rank:
        return tf.squeeze(_matrix_products(tf.expand_dims(query, -2), candidates), -2)
    rows = leading_shape(query)
    query = tf.reshape(query, [*rows[:own], math.prod(rows[own:]), query.shape[-1]])
    products = _matrix_products(query, tf.squeeze(candidates, list(range(own, rank))))
    return tf.reshape(products, [*leading_shape(products)[:own], *rows[own:], last_size(products)])


def _matrix_products(queries: tf.Tensor, candidates: tf.Tensor) -> tf.Tensor:
    """`queries` [..., M, E] times the transpose of `candidates` [..., N, E].

    A masked score gets a gradient of 0, but 0 times a NaN feature is NaN. Clearing such features
    takes a copy of the candidates, so only a gradient that isn't finite is computed again that way.
    """

    def forward(*inputs: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        return tf.matmul(*inputs, transpose_b=True), list(inputs)

    return with_gradient(forward, _product_gradients, queries, candidates)


def _product_gradients(
    queries: tf.Tensor, candidates: tf.Tensor, upstream: tf.Tensor
) -> list[tf.Tensor]:
    # XLA multiplies by columns. Given rows, it would compute `upstream` again for the branch.
    columns = tf.linalg.matrix_transpose(upstream)

    def through(features: tf.Tensor) -> tf.Tensor:
        return tf.matmul(features, columns, transpose_a=True)

    plain = through(candidates)
    of_queries = tf.cond(
        tf.reduce_all(is_finite(plain)),
        lambda: plain,
        lambda: through(keep_where(is_finite(candidates), candidates, 0.0)),
    )
    gradients = tf.linalg.matrix_transpose(of_queries), tf.matmul(columns, queries)
    shapes = tf.shape(queries), tf.shape(candidates)
    broadcast_axes = tf.raw_ops.BroadcastGradientArgs(s0=shapes[0][:-2], s1=shapes[1][:-2])
    return [
        tf.reshape(tf.reduce_sum(gradient, axes), shape)
        for gradient, axes, shape in zip(gradients, broadcast_axes, shapes, strict=True)
    ]
