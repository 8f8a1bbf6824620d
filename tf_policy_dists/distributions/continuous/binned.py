"""Real actions, chosen among equal intervals of each dimension."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    parameter_vector,
    static_bounds,
    uncast_tensor,
)
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.discrete.categorical import MultiCategorical
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import clamp
from tf_policy_dists.distributions.off_bounds import onto_ends
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.specs.numbers import positive_int


class BinGrid:
    """The bins of A dimensions, with edges and centres rounded to `dtype`.

    It raises unless every rounded centre lies in its own bin.

    Attributes:
        counts: The number of logits of each dimension.
        used: [A], how many of those stand for a bin: all, or 1 if the bounds are equal.
        low, high: Float64 [A].
        inner_edges: [A, most bins - 1], padded with infinity.
        centres: [A, most bins], padded with the dimension's last centre.
    """

    def __init__(self, size: int, bins: Any, low: TensorLike, high: TensorLike, dtype: str) -> None:
        self.counts = _bin_counts(bins, size)
        self.low, self.high = static_bounds(low, high, size)
        if np.abs([self.low, self.high]).max() > np.finfo(dtype).max:
            raise ValueError(
                f"Bins need `low` and `high` that are finite in {dtype}. Received: low={low}, "
                f"high={high}. Use a mixture of Gaussians for a dimension with an open side."
            )
        self.used = np.where(self.low < self.high, self.counts, 1)
        used, index = self.used[:, None], np.arange(self.used.max())

        def above_low(widths: np.ndarray) -> np.ndarray:
            """The values that lie this many bins' widths above `low`."""
            # Unlike low + widths * width, this gives exactly 0 in the middle of symmetric bounds.
            weighted = self.low[:, None] * (used - widths) + self.high[:, None] * widths
            return (weighted / used).astype(dtype)

        self.centres = above_low(np.minimum(index, used - 1) + 0.5)
        lower_edges = above_low(np.minimum(index, used))
        self.inner_edges = np.where(index < used, lower_edges, np.inf)[:, 1:]
        starts = np.column_stack([self.low.astype(dtype), self.inner_edges])
        ends = np.column_stack([self.inner_edges, np.full(size, np.inf)])
        holds_its_centre = (starts <= self.centres) & (self.centres < ends)
        is_too_narrow = (~holds_its_centre & (index < used)).any(1)
        if is_too_narrow.any():
            where = int(is_too_narrow.argmax())
            raise ValueError(
                f"`bins` must be wide enough for {dtype} to tell them apart. Received in dimension "
                f"{where}: {self.counts[where]} bins from {self.low[where]} to {self.high[where]}. "
                'Use fewer bins, actions centred on 0, or dtype="float64".'
            )


def _is_list(bins: Any) -> bool:
    return np.iterable(bins) and not isinstance(bins, str)


def _bin_counts(bins: Any, size: int) -> tuple[int, ...]:
    if not _is_list(bins):
        return (positive_int(bins, "bins"),) * size
    if len(bins) != size:
        raise ValueError(
            f"`bins` must be one integer, or {size} (one per dimension). Received: {bins}."
        )
    return tuple(positive_int(count, f"bins[{i}]") for i, count in enumerate(bins))


