"""Prepares a user's own model for training: declares its inputs, and normalises observations."""

from __future__ import annotations

import logging
from typing import Any

import gymnasium
import keras
import numpy as np

from tf_policy_dists.layers.continuous.row_bounds import RowBoundsHead
from tf_policy_dists.layers.discrete.pointer import PointerHead
from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.layers.normalization import RunningNormalizer
from tf_policy_dists.model.normalizers import (
    Normalizers,
    behind_normalizers,
    missing_normalizers,
    training_record,
)
from tf_policy_dists.model.policy_model import PolicyModel
from tf_policy_dists.model.signature import declared_signature
from tf_policy_dists.model.sublayers import layers_within
from tf_policy_dists.spaces.observations import inputs_for_space
from tf_policy_dists.specs.action_spaces import has_open_sizes
from tf_policy_dists.training.networks.builder import NetworkBuilder
from tf_policy_dists.training.networks.design import ModelNormalizers
from tf_policy_dists.training.networks.policy_network import PolicyNetwork

logger = logging.getLogger(__name__)


def choose_normalizers(model: Any) -> ModelNormalizers:
    """What a new run puts in front of `model`, so that trained weights get the inputs they had."""
    if not isinstance(model, keras.Model):
        return ModelNormalizers.NEW
    record = training_record(model)
    if record is None:
        return ModelNormalizers.NONE if _was_trained_elsewhere(model) else ModelNormalizers.NEW
    if not record.normalizers:
        return ModelNormalizers.NONE
    # A run that ended before its first update has left normalisers without statistics.
    has_statistics = any(layer.count.numpy() for layer in record.normalizers.values())
    return ModelNormalizers.KEPT if has_statistics else ModelNormalizers.NEW


def adopt_model(
    model: keras.Model,
    space: gymnasium.Space,
    mask: Any,
    builder: NetworkBuilder,
    choice: ModelNormalizers = ModelNormalizers.NEW,
) -> PolicyNetwork:
    """Connects `model` to the environment, behind the normalisers that it should have.

    Args:
        model: What the user gave as `model`.
        space: One agent's observation.
        mask: One batch of action masks, or None.
        builder: Owns any new normalisers.
        choice: From `choose_normalizers`, or from the checkpoint that the run starts from.
    """
    if builder.settings.points_at is not None:
        raise ValueError(
            "network_settings.points_at shapes the standard network, which `model` replaces. "
            "Remove points_at and end `model` in a PointerHead, or leave out `model`."
        )
    policy = PolicyNetwork(_with_declared_inputs(model, space, mask), space, mask)
    try:
        keras.saving.serialize_keras_object(policy.model)
    except NotImplementedError as error:
        raise ValueError(f"Keras can't save `model` in a checkpoint. {error}") from None
    vectors = _inputs_to_normalize(policy, builder)
    if layers_within(model, RunningNormalizer):
        return policy
    if choice is ModelNormalizers.KEPT:
        # A resumed run may be given a new model. The statistics then come from its checkpoint.
        kept = missing_normalizers(policy.contract) or {x: RunningNormalizer() for x in vectors}
        return _wrapped(policy, kept, space, mask)
    if not builder.settings.normalize:
        return policy
    if choice is ModelNormalizers.NONE:
        if vectors:
            logger.warning(
                "`model` has trained weights and no normaliser, so `normalize` is not applied. "
                "If they come from a run with a normaliser, build on the `model` of its result."
            )
        return policy
    if layers_within(model, RowBoundsHead):
        logger.warning("`normalize` is not applied: it would rescale the RowBoundsHead's bounds.")
        return policy
    if raw := sorted(policy.contract.mask_sources & policy.spaces.keys() - {*vectors}):
        logger.info("`normalize` leaves %s alone, since `model` computes a mask from them.", raw)
    if vectors:
        logger.warning(
            "`model` is trained behind a normaliser of %s. To call the policy on raw observations, "
            "use the result's model, or set network_settings.normalize to false.",
            vectors,
        )
    return _wrapped(policy, {name: builder.normalizer(name) for name in vectors}, space, mask)


