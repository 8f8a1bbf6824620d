"""One action made of an independent action for each of many units."""

from collections.abc import Callable
from typing import Any, Self

import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    checked_when_run,
    last_size,
    leading_shape,
    merge_last_axes,
    rows_of,
    uncast_tensor,
)
from tf_policy_dists.distributions.base import Distribution, comparable, valid_by_term
from tf_policy_dists.distributions.draw import (
    Draw,
    checked_draw,
    exact_entropy,
    greedy_draw,
    own_outputs,
    scored_draw,
)
from tf_policy_dists.distributions.math.rows import select_rows
from tf_policy_dists.distributions.random.noise import Noise, Seed, as_noise
from tf_policy_dists.masks.tensors import TENSORS
from tf_policy_dists.specs.nesting import map_like
from tf_policy_dists.specs.numbers import positive_int


class PerUnit(Distribution):
    """An independent action for each of U units, grid cells or future steps, as one action.

    `inner` has the leading shape [..., U], and this distribution has [...]. Log-probs, entropy and
    KL are sums over the units that are present, and a row is valid if all of those are. An action
    keeps the unit axes, as in [..., U, K]. An absent unit takes its greedy action, and whatever a
    scored action holds for it, even NaN, is ignored. With no unit present, every sum is 0.

    `params` is [..., U * P] and `log_prob_terms` [..., U * D]: those of `inner`, unit after unit.

    Args:
        inner: Any distribution. Its parameters should be finite for absent units too, or their
            gradient there is NaN. `PerUnitHead` sees to that.
        unit_axes: How many of the last leading axes run over units: 2 for a grid.
        present: [..., U], True or 1 for the units that count. By default all do.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.

    Example:
        >>> dist = tpd.PerUnit(tpd.MultiCategorical(tf.zeros([3, 2])), present=[1, 0, 1])
        >>> print(f"{tf.exp(dist.log_prob([[0], [-1], [1]])):.2f}")
        0.25
    """

    def __init__(
        self,
        inner: Distribution,
        unit_axes: int = 1,
        present: TensorLike = None,
        validate_args: bool = False,
    ) -> None:
        if not isinstance(inner, Distribution):
            raise TypeError(
                f"`inner` must be a distribution, such as Gaussian. Received: {inner!r}. "
                "For several, use a Composite."
            )
        self.inner, self.unit_axes = inner, positive_int(unit_axes, "unit_axes")
        check_unit_axes(inner.params, self.unit_axes, "The parameters of `inner`")
        self.present = None if present is None else presence(present, inner.params, unit_axes)
        self.params = merge_last_axes(inner.params, self.unit_axes + 1)
        self.reparameterize = inner.reparameterize
        self.has_density, self.has_mass = inner.has_density, inner.has_mass
        self.has_exact_entropy = inner.has_exact_entropy
        self.has_pathwise_draw = inner.has_pathwise_draw
        if validate_args:
            self.assert_valid()

    def _around(self, inner: Distribution) -> "PerUnit":
        return PerUnit(inner, self.unit_axes, self.present)

    def _if_present(self, values: tf.Tensor, member_rank: int, otherwise: Any = 0) -> tf.Tensor:
        """`values` [..., U, *member], with `otherwise` for the absent units."""
        if self.present is None:
            return values
        present = self.present[(..., *[None] * member_rank)]
        return tf.where(present, values, tf.cast(otherwise, values.dtype))

    def _total(self, per_unit: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self._if_present(per_unit, 0), list(range(-self.unit_axes, 0)))

    def _member_rank(self, tensor: tf.Tensor) -> int:
        """How many axes follow the unit axes in one of the tensors that `inner` gives."""
        return tensor.shape.rank - (self.inner.params.shape.rank - 1)

    def _joined(self, draw: Draw) -> Draw:
        return draw._replace(log_prob_terms=self._flat(self._if_present(draw.log_prob_terms, 1)))

    def _flat(self, terms: tf.Tensor) -> tf.Tensor:
        """`terms` [..., U, D] as [..., U * D]."""
        # Against the parameters of a single unit, a mask for several would have broadcast.
        terms = self._with_every_unit(terms, 1, "`action_mask` and `present`")
        return merge_last_axes(terms, self.unit_axes + 1)

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        noise, inner = noise.for_items(self.params), self.inner
        if self.present is None:
            return self._joined(inner.draw(seed=noise, reparameterize=pathwise))
        if pathwise == inner.reparameterize:
            return self._joined(inner._draw_or_greedy(noise, ~self.present))
        drawn = inner.draw(seed=noise, reparameterize=pathwise)
        return self._joined(select_rows(self.present, drawn, greedy_draw(inner)))

    def _draw_or_greedy(self, noise: Noise, greedy_rows: tf.Tensor) -> Draw:
        if self.present is not None:
            new_axes = self.present.shape.rank - greedy_rows.shape.rank
            greedy_rows = greedy_rows[(..., *[None] * new_axes)] | ~self.present
        return self._joined(self.inner._draw_or_greedy(noise.for_items(self.params), greedy_rows))

    def deterministic_draw(self) -> Draw:
        return self._joined(greedy_draw(self.inner))

    def score(self, action: Any) -> Draw:
        """Scores an action for every unit. Unlike the leading axes, unit axes don't broadcast."""
        action = self._read(action, greedy_draw(self.inner).sample, "action")
        return self._joined(scored_draw(self.inner, action))

    def score_raw(self, raw_sample: Any) -> Draw:
        raw_sample = self._read(raw_sample, greedy_draw(self.inner).raw_sample, "raw_sample")
        return self._joined(checked_draw(self.inner.score_raw(raw_sample), self.inner, "score_raw"))

    def _read(self, action: Any, greedy: Any, name: str) -> Any:
        """Checks the unit axes of `action`, and gives each absent unit its `greedy` action."""

        def read(part: Any, greedy: tf.Tensor) -> tf.Tensor:
            part, rank = uncast_tensor(part, greedy.dtype), self._member_rank(greedy)
            part = self._with_every_unit(part, rank, f"`{name}`")
            part = rows_of(part, self.params, name, rank + self.unit_axes)
            if self.present is None:
                return part
            if not part.shape[part.shape.rank - rank :].is_compatible_with(
                greedy.shape[greedy.shape.rank - rank :]
            ):
                return self._if_present(part, rank)  # One-hots, or a mistake that `inner` names.
            if greedy.dtype.is_floating and not part.dtype.is_floating:
                part = tf.cast(part, greedy.dtype)
            return self._if_present(part, rank, tf.stop_gradient(greedy))

        return map_like(read, action, greedy, name)

    def _with_every_unit(self, tensor: tf.Tensor, member_rank: int, name: str) -> tf.Tensor:
        return with_units_of(tensor, self.inner.params, name, self.unit_axes, member_rank)

    def off_bounds(self, action: Any) -> Any:
        return self.inner.off_bounds(self._read(action, greedy_draw(self.inner).sample, "action"))

    def entropy(self) -> tf.Tensor:
        return self._total(exact_entropy(self.inner))

    def estimate_entropy(self, seed: Seed = None) -> tf.Tensor:
        return self._total(self.inner.estimate_entropy(as_noise(seed).for_items(self.params)))

    def check_comparable(self, other: Self) -> None:
        if self.unit_axes != other.unit_axes:
            raise ValueError(
                f"KL needs the same `unit_axes` in both distributions. Received: {self.unit_axes} "
                f"and {other.unit_axes}."
            )

    def _divergence(self, other: Self, of_units: Callable[[Distribution], tf.Tensor]) -> tf.Tensor:
        """Sums a KL over the units that are present on both sides."""
        like = self._with_every_unit(other.inner.params, 1, "`other`")
        with tf.control_dependencies([like]):
            return self._total(other._if_present(of_units(other.inner), 0))

    def kl_formula(self, other: Self) -> tf.Tensor:
        return self._divergence(other, self.inner.kl)

    def estimate_kl(self, other: Distribution, seed: Seed = None) -> tf.Tensor:
        noise = as_noise(seed).for_items(self.params)
        return self._divergence(comparable(self, other), lambda q: self.inner.estimate_kl(q, noise))

    def valid_terms(self) -> tf.Tensor:
        valid = valid_by_term(self.inner)
        if self.present is not None:
            valid |= ~self.present[..., None]
        return self._flat(valid)

    def head_outputs(self, draw: Draw) -> dict[str, Any]:
        """The outputs of `inner`, which are 0 for an absent unit, and `unit_log_probs`."""
        units = leading_shape(self.inner.params)[-self.unit_axes :]
        shape = [
            *leading_shape(draw.log_prob_terms),
            *units,
            last_size(valid_by_term(self.inner)),
        ]
        draw = draw._replace(log_prob_terms=tf.reshape(draw.log_prob_terms, shape))
        outputs = own_outputs(self.inner, draw)
        # A composite's parts have one log-prob and one entropy for each row.
        totals = {key: outputs.pop(key) for key in list(outputs) if key.startswith("part_")}
        return {
            **tf.nest.map_structure(lambda x: self._if_present(x, self._member_rank(x)), outputs),
            **tf.nest.map_structure(self._total, totals),
            "unit_log_probs": draw.log_prob,
        }

    def diagnostics(self, raw_sample: Any) -> dict[str, tf.Tensor]:
        """Those of `inner`, as means over the units that are present."""
        count = tf.maximum(self._total(tf.ones(leading_shape(self.inner.params))), 1)
        axes = list(range(self.params.shape.rank - 1, self.inner.params.shape.rank - 1))

        def mean(values: tf.Tensor) -> tf.Tensor:
            rank = self._member_rank(values)
            total = tf.reduce_sum(self._if_present(values, rank), axes)
            return total / tf.cast(count, total.dtype)[(..., *[None] * rank)]

        return tf.nest.map_structure(mean, self.inner.diagnostics(raw_sample))

    def leaves(self) -> list[Distribution]:
        return list(map(self._around, self.inner.leaves()))

    def to_deterministic(self) -> "PerUnit":
        """The `PerUnit` of the `Deterministic` form of `inner`."""
        return self._around(self.inner.to_deterministic())

    def mean(self) -> Any:
        return self.inner.mean()

    def variance(self) -> Any:
        return self.inner.variance()

    def to_tfp(self) -> Any:
        """An `Independent` over the unit axes. It exists only without `present`."""
        if self.present is not None:
            raise NotImplementedError(
                "TensorFlow Probability's Independent has no absent units. Use `inner.to_tfp()`."
            )
        import tensorflow_probability as tfp

        return tfp.distributions.Independent(self.inner.to_tfp(), self.unit_axes)


