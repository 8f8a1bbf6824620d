"""The unseeded draws of a SavedModel, in the ops that a server's session runs fastest.

A session has no XLA. It pays about a microsecond for each op, and several times as much for one
that broadcasts or reduces a short axis. These draws follow the same laws, edges included, as the
draws that take their noise as an argument. A server takes no gradients, but a Python program that
loads the export may.
"""

import functools
import itertools
import math

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import leading_shape
from tf_policy_dists.distributions.discrete.blocks import SHORT_WIDTH, Block, reshape_rows
from tf_policy_dists.distributions.discrete.branches import branch_layout
from tf_policy_dists.distributions.discrete.softmax import chunked, shifted_logits
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.random.runtime_noise import StatefulNoise
from tf_policy_dists.specs.numbers import IMPOSSIBLE

# Branches of unequal sizes must be gathered into blocks. From this many in each row of a request,
# that is faster after a transpose.
_MANY_BRANCHES = 8
# `Multinomial` isn't vectorised. Past this width it picks a chunk, and then an action within it.
_ONE_STAGE_WIDTH = 96

# Each branch's int64 action, and its log-prob.
_Choice = tuple[tf.Tensor, tf.Tensor]


def branches_draw(
    logits: tf.Tensor, sizes: tuple[int, ...], temperature: tf.Tensor | None, noise: StatefulNoise
) -> Draw:
    """An action for each branch of `logits` [..., N], in which -inf marks a masked action."""
    return _draw(logits, sizes, logits.shape[1:-1].num_elements(), temperature, noise)


def grid_draw(
    logits: tf.Tensor, sizes: tuple[int, ...], temperature: tf.Tensor | None, noise: StatefulNoise
) -> Draw:
    """`branches_draw`, but only in the cells that allow an action: most of a grid is empty."""
    cells = tf.where(tf.not_equal(tf.reduce_max(logits, -1), -math.inf))
    draw = _draw(tf.gather_nd(logits, cells), sizes, None, temperature, noise)
    cells, shape = tf.cast(cells, tf.int32), [*leading_shape(logits), len(sizes)]
    sample, terms = (tf.scatter_nd(cells, x, shape) for x in (draw.sample, draw.log_prob_terms))
    return Draw(sample, sample, terms)


def list_draw(logits: tf.Tensor) -> Draw:
    """One item of `logits` [B, N], or -1 if all are at or below `IMPOSSIBLE`. N may be unknown."""
    # A column in front stands for "none". It outweighs masked logits, and loses to any other.
    none = np.nextafter(logits.dtype.as_numpy_dtype(IMPOSSIBLE), 0, dtype=logits.dtype.name)
    logits = tf.maximum(logits, IMPOSSIBLE)  # `Multinomial` is slower on -inf.
    logits = tf.pad(logits, [[0, 0], [1, 0]], constant_values=none)
    column = _multinomial(logits)
    sample = column - 1
    return Draw(sample, sample, tf.gather(tf.nn.log_softmax(logits), column, batch_dims=1))


def _draw(
    logits: tf.Tensor,
    sizes: tuple[int, ...],
    units: int | None,
    temperature: tf.Tensor | None,
    noise: StatefulNoise,
) -> Draw:
    """Draws each block of branches in the way that is faster for its shape.

    `units` is how many times a row of a request holds these branches, or None if that is open.
    """
    copies = math.inf if units is None else units
    layout = branch_layout(sizes, len(set(sizes)) > 1 and copies * len(sizes) >= _MANY_BRANCHES)
    choices = []
    for block, part in zip(layout.blocks, layout.cut(logits), strict=True):
        if temperature is not None:
            part = shifted_logits(block, block.cap(part), temperature)
        # Planes cost a few ops for each action, and `Multinomial` 0.1 microseconds for each branch.
        suits_planes = block.width <= SHORT_WIDTH and block.width < 2 * copies * len(block.members)
        if block.is_transposed or suits_planes:
            choices.append(_by_planes(block, part, noise))
        else:
            choices.append(_by_multinomial(block, part))
    sample, terms = (layout.join_branches(each, logits) for each in zip(*choices, strict=True))
    return Draw(sample, sample, terms)


