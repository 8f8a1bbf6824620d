"""From an action space to a head."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from tf_policy_dists.layers.discrete.bernoulli import BernoulliHead
from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.layers.structured.composite import CompositeHead
from tf_policy_dists.layers.structured.parameterized import ParameterizedHead
from tf_policy_dists.layers.structured.reshaped import ReshapedHead
from tf_policy_dists.spaces import families
from tf_policy_dists.spaces.description import describe_space, is_container, parts_of
from tf_policy_dists.specs.action_spaces import ArraySpace, unit_axes_of
from tf_policy_dists.specs.nesting import Nesting

if TYPE_CHECKING:
    import gymnasium

# Options for the outermost head only. Parts need distinct names, and a OneOf's unchosen part may be
# invalid without harm.
_OUTER_OPTIONS = ("name", "validate_args")


def head_for_space(space: "gymnasium.Space", family: Any = None, **options: Any) -> PolicyHead:
    """A head whose `sample[i]` is a member of `space`: its structure, shape, dtype and `start`.

    | space | families, the default first |
    |---|---|
    | float Box | gaussian, clipped_gaussian, beta, state_dependent, deterministic, uniform |
    | float Box, for several modes | mixture (`components=5`), binned (`bins=31`) |
    | Discrete, MultiDiscrete, integer Box | categorical, epsilon_greedy, gumbel_softmax, uniform |
    | MultiBinary | bernoulli, uniform |

    A Dict or Tuple gives a `CompositeHead`, and a OneOf a `ParameterizedHead`. The Gaussian is
    squashed onto the bounds that each dimension has. `given_action` takes members, and
    `action_mask` takes what the space's own `sample` does. `raw_sample` stays flat and zero-based.

    - A dimension with one bound is squashed by softplus. A bound near float32's limit counts as
      infinite, and equal bounds fix a dimension.
    - A float64 Box is computed in float32, unless that can't hold its bounds or has under 4,096
      values between them. The whole head is then float64, which LiteRT can't run.
    - One-hots aren't members, so score those of "gumbel_softmax" with `raw_log_prob`.
    - A variable such as `epsilon` or `kernel` is the head's attribute if one part has it. If
      several do, read it from `leaves()`.

    Args:
        space: Up to 16 levels deep and 1,024 parts, each with up to 2^20 entries or logits.
        family: A name, for every part that it fits; "uniform" is the uniform random policy. Or a
            ready head, whose actions are the part's, flat and zero-based. Or these nested like
            the space, where None or no entry means the default.
        options: Arguments of the heads, such as `reparameterize` or `dtype`. Each part gets those
            that it takes. An option of a default family is accepted whatever the space.
            A list of `optional_branches` counts the entries of the one discrete part, row by row.
            It doesn't reach into a OneOf, where an empty mask rules its alternative out.

    Raises:
        TypeError: For Text, Graph or Sequence, or an option that no family takes.
        ValueError: For an unbounded integer Box, or a family that doesn't fit.

    Example:
        >>> from gymnasium import spaces
        >>> space = spaces.Dict(gear=spaces.Discrete(3, start=-1), steer=spaces.Box(0, 10, (2,)))
        >>> head = tpd.head_for_space(space)
        >>> out = head(tf.zeros([1, 8]), action_mask={"gear": [1, 0, 0]}, deterministic=True)
        >>> {key: part[0].numpy() for key, part in out["sample"].items()}
        {'gear': np.int64(-1), 'steer': array([5., 5.], dtype=float32)}
    """
    arrays = [(place, part) for place, part in parts_of(space, "space") if not is_container(part)]
    for place, part in arrays:
        _check_array_space(part, place)
    _check_options(options, family)
    _check_branch_indices(options.get("optional_branches"), arrays)
    options = {**options, "dtype": _dtype_for(arrays, options.get("dtype"))}
    return _head(space, family, "space", options)


def _check_array_space(space: Any, place: str) -> None:
    if not 0 < math.prod(space.shape) <= families.MAX_SIZE:
        raise ValueError(
            f"`{place}` must have from 1 to {families.MAX_SIZE} entries. "
            f"Received shape {space.shape}."
        )
    if space.dtype.kind != "f" and hasattr(space, "is_bounded") and not space.is_bounded():
        raise ValueError(
            f"`{place}` is an unbounded integer Box, so it has endless values to give a logit "
            f"each. Received: {space}. Give it bounds; or use a float Box, and round."
        )


def _check_options(options: dict[str, Any], family: Any) -> None:
    named = [entry for entry in keras.tree.flatten(family) if isinstance(entry, str)]
    if unknown := [name for name in named if name not in families.NAMES]:
        raise ValueError(f"`family` must be one of {families.NAMES}. Received: {unknown[0]!r}.")
    in_use = [*named, *map(families.default_family, families.FAMILIES)]
    taken = set().union(*map(families.options_of, in_use))
    for option in options.keys() - taken:
        owners = [name for name in families.NAMES if option in families.options_of(name)]
        remedy = f"It needs `family` to be one of {owners}" if owners else f"Use {sorted(taken)}"
        raise TypeError(f"No part of the space takes the option `{option}`. {remedy}.")


def _check_branch_indices(optional_branches: Any, arrays: list[tuple[str, Any]]) -> None:
    discrete = [place for place, part in arrays if _kind(part) != families.CONTINUOUS]
    if len(discrete) > 1 and np.ndim(optional_branches) and len(optional_branches):
        raise ValueError(
            f"`optional_branches` lists indices, but each of {discrete} has branches. Give True; "
            "or, as a part's `family`, a head such as MultiCategoricalHead([3, 2], "
            "optional_branches=[1])."
        )


def _dtype_for(arrays: list[tuple[str, Any]], dtype: Any) -> Any:
    for place, part in arrays:
        if families.needs_float64(ArraySpace(describe_space(part))):
            if dtype is not None and keras.dtype_policies.get(dtype).compute_dtype != "float64":
                raise ValueError(
                    f"`{place}` has bounds that only float64 can tell apart, so `dtype` must be "
                    f'"float64" or left out. Received: {dtype!r}.'
                )
            return "float64"
    return dtype


def _kind(space: Any) -> str:
    from gymnasium import spaces

    if isinstance(space, spaces.MultiBinary):
        return families.BINARY
    return families.CONTINUOUS if space.dtype.kind == "f" else families.DISCRETE


def family_fits(family: str, space: Any) -> bool:
    """Whether `family` fits any part of `space`. The choice of a OneOf counts as one."""
    from gymnasium import spaces

    kinds = {
        families.DISCRETE if isinstance(part, spaces.OneOf) else _kind(part)
        for _, part in parts_of(space, "space")
        if not isinstance(part, spaces.Dict | spaces.Tuple)
    }
    return any(family in families.FAMILIES[kind] for kind in kinds)


def _head(space: Any, family: Any, place: str, options: dict[str, Any]) -> PolicyHead:
    if isinstance(family, PolicyHead):
        return _fit_to_space(family, space, place, options)
    if isinstance(family, str) and not family_fits(family, space):
        raise ValueError(
            f"The family {family!r} fits no part of `{place}`, which is {space}. Use one of "
            f"{[name for name in families.NAMES if family_fits(name, space)]}."
        )
    if is_container(space):
        return _container_head(space, family, place, options)
    if not isinstance(family, str | None):
        raise TypeError(
            f"The `family` of `{place}` must be a name or a head. Received: {family!r}."
        )
    kind, members = _kind(space), ArraySpace(describe_space(space))
    family = family or families.default_family(kind)
    return _fit_to_space(
        families.flat_head(kind, family, members, place, options), space, place, options
    )


def _container_head(space: Any, family: Any, place: str, options: dict[str, Any]) -> PolicyHead:
    from gymnasium import spaces

    nesting = Nesting.of(space.spaces, place)
    inner = {key: value for key, value in options.items() if key not in _OUTER_OPTIONS}
    if isinstance(space, spaces.OneOf):
        inner.pop("optional_branches", None)  # Here an empty mask rules its alternative out.

    def inherited(part: Any) -> str | None:
        return family if isinstance(family, str) and family_fits(family, part) else None

    if isinstance(family, str):
        chosen = [inherited(space[key]) for key in nesting.keys]
    else:
        chosen = nesting.unpack(family, "family", optional=True)
    heads = [
        _head(space[key], part_family, f"{place}[{key!r}]", inner)
        for key, part_family in zip(nesting.keys, chosen, strict=True)
    ]
    if not isinstance(space, spaces.OneOf):
        return CompositeHead(nesting.pack(heads), **_layer_options(options))
    index = spaces.MultiDiscrete([len(heads)])
    choice = _head(index, inherited(index), place, inner)
    return ParameterizedHead(heads, choice, **_layer_options(options))


def _layer_options(options: Mapping[str, Any]) -> dict[str, Any]:
    keys = (*_OUTER_OPTIONS, "trainable", "dtype")
    return {key: options[key] for key in keys if options.get(key) is not None}


def _fit_to_space(head: PolicyHead, space: Any, place: str, options: dict[str, Any]) -> PolicyHead:
    """`head` if its actions are members of `space`; or else a wrapper that makes them so."""
    wanted, of_head = describe_space(space), head.describe_actions()
    # The description of a `BernoulliHead` matches, but its bits are int64 and need a cast to int8.
    if of_head == wanted and not isinstance(head, BernoulliHead):
        return head
    if of_head == _as_units_of(wanted, of_head):
        return head
    if (
        is_container(space)
        or {"spaces", "unit_axes"} & of_head.keys()
        or not _maps_into(of_head, wanted)
    ):
        raise ValueError(
            f"The head given for `{place}` must act in that space, flattened and counted from 0: "
            f"{space}. Received {type(head).__name__}, whose actions are {of_head}."
        )
    return ReshapedHead(head, wanted, **_layer_options(options))


def _as_units_of(wanted: dict[str, Any], of_head: dict[str, Any]) -> dict[str, Any] | None:
    """`wanted` as a `PerUnitHead` like `of_head` describes it. None if its units aren't alike."""
    if not (count := unit_axes_of(of_head)) or "spaces" in wanted:
        return None
    unit = {**wanted, "unit_axes": count}
    for key in wanted.keys() & {"nvec", "start", "low", "high"}:
        values = np.array(wanted[key], object)
        if values.ndim <= count or (values != values[(0,) * count]).any():
            return None
        unit[key] = values[(0,) * count].tolist()
    return unit | ({"shape": wanted["shape"][count:]} if "shape" in wanted else {})


def _maps_into(of_head: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """Whether the flat actions in `of_head`, once reshaped, are all members of `wanted`."""
    flat, members = ArraySpace(of_head), ArraySpace(wanted)
    if flat.shape != (members.size,) or flat.is_continuous != members.is_continuous:
        return False
    if not flat.is_continuous:
        return (flat.is_pointer or flat.branches == members.branches) and not flat.low.any()
    bounds = [flat.low, flat.high, *families.working_bounds(members)]
    with np.errstate(over="ignore"):
        head_low, head_high, low, high = np.array(bounds, np.float32)
    return bool((head_low >= low).all() and (head_high <= high).all())
