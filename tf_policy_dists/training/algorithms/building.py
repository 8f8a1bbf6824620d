"""Builds a behaviour's policy, its reward signals, and the algorithm that trains them."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping
from typing import Any

import keras

from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.training.algorithms.algorithm import Algorithm, AlgorithmSetup
from tf_policy_dists.training.algorithms.table import ALGORITHMS
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.envs.environment import Behavior
from tf_policy_dists.training.gradients.compilation import should_use_xla
from tf_policy_dists.training.gradients.weights import SavedVariables
from tf_policy_dists.training.networks.builder import NetworkBuilder
from tf_policy_dists.training.networks.design import ModelNormalizers, NetworkDesign
from tf_policy_dists.training.networks.pointing import head_for_entities
from tf_policy_dists.training.networks.policy_network import PolicyNetwork
from tf_policy_dists.training.networks.user_model import adopt_model
from tf_policy_dists.training.rewards.learned_signal import LearnedSignal
from tf_policy_dists.training.rewards.reward_signal import SignalSetup
from tf_policy_dists.training.rewards.table import REWARD_SIGNALS
from tf_policy_dists.training.settings.behavior import BehaviorSettings


def build_algorithm(
    behavior: Behavior,
    settings: BehaviorSettings,
    mask: Any,
    custom: keras.Model | PolicyHead | None,
    design: NetworkDesign,
    normalizers: ModelNormalizers,
    cluster: Cluster,
) -> Algorithm:
    """Builds the networks and their algorithm, around the user's `custom` model or head if any."""
    algorithm = ALGORITHMS[settings.trainer_type]
    sensor_types = behavior.sensor_types if design.reads_sensor_types else {}
    builder = NetworkBuilder(settings.network_settings, design, sensor_types)
    signal_settings = settings.reward_signals.in_use
    space = behavior.observation_space
    if custom is None or isinstance(custom, PolicyHead):
        options = settings.network_settings.head
        make_default = functools.partial(_default_head, algorithm, behavior)
        if settings.network_settings.points_at is None:
            head = custom or make_default(options)
        else:
            head = head_for_entities(behavior.action_space, options, make_default, custom)
        shares_critic = getattr(settings.hyperparameters, "shared_critic", False)
        model = builder.policy(space, mask, head, len(signal_settings) if shares_critic else 0)
        policy = PolicyNetwork(model, space, mask)
    else:
        policy = adopt_model(custom, space, mask, builder, normalizers)
        if policy.contract.roles.masks and mask is None and design.requires_masks:
            raise ValueError(
                "`model` takes an action mask, and the environment gives none. Give it as "
                "info['action_mask'], with all Trues if every action is allowed."
            )
    if policy.contract.roles.states and not algorithm.supports_memory:
        raise ValueError(
            f"{settings.trainer_type.upper()} can't train a recurrent policy. Remove `memory` from "
            "the settings or the state from `model`, or use PPO."
        )
    shared: dict[str, Any] = {
        "action_space": behavior.action_space,
        "policy": policy,
        "builder": builder,
        "cluster": cluster,
        "in_xla": should_use_xla(settings, policy, cluster),
        "saved": SavedVariables(),
    }
    setup = SignalSetup(**shared)
    signals = [REWARD_SIGNALS[key](block, setup) for key, block in signal_settings.items()]
    built = algorithm(AlgorithmSetup(settings=settings, reward_signals=signals, **shared))
    setup.saved.is_closed = True
    _check_complete(built)
    return built


def _check_complete(algorithm: Algorithm) -> None:
    """Raises if the constructor of a user's algorithm or signal has left something out."""
    steps = getattr(algorithm, "steps_per_update", None)
    if not isinstance(steps, numbers.Real) or not steps > 0:  # type: ignore[operator]
        raise ValueError(
            f"{type(algorithm).__name__} must set `steps_per_update` to a positive number, not "
            f"{steps!r}. Set it in __init__, for example to the `buffer_size`."
        )
    for signal in algorithm.setup.reward_signals:
        if isinstance(signal, LearnedSignal) and not hasattr(signal, "gradient_loop"):
            raise ValueError(
                f"{type(signal).__name__} has no weights to train. At the end of its __init__, "
                'call self.prepare({"name": network.weights}).'
            )


def _default_head(
    algorithm: type[Algorithm], behavior: Behavior, options: Mapping[str, Any]
) -> PolicyHead:
    try:
        return algorithm.default_head(behavior, **options)
    except TypeError as error:
        raise ValueError(f"Can't make a head with the options {options}. {error}") from error
