"""Faster memory layouts and gradients for a large batch whose size is known when it is traced.

This is the only module that looks at the batch size. It holds no formula: each function takes the
plain computation, and gives the same values. A batch that is small, of unknown size or eager just
runs that computation, which has fewer ops. The layouts are tuned for XLA on a CPU, which vectorises
only the innermost loop, and never fuses across a concatenation of long rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.math.numerics import with_gradient

# From this many rows, a faster memory layout repays the ops that set it up.
_MANY_ROWS = 256
# Up to this width, a dense layer's gradient and elementwise maths are faster when transposed.
NARROW = 128


def has_many_rows(tensor: tf.Tensor) -> bool:
    """Whether `tensor` [..., X] is known to have many rows."""
    return (tensor.shape[:-1].num_elements() or 0) >= _MANY_ROWS


def expects_many_rows(tensor: tf.Tensor) -> bool:
    """Like `has_many_rows`, but also for a batch of unknown size that holds grids of many cells."""
    batch, *inner = tensor.shape.as_list()[:-1] or [1]
    # An open side of a grid, or number of units or steps, counts as 16.
    return (batch or 1) * math.prod(size or 16 for size in inner) >= _MANY_ROWS


def _is_large(tensor: tf.Tensor) -> bool:
    return tf.is_symbolic_tensor(tensor) and has_many_rows(tensor)


def dense(
    plain: Callable[[], tf.Tensor],
    features: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor | None,
    rows_innermost: bool,
) -> tf.Tensor:
    """`plain()`, which is `features` [..., F] times `kernel` [F, P], plus `bias` [P].

    The product has the precision of `features`, and the result that of `kernel`. With
    `rows_innermost`, the caller is about to transpose the result. It is then computed as
    [P, rows], and the compiler drops both transposes.
    """
    (width, size), dtype = kernel.shape, kernel.dtype
    is_tall = _is_large(features) and features.shape[:-1].num_elements() >= width
    if bias is None or not (is_tall and (rows_innermost or size <= NARROW)):
        return plain()
    # XLA would fold a transpose of the kernel alone back into the product. Joining the bias to the
    # kernel first prevents that.
    kernel, bias = tf.split(tf.transpose(tf.concat([kernel, bias[None]], 0)), [width, 1], 1)
    kernel, rows = tf.cast(kernel, features.dtype), tf.reshape(features, [-1, width])
    if rows_innermost:
        result = tf.transpose(tf.cast(tf.matmul(kernel, rows, transpose_b=True), dtype) + bias)
    else:
        result = tf.cast(tf.matmul(rows, kernel, transpose_b=True), dtype) + bias[:, 0]
    return tf.reshape(result, [*features.shape[:-1], size])


def split_logits(
    split: Callable[[tf.Tensor, tf.Tensor | None], list[tf.Tensor]],
    join: Callable[[Sequence[tf.Tensor], tf.Tensor], tf.Tensor],
    masked_logits: tf.Tensor,
    logits: tf.Tensor,
    allowed: tf.Tensor | None,
) -> list[tf.Tensor]:
    """Cuts the logits into blocks, with -inf where an action is masked.

    Args:
        split: Cuts logits into blocks, and applies a mask unless that is None.
        join: The inverse of `split`, used for the gradient.
        masked_logits: `logits`, with -inf where `allowed` is false.
    """
    if not _is_large(masked_logits):
        return split(masked_logits, None)
    # Masking after the split lets the transpose of the logits cancel the one in `dense`.
    if allowed is None or allowed.shape != logits.shape:
        logits, allowed = masked_logits, None
    # Joining the blocks' gradients is faster than the scatter that would undo a gather.
    return with_gradient(
        lambda logits: (split(logits, allowed), [logits]),
        lambda like, *upstream: join(upstream, like),
        logits,
    )


def pick(
    keep_only: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    values: tf.Tensor,
    index: tf.Tensor,
    axis: int,
) -> tf.Tensor:
    """The entries of `values` at `index`, along `axis`, which is 0 or -1.

    The rows lie on the opposite axis. `keep_only(index, values)` zeroes every other entry.
    """
    rows, index_rows = (each.shape[-1 - axis] for each in (values, index))
    if not (tf.is_symbolic_tensor(values) and rows == index_rows and (rows or 0) >= _MANY_ROWS):
        return tf.reduce_sum(keep_only(index, values), axis, keepdims=True)

    def gather(values: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        count, width = index.shape.num_elements(), values.shape[axis]
        line = tf.range(count, dtype=tf.int64)
        step = tf.cast(tf.clip_by_value(tf.reshape(index, [-1]), 0, width - 1), tf.int64)
        cell = step * count + line if axis == 0 else line * width + step
        return tf.reshape(tf.gather(tf.reshape(values, [-1]), cell), index.shape), [index]

    # The gradient of `tf.gather` is sparse, and slow to add to a dense gradient.
    return with_gradient(gather, keep_only, values)


def transposes_vectors(first: tf.Tensor, *others: tf.Tensor) -> bool:
    """Whether elementwise maths on these tensors [..., A] is faster on their transposes."""
    is_narrow = first.shape[-1] <= NARROW
    return _is_large(first) and is_narrow and all(each.shape == first.shape for each in others)


def on_transposes(function: Callable[..., Any], *tensors: tf.Tensor) -> Any:
    """Calls `function` with each of `tensors` [..., A] as [A, rows], and transposes results back.

    The compiler cancels the transposes between two such calls, or between `dense` and a call.
    """
    rows = tensors[0].shape[:-1]
    results = function(*(tf.transpose(tf.reshape(x, [-1, x.shape[-1]])) for x in tensors))
    return tf.nest.map_structure(lambda x: tf.reshape(tf.transpose(x), [*rows, -1]), results)


def elementwise(
    formula: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, list[tf.Tensor]]],
    first: tf.Tensor,
    second: tf.Tensor,
) -> tf.Tensor:
    """The value of `formula(first, second)`, which returns a value and its two derivatives.

    A large batch uses those derivatives as its gradient, in place of automatic differentiation.
    """
    is_transposed = tf.is_symbolic_tensor(first) and (first.shape[-1] or 0) >= _MANY_ROWS
    has_one_shape = first.shape.is_fully_defined() and first.shape == second.shape
    if not (has_one_shape and (is_transposed or _is_large(first))):
        return formula(first, second)[0]

    def forward(first: tf.Tensor, second: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        arguments = (first, second) if is_transposed else _unfused(first, second, [-1])
        value, derivatives = formula(*arguments)
        return tf.reshape(value, first.shape), derivatives

    return with_gradient(forward, _chain_rule, first, second)


def sums_over(
    terms: Callable[..., list[tf.Tensor]], constants: Sequence[Sequence[float]], *like: tf.Tensor
) -> list[tf.Tensor]:
    """The sum of each of `terms(a, b, ...)` over `zip(*constants)`. They broadcast like `like`.

    XLA fuses a large batch's separate calls into one loop. Any other batch gets one call, with the
    constants on a new first axis, which is a fraction of the ops to trace and to run.
    """
    ranks = [x.shape.rank for x in like]
    if None in ranks or any((x.shape.num_elements() or 0) >= _MANY_ROWS for x in like):
        return [sum(rest, first) for first, *rest in zip(*map(terms, *constants), strict=True)]
    columns = (np.reshape(values, [-1] + [1] * max(ranks)) for values in constants)
    return [tf.reduce_sum(x, 0) for x in terms(*columns)]


def _chain_rule(of_first: tf.Tensor, of_second: tf.Tensor, upstream: tf.Tensor) -> list[tf.Tensor]:
    return [upstream * each for each in _unfused(of_first, of_second, tf.shape(upstream))]


def _unfused(first: tf.Tensor, second: tf.Tensor, shape: Any) -> list[tf.Tensor]:
    """Both tensors in `shape`, stored in memory by a concatenation.

    XLA vectorises a formula poorly if it fuses it with the slicing or joining of parameters.
    """
    joined = tf.concat([tf.reshape(first, [1, -1]), tf.reshape(second, [1, -1])], 1)
    return [tf.reshape(half, shape) for half in tf.unstack(tf.reshape(joined, [2, -1]))]