class Binned(Distribution):
    """Independent real dimensions, each the centre of one of `bins` equal intervals.

    An action is float [..., A], and its `raw_sample` is the bins' indices, int64 [..., A]. `score`
    gives any real action the mass of its bin, which is not a density. A bin holds its lower edge,
    and the last one also holds `high`; edges and actions are first rounded to the dtype of
    `logits`. An action past a bound, or NaN, is impossible, with the index -1. Entropy and KL are
    those of the indices. Logits of -inf or NaN, and greedy ties, are as for `MultiCategorical`.

    Args:
        logits: [..., N], the dimensions' logits side by side, each from `low` to `high`.
        bins: The number of bins of every dimension, or a list with one for each. They sum to N.
        low, high: Finite numbers, or arrays [A]. Equal bounds fix the dimension, which then uses
            only its first logit, and adds 0 to log-prob, entropy and KL.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.

    Attributes:
        choice: The `MultiCategorical` over the indices, with a branch for each dimension.

    Example:
        >>> dist = tpd.Binned(tf.math.log([0.1, 0.2, 0.3, 0.4]), bins=4, low=0.0, high=8.0)
        >>> print(f"{dist.deterministic_sample()[0]:.1f}, {tf.exp(dist.log_prob([2.5])):.1f}")
        7.0, 0.2
    """

    def __init__(
        self,
        logits: TensorLike,
        bins: int | Sequence[int],
        low: TensorLike,
        high: TensorLike,
        validate_args: bool = False,
    ) -> None:
        self.params = logits = parameter_vector(logits, "logits")
        width = logits.shape[-1]
        self.size = int(np.size(bins)) if _is_list(bins) else width // positive_int(bins, "bins")
        if sum(_bin_counts(bins, self.size)) != width:
            raise ValueError(
                "`logits` must have an entry for each bin of each dimension. Received shape "
                f"{logits.shape} for bins={bins}."
            )
        self._grid = grid = BinGrid(self.size, bins, low, high, logits.dtype.name)
        is_bin = None
        if (grid.used < grid.counts).any():
            # A fixed dimension has one bin, so its other logits are masked.
            dimensions = zip(grid.counts, grid.used, strict=True)
            is_bin = np.concatenate([np.arange(count) < used for count, used in dimensions])
        self.choice = MultiCategorical(logits, grid.counts, is_bin)
        if validate_args:
            self.assert_valid()

    def leaves(self) -> list[Distribution]:
        """The `choice`, whose actions are `raw_sample`. So SAC trains the bins as branches."""
        return [self.choice]

    def _at_centres(self, draw: Draw) -> Draw:
        """A draw of `choice`, whose indices are in range, with their centres as its sample."""
        centres = self._grid.centres
        cells = draw.sample + np.arange(self.size) * centres.shape[1]
        return draw._replace(sample=tf.gather(centres.ravel(), cells))

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        return self._at_centres(self.choice.draw(seed=noise))

    def deterministic_draw(self) -> Draw:
        """The centre of each dimension's likeliest bin, with its log-prob."""
        return self._at_centres(self.choice.deterministic_draw())

    def score_raw(self, raw_sample: TensorLike) -> Draw:
        draw = self.choice.score(raw_sample)
        return self._at_centres(draw._replace(sample=clamp(draw.sample, 0, self._grid.used - 1)))

    def score(self, action: TensorLike) -> Draw:
        given, dtype = uncast_tensor(action, self.params.dtype), self.params.dtype
        action, grid = self.as_action(given, self.size), self._grid
        # Float32 data holds a bound such as 0.1 only as rounded, also for a float64 distribution.
        precision = tf.float32 if given.dtype == tf.float32 else dtype
        low, high = (tf.cast(x.astype(precision.name), dtype) for x in (grid.low, grid.high))
        # Counting edges is exact. Dividing by the width of a bin could round across an edge.
        index = tf.reduce_sum(tf.cast(tf.expand_dims(action, -1) >= grid.inner_edges, tf.int32), -1)
        index = tf.where((action >= low) & (action <= high), index, -1)
        return self.choice.score(index)._replace(sample=action)

    def off_bounds(self, action: TensorLike) -> tf.Tensor:
        return onto_ends(self.as_action(action, self.size), self._grid.low, self._grid.high)

    def entropy(self) -> tf.Tensor:
        """The entropy of the bins' indices, [...]: from 0 to log(bins) for each dimension."""
        return self.choice.entropy()

    def check_comparable(self, other: Self) -> None:
        ours, theirs = self._grid, other._grid
        if ours.counts != theirs.counts or not np.array_equal(ours.centres, theirs.centres):
            raise ValueError(
                "KL needs the same `bins`, `low` and `high` on both sides. Received "
                f"{list(ours.counts)} bins from {ours.low} to {ours.high}, and "
                f"{list(theirs.counts)} from {theirs.low} to {theirs.high}."
            )

    def kl_formula(self, other: Self) -> tf.Tensor:
        return self.choice.kl(other.choice)

    def valid_terms(self) -> tf.Tensor:
        return self.choice.valid_terms()

    def mean(self) -> tf.Tensor:
        """The mean centre, [..., A]. It may lie between the modes, so don't act on it."""
        return self.choice.mean() * self._widths() + self._grid.centres[:, 0]

    def variance(self) -> tf.Tensor:
        """The variance of the centre, [..., A]."""
        return self.choice.variance() * self._widths() ** 2

    def _widths(self) -> np.ndarray:
        return (self._grid.high - self._grid.low) / self._grid.used