def _by_planes(block: Block, logits: tf.Tensor, noise: StatefulNoise) -> _Choice:
    """Draws all of a block's branches at once. Plane i holds the logit of action i in each.

    The action is the first whose CDF reaches a uniform share of the total, so it always has
    weight. In an empty branch that share is 0, so the action is 0.
    """
    planes = tf.split(block.cap(logits), block.width, block.axis)
    peak = functools.reduce(tf.maximum, planes)
    zero = tf.zeros_like(peak)
    # Shifting by -inf or NaN would turn the masked logits into NaN.
    shift = _select(peak > -math.inf, peak, zero)
    shifted = [plane - shift for plane in planes]
    cdf = list(itertools.accumulate(map(tf.exp, shifted)))
    total = cdf[-1]
    # In a branch with NaN, any positive target stops the search at an allowed action.
    target = _select(tf.math.is_nan(total), tf.ones_like(peak), noise.uniform_like(peak) * total)
    passed = [each < target for each in cdf]
    chosen = shifted[0]
    for is_passed, following in zip(passed, shifted[1:], strict=False):
        chosen = _select(is_passed, following, chosen)
    log_prob = _select(tf.equal(total, 0), zero, chosen - tf.math.log(total))
    return tf.add_n([tf.cast(each, tf.int64) for each in passed]), log_prob


def _by_multinomial(block: Block, logits: tf.Tensor) -> _Choice:
    """Draws each branch by itself, in a number of ops that doesn't grow with its width."""
    # Unlike `block.cap`, this also makes NaN a number, so that its branch gives an allowed action.
    ceiling = block.ceiling(logits.dtype)
    numbers = tf.where(logits <= ceiling, logits, ceiling)
    logits, numbers = (reshape_rows(each, [block.width]) for each in (logits, numbers))
    log_probs = tf.nn.log_softmax(numbers)
    action = _draw_index(log_probs)
    log_prob = tf.gather(log_probs, action, batch_dims=1)
    # The peak is -inf in an empty branch, whose log-prob is 0; and NaN if a logit is.
    peak = block.max(logits)
    return action, _select(peak > -math.inf, log_prob, tf.maximum(peak, 0))


def _draw_index(logits: tf.Tensor) -> tf.Tensor:
    """Draws [M, 1] from `logits` [M, w], which are at most 0. A row of NaN gives 0."""
    if logits.shape[1] <= _ONE_STAGE_WIDTH:
        return _multinomial(logits) % logits.shape[1]
    # `tf.nn.softmax` would save an op, but with oneDNN it wakes other threads even for one row.
    chunks = chunked(tf.exp(logits))
    _, count, size = chunks.shape
    chunk = _multinomial(tf.math.log(tf.reduce_sum(chunks, 2))) % count
    weights = reshape_rows(tf.gather(chunks, chunk, batch_dims=1), [size])
    return chunk * size + _draw_index(tf.math.log(weights))


def _select(condition: tf.Tensor, if_true: tf.Tensor, if_false: tf.Tensor) -> tf.Tensor:
    """`tf.where` for three tensors of one shape. Not broadcasting makes it several times faster."""
    return tf.raw_ops.Select(condition=condition, x=if_true, y=if_false)


def _multinomial(logits: tf.Tensor) -> tf.Tensor:
    """Draws [M, 1] from the finite entries of `logits` [M, w].

    A row with none gives w, which `% w` turns into the first action.
    """
    # Its CDF is in float64. Seeds of 0 have the same meaning as in `StatefulNoise`.
    return tf.raw_ops.Multinomial(logits=logits, num_samples=1, seed=0, seed2=0)