def check_unit_axes(tensor: tf.Tensor, unit_axes: int, name: str) -> None:
    """Raises unless `tensor` [..., U, X] has room for this many unit axes."""
    if (tensor.shape.rank or 0) <= unit_axes:
        raise ValueError(
            f"{name} must have {unit_axes} unit axes before the last, as in [batch, units, width]. "
            f"Received shape {tensor.shape}."
        )


def with_units_of(
    tensor: tf.Tensor, like: tf.Tensor, name: str, unit_axes: int, member_rank: int
) -> tf.Tensor:
    """Returns `tensor` [..., U, *member], or raises unless its U is that of `like` [..., U, X]."""
    end = tensor.shape.rank - member_rank
    own, wanted = slice(max(end - unit_axes, 0), max(end, 0)), slice(-1 - unit_axes, -1)
    message = (
        f"{name} must have an entry for each unit of {like.shape[wanted]}, before the "
        f"{member_rank} axes of one unit's own. Received {tensor.shape[own]} there."
    )
    if not tensor.shape[own].is_compatible_with(like.shape[wanted]):
        raise ValueError(message)
    if like.shape[wanted].is_fully_defined() and tensor.shape[own].is_fully_defined():
        return tensor
    is_same = tf.reduce_all(tf.equal(tf.shape(tensor)[own], tf.shape(like)[wanted]))
    return checked_when_run(tensor, is_same, message, "give_an_entry_for_each_unit")


