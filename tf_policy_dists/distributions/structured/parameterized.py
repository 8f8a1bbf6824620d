"""A discrete choice among alternatives, each of which has its own action space."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import check_member_shape
from tf_policy_dists.distributions.base import Distribution, valid_by_term
from tf_policy_dists.distributions.discrete.categorical import MultiCategorical
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import choose, is_finite
from tf_policy_dists.distributions.math.rows import join_parts
from tf_policy_dists.distributions.structured.composite import Composite
from tf_policy_dists.distributions.structured.reshaped import Reshaped
from tf_policy_dists.specs.action_spaces import ArraySpace
from tf_policy_dists.specs.nesting import map_like
from tf_policy_dists.specs.numbers import IMPOSSIBLE

# An unchosen alternative's action counts as 0 from this size on, because dividing it by a tiny
# sigma could overflow float32.
_HUGE = 1e20


class Parameterized(Composite):
    """A choice i, and the action a_i of the chosen alternative: Gymnasium's `OneOf`.

        log p(i, a) = log p(i) + log p_i(a_i)
        H = H(choice) + sum_i p(i) H_i
        KL = KL(choice) + sum_i p(i) KL_i

    An action is `(index, (a_0, a_1, ...))`, with an int64 index [...] and an entry for every
    alternative, so that rows which chose differently share a batch. Only the chosen entry counts:
    the others add 0 to the log-prob and get no gradient from it, even if they hold NaN. The greedy
    action is the likeliest index, with each alternative's greedy action. A row is invalid if the
    choice is, or any alternative that it can select. A wholly masked choice gives index 0, and 0
    for the log-prob, entropy and KL.

    Args:
        choice: A distribution with one branch, such as `MultiCategorical` or `EpsilonGreedy`.
        alternatives: One distribution, or dict or tuple of them, for each of its actions.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.

    Example:
        >>> kick, turn = tpd.Gaussian([0.0, 0.0], 0.0), tpd.MultiCategorical([0.0, 0.0, 0.0])
        >>> dist = tpd.Parameterized(tpd.MultiCategorical([0.0, 0.0]), [kick, turn])
        >>> print(f"{tf.exp(dist.log_prob((1, ([9.0, 9.0], [2])))):.4f}")
        0.1667
    """

    def __init__(
        self, choice: Distribution, alternatives: Sequence[Any], validate_args: bool = False
    ) -> None:
        check_alternatives(alternatives, choice)
        self.choice = choice
        self._all_alternatives = Composite(alternatives)
        self.alternatives: tuple[Distribution, ...] = self._all_alternatives.parts
        index = ArraySpace({"type": "Discrete", "n": len(alternatives)})
        super().__init__((Reshaped(choice, index), self._all_alternatives), validate_args)

    @classmethod
    def _from_parts(cls, parts: Any, **options: Any) -> Self:
        return cls(*parts, **options)

    def _choice_log_probs(self) -> list[tf.Tensor]:
        log_probs = self.choice.log_probs()  # type: ignore[attr-defined]
        return tf.unstack(choose(~valid_by_term(self.choice), IMPOSSIBLE, log_probs), axis=-1)

    def _join_draws(self, draws: Sequence[Draw]) -> Draw:
        index, actions = draws
        counts = self._all_alternatives._term_counts
        owners = np.repeat(np.arange(len(self.alternatives)), counts)
        unused = tf.not_equal(index.sample[..., None], owners) | ~valid_by_term(self.choice)
        terms = actions.log_prob_terms
        # NaN parameters show in the log-prob, whichever alternative the row chose.
        has_nan_params = ~self.valid_terms()[..., 1:] & tf.not_equal(terms, terms)
        terms = choose(unused & ~has_nan_params, 0.0, terms)
        return super()._join_draws([index, actions._replace(log_prob_terms=terms)])

    def score(self, action: Any) -> Draw:
        """Scores `(index, one action for each alternative)`."""
        index, actions = self._nesting.unpack(action, "action")
        chosen = self._parts[0].score(index)
        actions = self._clean_unused(
            actions, self._all_alternatives.deterministic_sample(), chosen, "action"
        )
        return self._join_draws([chosen, self._all_alternatives.score(actions)])

    def score_raw(self, raw_sample: Any) -> Draw:
        index, raws = self._nesting.unpack(raw_sample, "raw_sample")
        chosen = self._parts[0].score_raw(index)
        like = self._all_alternatives.deterministic_draw().raw_sample
        raws = self._clean_unused(raws, like, chosen, "raw_sample")
        return self._join_draws([chosen, self._all_alternatives.score_raw(raws)])

    def _clean_unused(self, values: Any, like: Any, chosen: Draw, name: str) -> list[Any]:
        """Zeroes NaN or huge values of unchosen alternatives, which would make gradients NaN."""
        count, rows = len(like), self.params.shape.rank - 1
        if not isinstance(values, list | tuple) or len(values) != count:
            raise ValueError(
                f"`{name}` must be (index, (an entry for each of the {count} alternatives)), so "
                f"that rows which chose differently share a batch. Received {values!r} after the "
                "index. Fill the entries that weren't chosen with anything of their shape."
            )

        def clean(used: tf.Tensor, value: Any, example: tf.Tensor) -> Any:
            if not example.dtype.is_floating:
                return value
            value = tf.cast(tf.convert_to_tensor(value, dtype_hint=example.dtype), example.dtype)
            check_member_shape(value, tuple(example.shape[rows:]), self.params, name)
            used = used[(..., *[None] * (example.shape.rank - rows))]
            is_harmless = tf.abs(tf.cast(value, self.params.dtype)) < _HUGE
            return tf.where(used | is_harmless, value, tf.zeros_like(value))

        cleaners = (functools.partial(clean, tf.equal(chosen.sample, i)) for i in range(count))
        return [map_like(*each, name) for each in zip(cleaners, values, like, strict=True)]

    def _weighted(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Each alternative's nested `values` times its probability."""
        return tuple(
            tf.nest.map_structure(lambda x, log_prob=log_prob: _times_prob(x, log_prob), value)
            for value, log_prob in zip(values, self._choice_log_probs(), strict=True)
        )

    def _summands(self) -> list[Distribution]:
        return [self.choice, *self.alternatives]

    def _describe_parts(self) -> str:
        return f"{len(self.alternatives)} alternatives"

    def _total(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        return sum(self._weighted(values[1:]), values[0])

    def kl_formula(self, other: Self) -> tf.Tensor:
        kl = super().kl_formula(other)
        return choose(has_no_action(other.choice), 0.0, kl)

    def part_entropies(self) -> Any:
        """The choice's entropy, and the alternatives', each weighted by its probability."""
        return self.choice.entropy(), self._weighted(self._all_alternatives.part_entropies())

    def valid_terms(self) -> tf.Tensor:
        pairs = zip(self.alternatives, self._choice_log_probs(), strict=True)
        terms = [valid_by_term(part) | (log_p[..., None] <= IMPOSSIBLE) for part, log_p in pairs]
        return join_parts([valid_by_term(self.choice), *terms])

    def to_deterministic(self) -> "Parameterized":
        """A distribution that always picks the greedy index, with `Deterministic` alternatives."""
        is_best = tf.equal(self.choice.deterministic_sample(), np.arange(len(self.alternatives)))
        logits = tf.zeros_like(is_best, self.params.dtype)
        choice = MultiCategorical(logits, action_mask=is_best & valid_by_term(self.choice))
        return Parameterized(choice, self._all_alternatives.to_deterministic().parts)

    def mean(self) -> Any:
        raise NotImplementedError("Parameterized has no mean. Ask one of its `alternatives`.")

    def variance(self) -> Any:
        raise NotImplementedError("Parameterized has no variance. Ask one of its `alternatives`.")

    def to_tfp(self) -> Any:
        return Distribution.to_tfp(self)


def _times_prob(value: tf.Tensor, log_prob: tf.Tensor) -> tf.Tensor:
    """Returns probability * value, where 0 * inf is 0 and a tiny probability * inf stays inf."""
    value = choose(log_prob <= IMPOSSIBLE, 0.0, value)
    is_infinite = value >= math.inf
    return choose(is_infinite, math.inf, tf.exp(log_prob) * choose(is_infinite, 0.0, value))


def has_no_action(distribution: Distribution) -> tf.Tensor:
    """Bool [...]: whether a row is invalid because a branch is wholly masked, not from NaN."""
    return ~distribution.valid & is_finite(distribution.deterministic_draw().log_prob)


def check_alternatives(alternatives: Any, choice: Any = None) -> None:
    """Raises unless `alternatives` is a list, and `choice` one branch with an action for each."""
    if not isinstance(alternatives, list | tuple) or not alternatives:
        raise TypeError(
            f"`alternatives` must be a list with at least one entry. Received: {alternatives!r}."
        )
    branches = getattr(choice, "branches", None)
    if choice is not None and branches != (len(alternatives),):
        raise ValueError(
            f"`choice` must be discrete with the branches [{len(alternatives)}], an action for "
            f"each alternative. Received {type(choice).__name__} with the branches {branches}."
        )
    if isinstance(choice, Distribution) and not hasattr(choice, "log_probs"):
        raise TypeError(
            "`choice` must have a method `log_probs()`, which gives the log-prob of every action "
            f"as MultiCategorical does. Received {type(choice).__name__}."
        )