def _inputs_to_normalize(policy: PolicyNetwork, builder: NetworkBuilder) -> list[str]:
    """The model's float vector observations, without those whose meaning rescaling would change."""
    contract, specs = policy.contract, policy.contract.input_specs
    # A pointer from `head_for_space` describes a space of fixed size, so look for the layer too.
    has_lists = has_open_sizes(contract.action_space) or layers_within(policy.model, PointerHead)
    raw = set(contract.limit_inputs if has_lists else ())
    if builder.design.keeps_mask_sources_raw:
        raw = set(contract.mask_sources)
        has_lists = has_lists or layers_within(policy.model, keras.layers.Masking)
    if has_lists:
        # Statistics for each position would tell a list's items apart, fix their number, and turn
        # its padding into items.
        raw |= {x for x, spec in specs.items() if spec.shape.rank > 2 or None in spec.shape[1:]}
    return [
        name
        for name, space in policy.spaces.items()
        if builder.is_vector(space, policy.observation_paths[name])
        and specs[name].dtype.is_floating
        and name not in raw
    ]


def _wrapped(
    policy: PolicyNetwork, normalizers: Normalizers, space: gymnasium.Space, mask: Any
) -> PolicyNetwork:
    if rescaled := sorted(normalizers.keys() & policy.contract.mask_sources):
        logger.warning(
            "`model` computes a mask from %s, but was first trained behind a normaliser of them, "
            "so the mask sees rescaled values. For a right mask, train a new model in a new run.",
            rescaled,
        )
    model = behind_normalizers(policy.contract, normalizers)
    if isinstance(policy.model, PolicyModel):
        model = PolicyModel(model, state=policy.contract.roles.states)
    return PolicyNetwork(model, space, mask, normalizers)


def _was_trained_elsewhere(model: keras.Model) -> bool:
    """Whether a layer has left its initial weights, though `model` has no record of training.

    Only `train` and `fit` leave a record, and only in a head. So a model that a user's own loop
    has trained has none, and nor does a trained encoder under a new head.
    """
    layers = layers_within(model, keras.Layer)
    return any(_kernel_has_changed(layer) and _bias_has_changed(layer) for layer in layers)


def _kernel_has_changed(layer: keras.Layer) -> bool:
    """Whether the kernel differs from its initializer's draw, which repeats at each call.

    A layer that was saved and loaded has a new initializer, so there the kernel always differs.
    """
    kernel, draw = getattr(layer, "kernel", None), getattr(layer, "kernel_initializer", None)
    if not isinstance(kernel, keras.Variable) or draw is None:
        return False
    return not np.array_equal(kernel.numpy(), draw(kernel.shape, dtype=kernel.dtype))


def _bias_has_changed(layer: keras.Layer) -> bool:
    """Whether a bias that starts at zero has moved. True for a dense layer without a bias."""
    if getattr(layer, "bias", None) is None:
        return isinstance(layer, keras.layers.Dense | PolicyHead)
    # An LSTM starts its forget gate at 1, and a Gaussian head may keep log sigma in its bias.
    initializers = (getattr(layer, f"{name}_initializer", None) for name in ("bias", "log_sigma"))
    starts_at_zero = not getattr(layer, "unit_forget_bias", False) and all(
        isinstance(each, keras.initializers.Zeros | None) for each in initializers
    )
    return starts_at_zero and bool(np.any(layer.bias.numpy()))


def _with_declared_inputs(model: Any, space: gymnasium.Space, mask: Any) -> keras.Model:
    """`model`, with the standard network's inputs if it is subclassed and declares none."""
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"`model` must be a Keras model or a tpd.PolicyModel. Received: {model!r}. To continue "
            "from a file, give keras.saving.load_model(path)."
        )
    if declared_signature(model) is not None:
        return model
    if isinstance(model, PolicyModel) and "input_signature" in model.get_config():
        return model
    inputs = inputs_for_space(space)
    if mask is not None:
        masks = keras.tree.map_structure(
            lambda part: None if part is None else keras.Input(np.shape(part)[1:]), mask
        )
        inputs = {"observation": inputs, "action_mask": masks}
    return PolicyModel(model, input_signature=inputs)
