"""The unseeded draws of a SavedModel, in the ops that a server's session runs fastest.

A session has no XLA, and pays about a microsecond for each op, so these draws take few ops. They
follow the same laws, edges included, as the draws that take their noise as an argument. They
aren't written for gradients: a server takes none.
"""

import itertools
import math

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import leading_shape
from tf_policy_dists.distributions.discrete.blocks import Block, reshape_rows
from tf_policy_dists.distributions.discrete.branches import Branches, branch_layout
from tf_policy_dists.distributions.discrete.softmax import chunked, shifted_logits
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.random.runtime_noise import StatefulNoise
from tf_policy_dists.specs.numbers import IMPOSSIBLE

# `Multinomial` takes 0.1 microseconds for each branch. From this many in each row of a request, a
# batch is faster with its rows innermost, although that takes more ops.
_MANY_BRANCHES = 8
# `Multinomial` isn't vectorised. Past this width it picks a chunk, and then an action within it.
_ONE_STAGE_WIDTH = 96


def branches_draw(
    logits: tf.Tensor, sizes: tuple[int, ...], temperature: tf.Tensor | None, noise: StatefulNoise
) -> Draw:
    """An action for each branch of `logits` [..., N], in which -inf marks a masked action."""
    units = logits.shape[1:-1].num_elements()
    has_many = units is None or units * len(sizes) >= _MANY_BRANCHES
    return _draw(branch_layout(sizes, has_many), logits, temperature, noise)


def grid_draw(
    logits: tf.Tensor, sizes: tuple[int, ...], temperature: tf.Tensor | None, noise: StatefulNoise
) -> Draw:
    """`branches_draw`, but only in the cells that allow an action: most of a grid is empty."""
    cells = tf.where(tf.not_equal(tf.reduce_max(logits, -1), -math.inf))
    draw = _draw(branch_layout(sizes, True), tf.gather_nd(logits, cells), temperature, noise)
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
    layout: Branches, logits: tf.Tensor, temperature: tf.Tensor | None, noise: StatefulNoise
) -> Draw:
    parts = zip(layout.blocks, layout.cut(logits), strict=True)
    actions, terms = zip(*(_block_draw(*each, temperature, noise) for each in parts), strict=True)
    sample = layout.join_branches([tf.cast(each, tf.int64) for each in actions], logits)
    return Draw(sample, sample, layout.join_branches(terms, logits))


def _block_draw(
    block: Block, logits: tf.Tensor, temperature: tf.Tensor | None, noise: StatefulNoise
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each branch's action and its log-prob: [1, k, R] if `block` is transposed, else [Rk, 1]."""
    if temperature is not None:
        logits = shifted_logits(block, block.cap(logits), temperature)
    # Unlike `block.cap`, this also makes NaN a number, so that its branch gives an allowed action.
    ceiling = block.ceiling(logits.dtype)
    numbers = tf.where(logits <= ceiling, logits, ceiling)
    if block.is_transposed:
        action, log_prob = _transposed_draw(block, numbers, noise)
    else:
        logits, numbers = (reshape_rows(each, [block.width]) for each in (logits, numbers))
        log_probs = tf.nn.log_softmax(numbers)
        action = _draw_index(log_probs)
        log_prob = tf.gather(log_probs, action, batch_dims=1)
    # The peak is -inf in an empty branch, whose log-prob is 0; and NaN if a logit is.
    peak = block.max(logits)
    return action, tf.where(peak > -math.inf, log_prob, tf.maximum(peak, 0))


def _transposed_draw(
    block: Block, logits: tf.Tensor, noise: StatefulNoise
) -> tuple[tf.Tensor, tf.Tensor]:
    """The action is the number of CDF entries at or below a uniform times the total.

    That product never rounds up to the total, and a weight of 0 repeats an entry, so the action
    always has weight. An empty branch has a CDF of NaN, so its action is 0.
    """
    shifted = logits - block.max(logits)
    cdf = list(itertools.accumulate(tf.split(tf.exp(shifted), block.width)))
    target = noise.uniform_like(cdf[-1]) * cdf[-1]
    action = block.sum(tf.cast(tf.concat(cdf, 0) <= target, tf.int32))
    return action, block.pick(shifted, action) - tf.math.log(cdf[-1])


def _draw_index(log_probs: tf.Tensor) -> tf.Tensor:
    """Draws [M, 1] from `log_probs` [M, w]. A row of NaN gives 0."""
    width = log_probs.shape[1]
    if width > _ONE_STAGE_WIDTH:
        chunks = chunked(tf.exp(log_probs))
        chunk = _draw_index(tf.math.log(tf.reduce_sum(chunks, 2)))
        weights = reshape_rows(tf.gather(chunks, chunk, batch_dims=1), chunks.shape[2:])
        return chunk * chunks.shape[2] + _draw_index(tf.math.log(weights))
    # For a row with no finite entry, the op gives w.
    return _multinomial(log_probs) % width


def _multinomial(logits: tf.Tensor) -> tf.Tensor:
    # Its CDF is in float64. Seeds of 0 have the same meaning as in `StatefulNoise`.
    return tf.raw_ops.Multinomial(logits=logits, num_samples=1, seed=0, seed2=0)
