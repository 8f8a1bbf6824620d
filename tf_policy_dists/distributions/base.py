"""The contract that every distribution keeps."""

import abc
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import tensorflow as tf

from tf_policy_dists.distributions.arguments import TensorLike, static_sizes
from tf_policy_dists.distributions.random.noise import Noise, Seed, as_noise

SampleShape = int | Sequence[int]


class Draw(NamedTuple):
    """An action with its score.

    Attributes:
        sample: The action, ready for `env.step`.
        raw_sample: What a learner stores: the value before tanh, clipping or scaling.
        log_prob_terms: [..., D], one per dimension or branch. They sum to `log_prob`.
    """

    sample: Any
    raw_sample: Any
    log_prob_terms: tf.Tensor

    @property
    def log_prob(self) -> tf.Tensor:
        """The log-prob of the whole action, [...]."""
        return tf.reduce_sum(self.log_prob_terms, -1)


class Distribution(abc.ABC):
    """An immutable batch of action distributions, with any leading shape `...`.

    Values are float32, or float64 if the parameters are. An action that can't occur has the
    log-prob -1e30: finite, and its exp is exactly 0. Build a distribution inside the
    `tf.GradientTape` that differentiates it.

    Attributes:
        params: [..., P], the flat parameters that `from_params` takes.
        reparameterize: Whether gradients flow through samples, unless a draw says otherwise.
        has_density: Whether log-probs are a density or mass that a policy gradient can use.
        has_exact_entropy: Whether `entropy` works. If not, use `estimate_entropy`.
        has_pathwise_draw: Whether a draw can be reparameterised.
    """

    params: tf.Tensor
    reparameterize = False
    has_density = True
    has_exact_entropy = True
    has_pathwise_draw = False
    # Set by `register_point_mass`, so that this module needn't import a subclass.
    _make_point_mass: ClassVar[Callable[["Distribution"], "Distribution"]]

    def __init_subclass__(cls) -> None:
        _skip_autograph(cls)

    @abc.abstractmethod
    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        """A draw as a pure function of `noise`, which may have extra axes in front."""

    @abc.abstractmethod
    def deterministic_draw(self) -> Draw:
        """The greedy action with its log-prob: the masked argmax, or the squashed mean."""

    @abc.abstractmethod
    def score(self, action: TensorLike) -> Draw:
        """Scores an action as the environment sees it. Its leading axes broadcast."""

    @abc.abstractmethod
    def entropy(self) -> tf.Tensor:
        """The exact entropy, [...], of the distribution that `sample` follows."""

    @abc.abstractmethod
    def kl_formula(self, other: Self) -> tf.Tensor:
        """KL(self || other), [...], for `other` of the same class."""

    @abc.abstractmethod
    def valid_terms(self) -> tf.Tensor:
        """Bool [..., D]: whether each dimension or branch has usable parameters."""

    @classmethod
    def from_params(cls, params: TensorLike, *args: Any, **options: Any) -> Self:
        """Builds the distribution from flat `params` [..., P] and its constructor's options."""
        return cls(params, *args, **options)  # type: ignore[call-arg]

    def score_raw(self, raw_sample: TensorLike) -> Draw:
        """Scores a stored `raw_sample`. Unlike `score`, it stays exact where tanh saturates."""
        return self.score(raw_sample)

    def draw(
        self, sample_shape: SampleShape = (), seed: Seed = None, reparameterize: bool | None = None
    ) -> Draw:
        """Draws actions, with their raw values and log-probs.

        Args:
            sample_shape: Axes of independent draws, put in front of the leading shape.
            seed: One integer, or one int64 per row. A row's seed gives the same action wherever
                the row sits. With None, every call differs.
            reparameterize: True makes gradients pathwise. False stops them at the sample, so the
                log-prob's gradient is the score function. None follows the constructor.
        """
        pathwise = self.reparameterize if reparameterize is None else reparameterize
        if pathwise and not self.has_pathwise_draw:
            raise ValueError(
                f"{type(self).__name__} has no reparameterised draw. Use the gradient of its "
                "log-prob, or GumbelSoftmax for a differentiable discrete action."
            )
        return self.draw_from(as_noise(seed, static_sizes(sample_shape, "sample_shape")), pathwise)

    def draw_or_greedy(self, noise: Noise, greedy_rows: tf.Tensor) -> Draw:
        """The greedy action in the rows where the bool `greedy_rows` is true, else a draw."""

        def by_row(greedy: tf.Tensor, drawn: tf.Tensor) -> tf.Tensor:
            new_axes = (tf.newaxis,) * (drawn.shape.rank - greedy_rows.shape.rank)
            return tf.where(greedy_rows[(..., *new_axes)], greedy, drawn)

        return tf.nest.map_structure(by_row, self.deterministic_draw(), self.draw(seed=noise))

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
        return self.deterministic_draw().sample

    def log_prob(self, action: TensorLike) -> tf.Tensor:
        """The log-prob, [...], of an action as the environment sees it."""
        return self.score(action).log_prob

    def raw_log_prob(self, raw_sample: TensorLike) -> tf.Tensor:
        """The log-prob, [...], of the action that a stored `raw_sample` stands for."""
        return self.score_raw(raw_sample).log_prob

    def kl(self, other: "Distribution") -> tf.Tensor:
        """The exact KL(self || other), [...]. It is infinite where `other` lacks self's support."""
        return self.kl_formula(self._same_family(other))

    def estimate_entropy(self, seed: Seed = None) -> tf.Tensor:
        """The entropy, [...], from one draw. Its value and gradient are right in expectation."""
        draw = self.draw(seed=seed, reparameterize=self.has_pathwise_draw)
        return self._expectation(-draw.log_prob, draw)

    def estimate_kl(self, other: "Distribution", seed: Seed = None) -> tf.Tensor:
        """KL(self || other), [...], from one draw. Value and gradient are right in expectation."""
        draw = self.draw(seed=seed, reparameterize=self.has_pathwise_draw)
        log_ratio = draw.log_prob - self._same_family(other).raw_log_prob(draw.raw_sample)
        return self._expectation(log_ratio, draw)

    def _expectation(self, value: tf.Tensor, draw: Draw) -> tf.Tensor:
        if self.has_pathwise_draw:
            return value
        # The added term is 0 in value, and supplies the score-function gradient.
        return value + tf.stop_gradient(value) * (draw.log_prob - tf.stop_gradient(draw.log_prob))

    def _same_family(self, other: Any) -> Self:
        if type(other) is not type(self):
            raise TypeError(
                f"KL needs two distributions of one family. Received: {type(self).__name__} and "
                f"{type(other).__name__}."
            )
        if other.params.dtype != self.params.dtype:
            raise TypeError(
                f"KL needs one dtype on both sides. Received: {self.params.dtype.name} and "
                f"{other.params.dtype.name}. Cast one side's parameters."
            )
        return other

    @property
    def valid(self) -> tf.Tensor:
        """Bool [...]: false for a row with NaN parameters or a wholly masked branch."""
        return tf.reduce_all(self.valid_terms(), -1)

    def assert_valid(self) -> None:
        """Raises `tf.errors.InvalidArgumentError` naming the first invalid row and its branch.

        XLA drops assertions: check `valid` there.
        """
        valid = self.valid_terms()
        width = tf.shape(valid, tf.int64)[-1]
        # The extra entry gives an empty batch something to take the argmin of.
        first = tf.argmin(tf.pad(tf.cast(tf.reshape(valid, [-1]), tf.int32), [[0, 1]]))
        message = tf.strings.format(
            type(self).__name__ + ": row {}, branch {} (or that dimension) has NaN parameters or "
            "is wholly masked. Check the inputs, and allow at least one action.",
            (first // width, first % width),
        )
        tf.raw_ops.Assert(condition=tf.reduce_all(valid), data=[message])

    def head_outputs(self, draw: Draw) -> dict[str, Any]:
        """The entries of a head's output that are particular to this family."""
        return {"log_probs": draw.log_prob_terms}

    def leaves(self) -> list["Distribution"]:
        """The simple distributions inside, in the order of `tf.nest.flatten(raw_sample)`."""
        return [self]

    def mean(self) -> Any:
        """The mean of `sample`, shaped like it."""
        raise NotImplementedError(f"{type(self).__name__} has no mean.")

    def variance(self) -> Any:
        """The variance of each entry of `sample`, shaped like it."""
        raise NotImplementedError(f"{type(self).__name__} has no variance.")

    def stddev(self) -> Any:
        """The square root of `variance`."""
        return tf.nest.map_structure(tf.sqrt, self.variance())

    def to_deterministic(self) -> "Distribution":
        """A `Deterministic` distribution that always gives the greedy action."""
        return Distribution._make_point_mass(self)

    def to_tfp(self) -> Any:
        """The same distribution, as a TensorFlow Probability object."""
        raise NotImplementedError(
            f"TensorFlow Probability has no equivalent of {type(self).__name__}."
        )


def register_point_mass(factory: Callable[[Distribution], Distribution]) -> None:
    """Makes `factory` the function with which `to_deterministic` converts any distribution."""
    Distribution._make_point_mass = staticmethod(factory)


def _skip_autograph(cls: type) -> None:
    # No method branches on a tensor, and AutoGraph would add seconds to the first trace.
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("__"):
            setattr(cls, name, tf.autograph.experimental.do_not_convert(member))


_skip_autograph(Distribution)
