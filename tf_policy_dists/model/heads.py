"""The heads of one model, and how their actions make up the model's action."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.layers.interception import HeadCall
from tf_policy_dists.model import graphs
from tf_policy_dists.model.naming import NamedOutputs
from tf_policy_dists.model.sublayers import layers_within
from tf_policy_dists.specs.names import leaves, names_like, tensor_name
from tf_policy_dists.specs.nesting import Nesting


@dataclasses.dataclass(frozen=True)
class ModelHead:
    """What one trace showed about one head.

    Attributes:
        label: The head's class and name, for messages.
        prefix: What the flat names of the head's outputs start with.
        key: The head's key or index in the model's action, or "" if it is the only head.
        action_space: The head's `describe_actions()`.
        sample: A `tf.TensorSpec` for each part of the head's action, nested like it.
        row_rank: The number of leading axes: 1 for [B], 2 for [B, T].
        params_dtype: The precision of the head's parameters and log-probs.
        params_widths: The width in `params` of each part of the head, or None for a pointer's.
        has_density: Whether the head's log-probs can be trained.
        probability: What its log-probs are of: "mass" if every part of the action is discrete,
            "none" if a real action isn't scored, as by a `DeterministicHead`, and else "density".
        has_computed_limits: Whether the model computes the head's mask, or gives it row bounds.
        is_action_changed: Whether the model returns other values in place of the head's `sample`.
    """

    label: str
    prefix: str
    key: str | int
    action_space: dict[str, Any]
    sample: Any
    row_rank: int
    params_dtype: tf.DType
    params_widths: tuple[int | None, ...]
    has_density: bool
    probability: str
    has_computed_limits: bool
    is_action_changed: bool

    def names(self, output: str) -> Any:
        """The flat names of the output "sample" or "raw_sample", nested like the action."""
        return names_like(self.sample, (self.prefix, output))

    def shaped_like_sample(self, action: Any, row_rank: int) -> Any:
        """`action`, with a last axis of size 1 added or dropped where the head needs that.

        Logged actions come as both [B] and [B, 1]. Any other mismatch is left for the head to name.
        """

        def shaped(spec: Any, part: Any) -> Any:
            if isinstance(spec, Mapping):
                fits = isinstance(part, Mapping) and part.keys() == spec.keys()
                return {key: shaped(spec[key], part[key]) for key in spec} if fits else part
            if isinstance(spec, tuple):
                fits = isinstance(part, list | tuple) and len(part) == len(spec)
                return tuple(map(shaped, spec, part)) if fits else part
            if not hasattr(part, "shape"):
                return part
            member, given = spec.shape[self.row_rank :], tuple(part.shape)[row_rank:]
            if member[-1:] == [1] and len(part.shape) == row_rank + member.rank - 1:
                return part[..., None]
            return part[..., 0] if given[member.rank :] == (1,) else part

        return shaped(self.sample, action)


class ModelHeads(Sequence[ModelHead]):
    """A model's heads, in the order in which it calls them.

    With one head, the model's action is that head's. With several, it is a tuple if the model
    returns its heads in a list, and otherwise a dict.

    Attributes:
        are_independent: False if a head's distribution depends on an earlier head's action.
    """

    def __init__(
        self, calls: Sequence[HeadCall], outputs: Sequence[Any], named: NamedOutputs
    ) -> None:
        keys: Sequence[Any] = [""]
        self._nesting = None
        if len(calls) > 1:
            keys = named.head_positions or named.head_prefixes
            self._nesting = Nesting(tuple(sorted(keys)))
        self._heads = [
            _describe_head(call, output, prefix, key, named.tensors)
            for call, output, prefix, key in zip(
                calls, outputs, named.head_prefixes, keys, strict=True
            )
        ]
        self.are_independent = not any(
            _depends_on(later, outputs[:index]) for index, later in enumerate(outputs) if index
        )

    def __getitem__(self, index: Any) -> Any:
        return self._heads[index]

    def __len__(self) -> int:
        return len(self._heads)

    def join(self, values: Iterable[Any]) -> Any:
        """One value for each head, in call order, nested like the model's action."""
        by_key = {head.key: value for head, value in zip(self, values, strict=True)}
        if self._nesting is None:
            return by_key[""]
        return by_key if self._nesting.is_dict else tuple(map(by_key.get, self._nesting.keys))

    def split(self, action: Any, name: str) -> list[Any]:
        """The inverse of `join`. `name` is the user's name for `action`."""
        if self._nesting is None:
            return [action]
        by_key = dict(zip(self._nesting.keys, self._nesting.unpack(action, name), strict=True))
        return [by_key[head.key] for head in self]

    def describe_actions(self) -> dict[str, Any]:
        """The model's action space, in the form of `PolicyHead.describe_actions`."""
        spaces = self.join(head.action_space for head in self)
        if self._nesting is None:
            return spaces
        if self._nesting.is_dict:
            return {"type": "Dict", "spaces": spaces}
        return {"type": "Tuple", "spaces": list(spaces)}


def _describe_head(
    call: HeadCall, output: Any, prefix: str, key: str | int, returned: graphs.Tensors
) -> ModelHead:
    return ModelHead(
        label=_label(call.head),
        prefix=prefix,
        key=key,
        action_space=call.head.describe_actions(),
        sample=tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), output["sample"]),
        row_rank=output["valid"].shape.rank,
        params_dtype=output["total_log_probs"].dtype,
        params_widths=tuple(part.params_size for part in call.head.leaves()),
        has_density=call.distribution.has_density,
        probability=_probability(call.distribution, output),
        has_computed_limits=isinstance(call.features, list | tuple)
        or any(
            tf.is_symbolic_tensor(source := graphs.origin(mask)) and source.op.type != "Placeholder"
            for _, mask in leaves(call.action_mask)
        ),
        is_action_changed=any(
            graphs.origin(returned[tensor_name((prefix, "sample", *path))], graphs.LAYOUT_OPS)
            is not graphs.origin(part, graphs.LAYOUT_OPS)
            for path, part in leaves(output["sample"])
        ),
    )


def _probability(distribution: Distribution, output: Any) -> str:
    # A binned action is real with an integer raw sample, and a Gumbel-softmax's is the reverse.
    samples = (tf.nest.flatten(output[key]) for key in ("sample", "raw_sample"))
    continuous = [
        leaf
        for leaf, sample, raw in zip(distribution.leaves(), *samples, strict=False)
        if sample.dtype.is_floating and raw.dtype.is_floating and not leaf.has_mass
    ]
    if not continuous:
        return "mass"
    return "density" if all(leaf.has_density for leaf in continuous) else "none"


def _label(head: PolicyHead) -> str:
    inner = sorted({type(part).__name__ for part in layers_within(head, PolicyHead)})
    return f"{type(head).__name__} {head.name!r}" + (f" (of {', '.join(inner)})" if inner else "")


def _depends_on(output: Any, earlier_outputs: Sequence[Any]) -> bool:
    actions = keras.tree.flatten([(x["sample"], x["raw_sample"]) for x in earlier_outputs])
    sources = graphs.ancestors([output["total_log_probs"]])
    return any(action.op in sources for action in actions)