def with_clear_rows(
    tensor: tf.Tensor, like: tf.Tensor, name: str, unit_axes: int, member_rank: int
) -> tf.Tensor:
    """Returns `tensor` [..., U, *member], unless it could be read along time: see `rows_of`.

    For `like` [B, T, U, X], that is [B, U, *member] with B = T.
    """
    if not unit_axes + member_rank < tensor.shape.rank < like.shape.rank - 1 + member_rank:
        return tensor
    return rows_of(tensor, merge_last_axes(like, unit_axes + 1), name, unit_axes + member_rank)


def presence(present: TensorLike, like: tf.Tensor, unit_axes: int) -> tf.Tensor:
    """`present` as bool, with every leading axis of `like` [..., U, X]. A row's may have size 1."""
    present = tf.convert_to_tensor(present)
    rank = like.shape.rank - 1
    if present.dtype == tf.string or not 0 < (present.shape.rank or 0) <= rank:
        raise ValueError(
            f"`present` must hold one bool for each unit, in shape {like.shape[:-1]}. Received "
            f"{present.dtype.name} of shape {present.shape}."
        )
    present = with_clear_rows(present, like, "present", unit_axes, member_rank=0)
    present = rows_of(TENSORS.allowed(present), like, "present", member_rank=0)
    # One flag may stand for all units, but several flags mustn't multiply a single unit.
    present &= tf.ones(leading_shape(like)[-unit_axes:], tf.bool)
    present = with_units_of(present, like, "`present`", unit_axes, 0)
    return present[(None,) * (rank - present.shape.rank)]
