"""The families of heads that `head_for_space` knows by name, and how each fits a space."""

import inspect
from typing import Any

import numpy as np

from tf_policy_dists.distributions.continuous.binned import BinGrid
from tf_policy_dists.distributions.continuous.uniform import MAX_INTEGERS
from tf_policy_dists.layers.continuous.beta import BetaHead
from tf_policy_dists.layers.continuous.binned import BinnedHead
from tf_policy_dists.layers.continuous.clipped_gaussian import ClippedGaussianHead
from tf_policy_dists.layers.continuous.deterministic import DeterministicHead
from tf_policy_dists.layers.continuous.gaussian import GaussianHead
from tf_policy_dists.layers.continuous.mixture import MixtureGaussianHead
from tf_policy_dists.layers.continuous.state_dependent import StateDependentGaussianHead
from tf_policy_dists.layers.discrete.bernoulli import BernoulliHead
from tf_policy_dists.layers.discrete.categorical import MultiCategoricalHead
from tf_policy_dists.layers.discrete.epsilon_greedy import EpsilonGreedyHead
from tf_policy_dists.layers.discrete.gumbel_softmax import GumbelSoftmaxHead
from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.layers.uniform import (
    UniformBernoulliHead,
    UniformBoxHead,
    UniformCategoricalHead,
    UniformHead,
)
from tf_policy_dists.specs.action_spaces import ArraySpace

CONTINUOUS, DISCRETE, BINARY = "continuous", "discrete", "binary"

# For each kind of part, its families. The first is the default.
FAMILIES: dict[str, dict[str, type[PolicyHead]]] = {
    CONTINUOUS: {
        "gaussian": GaussianHead,
        "clipped_gaussian": ClippedGaussianHead,
        "beta": BetaHead,
        "mixture": MixtureGaussianHead,
        "binned": BinnedHead,
        "state_dependent": StateDependentGaussianHead,
        "deterministic": DeterministicHead,
        "uniform": UniformBoxHead,
    },
    DISCRETE: {
        "categorical": MultiCategoricalHead,
        "epsilon_greedy": EpsilonGreedyHead,
        "gumbel_softmax": GumbelSoftmaxHead,
        "uniform": UniformCategoricalHead,
    },
    BINARY: {"bernoulli": BernoulliHead, "uniform": UniformBernoulliHead},
}
NAMES = list(dict.fromkeys(name for families in FAMILIES.values() for name in families))

MAX_SIZE = 2**20

# For arguments that a head's constructor requires. An odd number of bins has a centre mid-range.
_DEFAULT_OPTIONS = {"components": 5, "bins": 31}
_ARGUMENTS_SET_BY_SPACE = {"self", "kwargs", "size", "branches", "low", "high"}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def default_family(kind: str) -> str:
    """The family that a part of this kind gets unless another is asked for."""
    return next(iter(FAMILIES[kind]))


def options_of(family: str) -> set[str]:
    """The options that the heads of `family` take."""
    classes = [families[family] for families in FAMILIES.values() if family in families]
    return set().union(*map(_arguments, classes))


def _arguments(head_class: type[PolicyHead]) -> set[str]:
    bases = [base for base in head_class.__mro__ if issubclass(base, PolicyHead)]
    names = {name for base in bases for name in inspect.signature(base.__init__).parameters}
    if issubclass(head_class, UniformHead):
        names &= {"validate_args", "optional_branches"}
    return (names - _ARGUMENTS_SET_BY_SPACE) | {"dtype", "trainable", "name"}


def flat_head(
    kind: str, family: str, members: ArraySpace, place: str, options: dict[str, Any]
) -> PolicyHead:
    """A head of `family` over the flattened `members`, with those of `options` that it takes."""
    head_class: Any = FAMILIES[kind][family]
    options = _DEFAULT_OPTIONS | options
    options = {key: value for key, value in options.items() if key in _arguments(head_class)}
    if kind == BINARY:
        return head_class(members.size, **options)
    if kind == DISCRETE:
        return _discrete_head(head_class, members, place, options)
    if head_class is UniformBoxHead:
        return _uniform_box_head(members, place, options)
    low, high = working_bounds(members)
    is_bounded = bool(np.isfinite([low, high]).any())
    if "tanh_squash" in _arguments(head_class):
        options.setdefault("tanh_squash", is_bounded)
        if not (is_bounded or options["tanh_squash"]):
            return head_class(len(low), **options)
    try:
        if head_class is BinnedHead:  # The space's dtype, too, must keep each centre in its bin.
            BinGrid(len(low), options["bins"], low, high, members.dtype.name)
        return head_class(len(low), low=low, high=high, **options)
    except ValueError as error:
        raise ValueError(f"The {family} head for `{place}` can't be made. {error}") from None


def _discrete_head(
    head_class: Any, members: ArraySpace, place: str, options: dict[str, Any]
) -> PolicyHead:
    counts = members.branches
    if sum(counts) <= MAX_SIZE:
        return head_class(counts, **options)
    if head_class is UniformCategoricalHead and max(counts) <= MAX_INTEGERS:
        options.pop("optional_branches", None)  # This head takes no mask.
        return UniformBoxHead([0] * len(counts), [count - 1 for count in counts], **options)
    raise ValueError(
        f"`{place}` needs {sum(counts)} logits, one for each value of each entry, and the limit is "
        f"{MAX_SIZE} (for the uniform family, 2^47 an entry). Use a float Box, and round."
    )


def _uniform_box_head(members: ArraySpace, place: str, options: dict[str, Any]) -> PolicyHead:
    head = UniformBoxHead(members.low.tolist(), members.high.tolist(), **options)
    if np.abs([members.low, members.high]).max() > np.finfo(head.params_dtype).max:
        raise ValueError(
            f"The uniform family needs bounds that are finite in {head.params_dtype}, and "
            f"`{place}` is {members}. Bound it, or give that part another family."
        )
    return head


def working_bounds(members: ArraySpace) -> tuple[np.ndarray, np.ndarray]:
    """The bounds to give a head. A bound near float32's limit means "none", and becomes inf."""
    low, high = members.low, members.high
    # With one bound left, an action is that bound plus an offset. If the bound is past 2^24,
    # rounding would lose the offset, so both bounds stay.
    open_low = (low <= -_FLOAT32_MAX / 2) & (high > -(2.0**24))
    open_high = (high >= _FLOAT32_MAX / 2) & (low < 2.0**24)
    return np.where(open_low, -np.inf, low), np.where(open_high, np.inf, high)


def needs_float64(members: ArraySpace) -> bool:
    """Whether float32 can't hold some bound, or has under 4,096 values between two of them."""
    if members.dtype.name != "float64":
        return False
    bounds = np.array(working_bounds(members))
    largest = np.abs(np.where(np.isinf(bounds), 0, bounds)).max(0)
    if (largest > _FLOAT32_MAX).any():
        return True
    width = bounds[1] - bounds[0]
    step = np.maximum(largest * np.finfo(np.float32).eps, np.finfo(np.float32).tiny)
    return bool(((width > 0) & (width < 4096 * step)).any())
