"""Independent distributions, nested in dicts and tuples."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, float_tensor, last_size, with_width
from tf_policy_dists.distributions.base import Distribution, comparable, valid_by_term
from tf_policy_dists.distributions.draw import (
    Draw,
    checked_draw,
    exact_entropy,
    greedy_draw,
    own_outputs,
    scored_draw,
)
from tf_policy_dists.distributions.math.rows import join_parts
from tf_policy_dists.distributions.random.noise import Noise, Seed, as_noise
from tf_policy_dists.specs.nesting import Nesting


class Composite(Distribution):
    """Independent parts whose actions are nested in dicts and tuples, as in Gymnasium's spaces.

    Log-probs, entropies and KL are the sums of the parts'. Parts are ordered by position or by
    sorted key, never by insertion: in `params`, in `log_prob_terms`, and in the noise that they
    take. A part with no exact entropy or no density leaves the whole without one. With
    `reparameterize=True`, gradients flow through the samples of the parts that support it.

    Args:
        parts: A dict with string keys, or a tuple, of distributions or further dicts and tuples.
            All have one leading shape and one dtype.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.

    Example:
        >>> dist = tpd.Composite(
        ...     {"gear": tpd.MultiCategorical([0.0, 0.0, 0.0]), "steer": tpd.Gaussian([0, 0], 0)}
        ... )
        >>> print(f"{dist.log_prob({'gear': [0], 'steer': [0.0, 0.0]}):.4f}")
        -2.9365
    """

    def __init__(self, parts: Any, validate_args: bool = False) -> None:
        self._nesting = Nesting.of(parts, "parts")
        self._parts = [_as_distribution(part) for part in self._nesting.unpack(parts, "parts")]
        _check_same_rows_and_dtype([part.params for part in self._parts])
        self.params = join_parts([part.params for part in self._parts])
        self.has_density = all(part.has_density for part in self._parts)
        self.has_exact_entropy = all(part.has_exact_entropy for part in self._parts)
        self.has_pathwise_draw = any(part.has_pathwise_draw for part in self._parts)
        defaults = {part.reparameterize for part in self._parts if part.has_pathwise_draw}
        # If the parts' defaults differ, None makes `draw_from` leave each part to its default.
        self.reparameterize = None if len(defaults) > 1 else next(iter(defaults), False)  # type: ignore[assignment]
        if validate_args:
            self.assert_valid()

    @classmethod
    def from_params(cls, params: TensorLike, makers: Any, sizes: Any, **options: Any) -> Self:
        """Cuts `params` [..., P] into pieces, in the parts' order, and builds a part from each.

        Args:
            params: The parts' parameters side by side.
            makers: Functions such as `Gaussian.from_params`, nested like the parts.
            sizes: The width of each part's piece, nested likewise.
            options: For the constructor.
        """
        tf.nest.assert_same_structure(makers, sizes, check_types=False)
        widths = tf.nest.flatten(sizes)
        params = with_width(float_tensor(params, "params"), sum(widths), "params", "all `sizes`")
        pieces = tf.nest.pack_sequence_as(makers, tf.split(params, widths, -1))
        return cls._from_parts(tf.nest.map_structure(lambda f, x: f(x), makers, pieces), **options)

    @classmethod
    def _from_parts(cls, parts: Any, **options: Any) -> Self:
        return cls(parts, **options)

    @property
    def parts(self) -> Any:
        """The parts, in a dict or tuple. A nested dict or tuple is a `Composite` itself."""
        return self._nesting.pack(self._parts)

    def __getitem__(self, key: str | int) -> Distribution:
        """The part with that key or position: `dist["move"]`, or `dist[0]`."""
        try:
            return self.parts[key]
        except (KeyError, IndexError, TypeError) as error:
            raise type(error)(f"No part {key!r}: the parts are {self._nesting}.") from None

    def leaves(self) -> list[Distribution]:
        return [leaf for part in self._parts for leaf in part.leaves()]

    def _map_parts(self, function: Callable[[Distribution], Any]) -> Any:
        return self._nesting.pack(map(function, self._parts))

    def _join_draws(self, draws: Sequence[Draw]) -> Draw:
        samples, raw_samples, terms = zip(*draws, strict=True)
        for part, flags, own_terms in zip(self._parts, self._term_counts, terms, strict=True):
            if isinstance(flags, int) and flags != own_terms.shape[-1]:
                raise ValueError(
                    f"In a composite, `{type(part).__name__}.valid_terms` must have a flag for "
                    f"each log-prob term. Received {flags} flags for {own_terms.shape[-1]} terms. "
                    "Repeat the row's flag along the last axis."
                )
        return Draw(self._nesting.pack(samples), self._nesting.pack(raw_samples), join_parts(terms))

    @functools.cached_property
    def _term_counts(self) -> list[Any]:
        """How many log-prob terms each part has: a tensor, if its number of units is unknown."""
        return [last_size(valid_by_term(part)) for part in self._parts]

    def _split_draw(self, draw: Draw) -> list[Draw]:
        samples = self._nesting.unpack(draw.sample, "sample")
        raw_samples = self._nesting.unpack(draw.raw_sample, "raw_sample")
        terms = tf.split(draw.log_prob_terms, self._term_counts, -1)
        return list(map(Draw, samples, raw_samples, terms))

    def draw_from(self, noise: Noise, pathwise: bool | None) -> Draw:
        return self._join_draws(
            [
                part.draw(seed=noise, reparameterize=pathwise and part.has_pathwise_draw)
                for part in self._parts
            ]
        )

    def deterministic_draw(self) -> Draw:
        return self._join_draws([greedy_draw(part) for part in self._parts])

    def _draw_or_greedy(self, noise: Noise, greedy_rows: tf.Tensor) -> Draw:
        return self._join_draws([part._draw_or_greedy(noise, greedy_rows) for part in self._parts])

    def _zip_parts(self, value: Any, name: str) -> Iterable[tuple[Distribution, Any]]:
        return zip(self._parts, self._nesting.unpack(value, name), strict=True)

    def score(self, action: Any) -> Draw:
        return self._join_draws([scored_draw(*pair) for pair in self._zip_parts(action, "action")])

    def score_raw(self, raw_sample: Any) -> Draw:
        pairs = self._zip_parts(raw_sample, "raw_sample")
        draws = [checked_draw(part.score_raw(raw), part, "score_raw") for part, raw in pairs]
        return self._join_draws(draws)

    def off_bounds(self, action: Any) -> Any:
        pairs = self._zip_parts(action, "action")
        return self._nesting.pack(part.off_bounds(part_action) for part, part_action in pairs)

    def _summands(self) -> list[Distribution]:
        """The distributions whose entropies or KLs `_total` adds. `Parameterized` weighs them."""
        return self._parts

    def _total(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        return sum(values[1:], values[0])

    def entropy(self) -> tf.Tensor:
        return self._total([exact_entropy(part) for part in self._summands()])

    def estimate_entropy(self, seed: Seed = None) -> tf.Tensor:
        """The entropy, [...]: exact for the parts where it can be, and from one draw elsewhere."""
        noise = as_noise(seed)
        return self._total(
            [
                exact_entropy(part) if part.has_exact_entropy else part.estimate_entropy(noise)
                for part in self._summands()
            ]
        )

    def check_comparable(self, other: Self) -> None:
        if self._nesting != other._nesting or len(self._summands()) != len(other._summands()):
            raise ValueError(
                f"KL needs the same parts in both distributions. Received "
                f"{self._describe_parts()}, and {other._describe_parts()}."
            )

    def _paired_with(self, other: Self) -> Iterable[tuple[Distribution, Distribution]]:
        return zip(self._summands(), other._summands(), strict=True)

    def _describe_parts(self) -> str:
        return str(self._nesting)

    def kl_formula(self, other: Self) -> tf.Tensor:
        return self._total([p.kl(q) for p, q in self._paired_with(other)])

    def estimate_kl(self, other: Distribution, seed: Seed = None) -> tf.Tensor:
        noise, pairs = as_noise(seed), self._paired_with(comparable(self, other))
        return self._total([p.estimate_kl(q, noise) for p, q in pairs])

    def part_entropies(self) -> Any:
        """Each innermost part's share of the entropy, [...], nested like the action."""
        return self._map_parts(
            lambda p: p.part_entropies() if isinstance(p, Composite) else p.entropy()
        )

    def valid_terms(self) -> tf.Tensor:
        return join_parts([valid_by_term(part) for part in self._parts])

    def head_outputs(self, draw: Draw) -> dict[str, Any]:
        """The outputs that every part has, and each part's log-prob and entropy, all nested."""
        entries = self._part_entries(draw)
        if self.has_exact_entropy:
            entries["part_entropies"] = self.part_entropies()
        return entries

    def _part_entries(self, draw: Draw) -> dict[str, Any]:
        by_part = [
            part._part_entries(part_draw)
            if isinstance(part, Composite)
            else {**own_outputs(part, part_draw), "part_log_probs": part_draw.log_prob}
            for part, part_draw in zip(self._parts, self._split_draw(draw), strict=True)
        ]
        shared = [key for key in by_part[0] if all(key in entries for entries in by_part)]
        return {key: self._nesting.pack(entries[key] for entries in by_part) for key in shared}

    def to_deterministic(self) -> "Composite":
        """The `Composite` of the parts' `Deterministic` forms."""
        return Composite(self._map_parts(lambda part: part.to_deterministic()))

    def mean(self) -> Any:
        return self._map_parts(lambda part: part.mean())

    def variance(self) -> Any:
        return self._map_parts(lambda part: part.variance())

    def to_tfp(self) -> Any:
        """A `JointDistributionNamed` or `JointDistributionSequential` of the parts in TFP."""
        from tensorflow_probability import distributions as tfd

        is_dict = self._nesting.is_dict
        joint = tfd.JointDistributionNamed if is_dict else tfd.JointDistributionSequential
        return joint(self._map_parts(lambda part: part.to_tfp()))


def _as_distribution(part: Any) -> Distribution:
    if isinstance(part, Mapping | list | tuple):
        return Composite(part)
    if not isinstance(part, Distribution):
        raise TypeError(
            f"Each part must be a distribution, such as Gaussian, or a dict or tuple of them. "
            f"Received: {part!r}."
        )
    return part


def _check_same_rows_and_dtype(params: Sequence[tf.Tensor]) -> None:
    first = params[0]
    for other in params[1:]:
        if other.dtype != first.dtype or not other.shape[:-1].is_compatible_with(first.shape[:-1]):
            raise ValueError(
                f"The parts must have one leading shape and one dtype. Received {first.shape[:-1]} "
                f"of {first.dtype.name} and {other.shape[:-1]} of {other.dtype.name}."
            )
