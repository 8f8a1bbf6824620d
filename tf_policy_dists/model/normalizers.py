"""Keeps a user's model together with the normalisers that the trainer put in front of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import keras

from tf_policy_dists.layers.normalization import RunningNormalizer
from tf_policy_dists.layers.space_input import Bounds, SpaceInput
from tf_policy_dists.layers.training_record import KeepsTrainingRecord, TrainingRecord
from tf_policy_dists.model.signature import declared_signature
from tf_policy_dists.model.sublayers import layers_within

if TYPE_CHECKING:
    from tf_policy_dists.model.contract import Contract

Normalizers = Mapping[str, RunningNormalizer]


def training_record(model: keras.Model) -> TrainingRecord | None:
    """What `train` or `fit` recorded in the heads of `model`; None if neither has trained it."""
    records = [head.training_record for head in layers_within(model, KeepsTrainingRecord)]
    return max(filter(None, records), key=lambda record: len(record.normalizers), default=None)


def record_training(model: keras.Model, added: Normalizers) -> None:
    """Records that `model` is being trained, behind the normalisers `added` by input name."""
    # If `model` holds its normalisers, as an earlier run's result does, keep that run's record:
    # the user's model inside `model` still needs them.
    keeps_earlier = not added and bool(layers_within(model, RunningNormalizer))
    for head in layers_within(model, KeepsTrainingRecord):
        if head.training_record is None or not keeps_earlier:
            head.training_record = TrainingRecord(dict(added))


def record_fitting(model: keras.Model) -> None:
    """Records that `fit` trains `model`. Raises if its weights expect other inputs than it gets."""
    if names := list(_left_behind(model)):
        raise ValueError(
            f"`train` trained this model behind a normaliser of {names}, which `fit` would leave "
            "out. Fit the `model` of that run's result, which has the normaliser."
        )
    record_training(model, {})


def missing_normalizers(contract: Contract) -> Normalizers:
    """The normalisers that a model was trained behind and doesn't hold, by input name."""
    normalizers, inputs = _left_behind(contract.model), contract.roles.observations
    if len(normalizers) == len(inputs) == 1:  # A lone input may have been renamed since.
        normalizers = dict(zip(inputs, normalizers.values(), strict=True))
    for name, normalizer in normalizers.items():
        shape = tuple(normalizer.mean.shape)
        if name not in inputs or not contract.input_specs[name].shape[1:].is_compatible_with(shape):
            raise ValueError(
                f"The head of `model` was trained behind a normaliser of the input {name!r} with "
                f"rows of shape {shape}, and `model` has no such input. Build on the `model` of "
                "that run's result, which has the normaliser, or use a new head."
            )
    return normalizers


def behind_normalizers(contract: Contract, normalizers: Normalizers) -> keras.Model:
    """A model with the same tensors and weights, whose inputs first pass through `normalizers`."""
    signature = declared_signature(contract.model) or contract.nest(contract.input_specs)
    names = contract.nest({x: x for x in (*contract.input_specs, *contract.control_inputs)})
    raw = keras.tree.map_structure(
        lambda name, spec: _input_like(spec, contract.bounds.get(name)), names, signature
    )
    scaled = keras.tree.map_structure(
        lambda name, x: normalizers[name](x) if name in normalizers else x, names, raw
    )
    outputs = contract.model(scaled)
    if isinstance(outputs, list | tuple):
        outputs = _with_output_names(outputs, contract)
    return keras.Model(raw, outputs)


def _left_behind(model: keras.Model) -> Normalizers:
    """The normalisers that the heads were trained behind, unless `model` holds its own."""
    record = training_record(model)
    if record is None or layers_within(model, RunningNormalizer):
        return {}
    return record.normalizers


def _input_like(spec: Any, bounds: Bounds | None) -> keras.KerasTensor:
    name = spec.name and spec.name.replace("/", "_")
    if bounds:  # An export checks a Discrete observation against them.
        layer = SpaceInput(None, bounds, shape=spec.shape[1:], dtype=spec.dtype.name, name=name)
        return layer.output
    return keras.Input(spec.shape[1:], dtype=spec.dtype.name, name=name)


def _with_output_names(outputs: Any, contract: Contract) -> Any:
    """Restores the names of the state and value outputs in a list, which nesting a model loses."""
    needed = {*contract.roles.states.values(), contract.roles.value}
    layer_names = getattr(contract.model, "output_names", None)
    if not layer_names:
        return outputs
    named = [
        keras.layers.Identity(name=name, dtype=x.dtype)(x) if name in needed else x
        for name, x in zip(layer_names, keras.tree.flatten(outputs), strict=True)
    ]
    return keras.tree.pack_sequence_as(outputs, named)
