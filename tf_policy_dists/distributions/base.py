"""The contract that every distribution keeps."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    float_tensor,
    rows_of,
    static_sizes,
    with_width,
)
from tf_policy_dists.distributions.draw import (
    Draw,
    checked_draw,
    checked_own_draw,
    checked_total,
    checked_valid_terms,
    greedy_draw,
    scored_draw,
)
from tf_policy_dists.distributions.math.numerics import is_finite
from tf_policy_dists.distributions.math.rows import select_rows
from tf_policy_dists.distributions.no_autograph import without_autograph
from tf_policy_dists.distributions.random.noise import Noise, Seed, as_noise
from tf_policy_dists.masks.tensors import flat_mask

SampleShape = int | Sequence[int]
_Family = TypeVar("_Family", bound="Distribution")


@without_autograph
class Distribution(abc.ABC):
    """An immutable batch of action distributions, with any leading shape `...`.

    Values are float32, or float64 if the parameters are. An action that can't occur has the
    log-prob -1e30: finite, and its exp is exactly 0. Build a distribution inside the
    `tf.GradientTape` that differentiates it.

    A subclass sets `params`, and writes `draw_from`, `deterministic_draw` and `score`. AutoGraph
    doesn't convert the methods: use `tf.where`, not `if`, on a tensor. These are optional:

    | method | without it |
    |---|---|
    | `entropy` | The head gives `entropy_estimate`, which `fit` and the trainer then use. |
    | `kl_formula` | `kl` raises. `estimate_kl` works. |
    | `check_comparable` | A KL compares only the class and the dtype, not sizes or bounds. |
    | `score_raw` | `score` scores a `raw_sample`, so that must equal `sample`. |
    | `valid_terms` | A row is valid if its `params` are finite, even if it is wholly masked. |
    | `off_bounds` | Cloning scores an action on a bound as it is. |
    | `head_outputs`, `diagnostics` | The head has only the standard outputs and summaries. |
    | `mean`, `variance`, `to_tfp` | They raise. |

    Attributes:
        reparameterize: Whether gradients flow through samples, unless a draw says otherwise.
        has_density: Whether log-probs are a density or mass that a policy gradient can use.
        has_mass: Whether log-probs are of a mass although the action is a float, as for counts.
            An integer action always has a mass. `evaluate_logs` needs one to judge a greedy policy.
        has_exact_entropy: Whether `entropy` works; by default, whether the family wrote one. If
            not, use `estimate_entropy`. A head then gives `entropy_estimate` in place of `entropy`.
        has_pathwise_draw: Whether a draw can be reparameterised, as SAC needs.
    """

    reparameterize = False
    has_density = True
    has_mass = False
    has_exact_entropy = False
    has_pathwise_draw = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        without_autograph(cls)
        is_undecided = cls.has_exact_entropy is False and "has_exact_entropy" not in vars(cls)
        if is_undecided and cls.entropy is not Distribution.entropy:
            cls.has_exact_entropy = True

    # What every family gives.

    @functools.cached_property  # Unlike a plain property, it lets a constructor assign to it.
    def params(self) -> tf.Tensor:
        """[..., P], the flat parameters that `from_params` takes. They set the rows and dtype."""
        raise AttributeError(
            f"{type(self).__name__} must set `self.params` in its constructor, to a float tensor "
            "[..., P] of the parameters that differ from row to row."
        )

    @abc.abstractmethod
    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        """For subclasses: a draw that takes all its randomness from `noise`. Callers use `draw`.

        Args:
            noise: Its values may have extra axes in front of the rows, for several draws.
            pathwise: False unless the family `has_pathwise_draw`. If false, apply
                `tf.stop_gradient` to the sample before scoring it, or policy gradients are wrong.
        """

    @abc.abstractmethod
    def deterministic_draw(self) -> Draw:
        """The greedy action with its log-prob: the masked argmax, or the squashed mean."""

    @abc.abstractmethod
    def score(self, action: TensorLike) -> Draw:
        """Scores an action as the environment sees it. Its leading axes broadcast."""

    # What a family may replace.

    @classmethod
    def from_params(cls, params: TensorLike, *args: Any, **options: Any) -> Self:
        """Builds the distribution from flat `params` [..., P] and its constructor's options."""
        return cls(params, *args, **options)  # type: ignore[call-arg]

    def score_raw(self, raw_sample: TensorLike) -> Draw:
        """Scores a stored `raw_sample`. Unlike `score`, it stays exact where tanh saturates."""
        return self.score(raw_sample)

    def entropy(self) -> tf.Tensor:
        """The exact entropy, [...], of the distribution that `sample` follows."""
        raise NotImplementedError(
            f"{type(self).__name__} has no exact entropy. Use `estimate_entropy`."
        )

    def kl_formula(self, other: Self) -> tf.Tensor:
        """For subclasses: KL(self || other), [...], after `check_comparable`. Callers use `kl`."""
        raise NotImplementedError(f"{type(self).__name__} has no exact KL. Use `estimate_kl`.")

    def check_comparable(self, other: Self) -> None:  # noqa: B027
        """For subclasses: raises if `other` has other actions, such as other bounds or branches.

        `kl` and `estimate_kl` call it, once they know that `other` has the same class and dtype.
        """

    def valid_terms(self) -> tf.Tensor:
        """Bool [..., D]: for each log-prob term, whether its parameters are usable.

        The default has one flag for the whole row, [..., 1]: whether all its `params` are finite.
        A replacement needs a flag for each term, or a composite head refuses it.
        """
        return tf.reduce_all(is_finite(self.params), -1, keepdims=True)

    def off_bounds(self, action: Any) -> Any:
        """The action that cloning scores for a logged `action`. By default, `action` itself.

        A family whose density is 0 or infinite on a bound moves the entries there a little inside.
        """
        return action

    def head_outputs(self, draw: Draw) -> dict[str, Any]:
        """The family's own entries in a head's output: `log_probs`, and any that it adds."""
        return {"log_probs": draw.log_prob_terms}

    def diagnostics(self, raw_sample: Any) -> dict[str, tf.Tensor]:
        """The family's own quantities for `write_diagnostics`, by tag: each [...] or [..., X]."""
        return {}

    def _draw_or_greedy(self, noise: Noise, greedy_rows: tf.Tensor) -> Draw:
        """The greedy action in the rows where the bool `greedy_rows` is true, else a draw."""
        return select_rows(greedy_rows, greedy_draw(self), self.draw(seed=noise))

    def leaves(self) -> list["Distribution"]:
        """The simple distributions inside, in the order of `tf.nest.flatten(raw_sample)`."""
        return [self]

    def mean(self) -> Any:
        """The mean of `sample`, shaped like it."""
        raise NotImplementedError(f"{type(self).__name__} has no mean.")

    def variance(self) -> Any:
        """The variance of each entry of `sample`, shaped like it."""
        raise NotImplementedError(f"{type(self).__name__} has no variance.")

    def to_tfp(self) -> Any:
        """The same distribution, as a TensorFlow Probability object."""
        raise NotImplementedError(
            f"TensorFlow Probability has no equivalent of {type(self).__name__}."
        )

    # What follows from the methods above.

    def as_action(self, value: TensorLike, size: int, name: str = "action") -> tf.Tensor:
        """For subclasses: `value` as [..., size] in the dtype of `params`, ready to be scored.

        It refuses another width, and rows that don't broadcast against the distribution's in
        exactly one way. The error calls the argument `name`.
        """
        tensor = float_tensor(value, name, self.params.dtype)
        return rows_of(with_width(tensor, size, name, "one per dimension"), self.params, name)

    def as_mask(self, action_mask: Any, sizes: Sequence[int]) -> tf.Tensor:
        """For subclasses: the mask of branches of these `sizes`, as bool [..., sum(sizes)].

        It reads every layout that our heads read, and refuses the same mistakes. None allows all.
        """
        return flat_mask(action_mask, sizes, self.params)

    def draw(
        self, sample_shape: SampleShape = (), seed: Seed = None, reparameterize: bool | None = None
    ) -> Draw:
        """Draws actions, with their raw values and log-probs.

        Args:
            sample_shape: Axes of independent draws, put in front of the leading shape.
            seed: One integer, one int64 per row, or a `Noise`. A row's seed gives the same action
                wherever the row sits. With None, every call differs.
            reparameterize: True makes gradients pathwise. False stops them at the sample, so the
                log-prob's gradient is the score function. None follows the constructor.
        """
        pathwise = self.reparameterize if reparameterize is None else reparameterize
        if pathwise and not self.has_pathwise_draw:
            raise ValueError(
                f"{type(self).__name__} has no reparameterised draw. Use the gradient of its "
                "log-prob, or GumbelSoftmax for a differentiable discrete action."
            )
        noise = as_noise(seed, static_sizes(sample_shape, "sample_shape"))
        return checked_own_draw(self.draw_from(noise, pathwise), self, "draw_from")

    def sample(self, sample_shape: SampleShape = (), seed: Seed = None) -> Any:
        """Draws actions. See `draw`."""
        return self.draw(sample_shape, seed).sample

    def sample_and_log_prob(
        self, sample_shape: SampleShape = (), seed: Seed = None
    ) -> tuple[Any, tf.Tensor]:
        """Draws actions, and scores them from the noise that made them. See `draw`."""
        draw = self.draw(sample_shape, seed)
        return draw.sample, draw.log_prob

    def deterministic_sample(self) -> Any:
        """The greedy action: the masked argmax, or the squashed mean (which is not the mode)."""
        return greedy_draw(self).sample

    def log_prob(self, action: TensorLike) -> tf.Tensor:
        """The log-prob, [...], of an action as the environment sees it."""
        return scored_draw(self, action).log_prob

    def raw_log_prob(self, raw_sample: TensorLike) -> tf.Tensor:
        """The log-prob, [...], of the action that a stored `raw_sample` stands for."""
        return checked_draw(self.score_raw(raw_sample), self, "score_raw").log_prob

    def kl(self, other: "Distribution") -> tf.Tensor:
        """The exact KL(self || other), [...]. It is infinite where `other` lacks self's support."""
        return checked_total(self.kl_formula(comparable(self, other)), "kl_formula", self, other)

    def estimate_entropy(self, seed: Seed = None) -> tf.Tensor:
        """The entropy, [...], from one draw. Its value and gradient are right in expectation."""
        draw = self.draw(seed=seed, reparameterize=self.has_pathwise_draw)
        return self._expectation(-draw.log_prob, draw)

    def estimate_kl(self, other: "Distribution", seed: Seed = None) -> tf.Tensor:
        """KL(self || other), [...], from one draw. Value and gradient are right in expectation."""
        draw = self.draw(seed=seed, reparameterize=self.has_pathwise_draw)
        log_ratio = draw.log_prob - comparable(self, other).raw_log_prob(draw.raw_sample)
        return self._expectation(log_ratio, draw)

    def _expectation(self, value: tf.Tensor, draw: Draw) -> tf.Tensor:
        """`value`, computed from `draw`, with a gradient that estimates that of its mean."""
        if self.has_pathwise_draw:
            return value
        # The added term is 0 in value, and supplies the score-function gradient.
        return value + tf.stop_gradient(value) * (draw.log_prob - tf.stop_gradient(draw.log_prob))

    @property
    def valid(self) -> tf.Tensor:
        """Bool [...]: false for a row with NaN parameters or a wholly masked branch."""
        return tf.reduce_all(checked_valid_terms(self), -1)

    def assert_valid(self) -> None:
        """Raises `tf.errors.InvalidArgumentError` naming the first invalid row and its branch.

        XLA drops assertions: check `valid` there.
        """
        valid = checked_valid_terms(self)
        width = tf.maximum(tf.shape(valid, tf.int64)[-1], 1)
        # The extra entry gives an empty batch something to take the argmin of.
        first = tf.argmin(tf.pad(tf.cast(tf.reshape(valid, [-1]), tf.int32), [[0, 1]]))
        message = tf.strings.format(
            type(self).__name__ + ": row {}, branch {} (or that dimension) has NaN parameters or "
            "is wholly masked. Check the inputs, and allow at least one action.",
            (first // width, first % width),
        )
        tf.raw_ops.Assert(condition=tf.reduce_all(valid), data=[message])

    def stddev(self) -> Any:
        """The square root of `variance`."""
        return tf.nest.map_structure(tf.sqrt, self.variance())

    def to_deterministic(self) -> "Distribution":
        """A `Deterministic` distribution that always gives the greedy action."""
        # Imported here, because `Deterministic` is a subclass of this class.
        from tf_policy_dists.distributions.continuous.deterministic import point_mass

        return point_mass(self)


def valid_by_term(distribution: Distribution) -> tf.Tensor:
    """Bool [..., D]: `valid_terms`, with the default's single flag repeated for every term."""
    valid = checked_valid_terms(distribution)
    if type(distribution).valid_terms is Distribution.valid_terms:
        # Only a draw tells how many terms there are. `valid_terms` itself can't make one, because
        # a draw may read `valid`, and would recurse.
        valid &= tf.ones_like(greedy_draw(distribution).log_prob_terms, tf.bool)
    return valid


def comparable(distribution: _Family, other: Any) -> _Family:
    """Returns `other`, or raises if there is no KL between `distribution` and `other`."""
    if type(other) is not type(distribution):
        raise TypeError(
            f"KL needs two distributions of one family. Received: {type(distribution).__name__} "
            f"and {type(other).__name__}."
        )
    if other.params.dtype != distribution.params.dtype:
        raise TypeError(
            f"KL needs one dtype on both sides. Received: {distribution.params.dtype.name} and "
            f"{other.params.dtype.name}. Cast one side's parameters."
        )
    distribution.check_comparable(other)
    return other
