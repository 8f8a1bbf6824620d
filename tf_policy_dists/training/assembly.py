"""Builds one behaviour's networks and algorithm, and loads the checkpoint that it starts from."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import keras

from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.model.sublayers import with_sublayers
from tf_policy_dists.spaces.actions import head_for_space
from tf_policy_dists.storage import local_path
from tf_policy_dists.training.algorithms.algorithm import Algorithm, Setup
from tf_policy_dists.training.algorithms.table import ALGORITHMS
from tf_policy_dists.training.checkpoints.architecture import (
    shaping_settings,
    shaping_signal_settings,
)
from tf_policy_dists.training.checkpoints.files import Checkpoint, final_checkpoint, find_checkpoint
from tf_policy_dists.training.checkpoints.header import Header
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.envs.environment import Behavior
from tf_policy_dists.training.networks.builder import NetworkBuilder
from tf_policy_dists.training.networks.design import ModelNormalizers, NetworkDesign
from tf_policy_dists.training.networks.policy_network import PolicyNetwork
from tf_policy_dists.training.networks.user_model import adopt_model, choose_normalizers
from tf_policy_dists.training.rewards.reward_signal import SignalSetup
from tf_policy_dists.training.rewards.table import REWARD_SIGNALS
from tf_policy_dists.training.run_folder import RunFolder
from tf_policy_dists.training.settings.behavior import BehaviorSettings

Custom: TypeAlias = keras.Model | PolicyHead | None


def make_header(
    behavior: Behavior,
    settings: BehaviorSettings,
    custom: Custom,
    source: Checkpoint | None,
    cluster: Cluster,
) -> Header:
    """Decides how the networks are built: as in the `source` checkpoint, if there is one."""
    is_unity = behavior.channels_last  # No other kind of environment states its images' layout.
    if source is None:
        design = NetworkDesign(for_unity=is_unity)
        normalizers = choose_normalizers(custom)
    else:
        design, normalizers = source.header.design, source.header.model_normalizers
    # Only the chief reads checkpoints.
    version, for_unity, choice = cluster.from_chief([design.version, design.for_unity, normalizers])
    return Header(
        trainer_type=settings.trainer_type,
        network_settings=shaping_settings(settings.network_settings),
        reward_signals=shaping_signal_settings(settings.reward_signals),
        design=NetworkDesign(int(version), bool(for_unity)),
        model_normalizers=ModelNormalizers(int(choice)),
        is_unity=is_unity,
        is_evaluated=settings.evaluation is not None,
    )


def make_algorithm(
    behavior: Behavior,
    settings: BehaviorSettings,
    mask: Any,
    custom: Custom,
    header: Header,
    cluster: Cluster,
) -> Algorithm:
    """Builds the networks and their algorithm, around the user's `custom` model or head if any."""
    algorithm = ALGORITHMS[settings.trainer_type]
    if cluster.size > 1 and not algorithm.supports_workers:
        raise ValueError(
            f"Only PPO runs on several workers. For {settings.trainer_type.upper()}, unset "
            "TF_CONFIG."
        )
    sensor_types = behavior.sensor_types if header.design.reads_sensor_types else {}
    builder = NetworkBuilder(settings.network_settings, header.design, sensor_types)
    signal_settings = settings.reward_signals.in_use
    space = behavior.observation_space
    if custom is None or isinstance(custom, PolicyHead):
        head = custom or _standard_head(behavior, settings, algorithm.is_on_policy)
        shares_critic = getattr(settings.hyperparameters, "shared_critic", False)
        model = builder.policy(space, mask, head, len(signal_settings) if shares_critic else 0)
        policy = PolicyNetwork(model, space, mask)
    else:
        policy = adopt_model(custom, space, mask, builder, header.model_normalizers)
        if policy.contract.roles.masks and mask is None and header.design.requires_masks:
            raise ValueError(
                "`model` takes an action mask, and the environment gives none. Give it as "
                "info['action_mask'], with all Trues if every action is allowed."
            )
    if policy.contract.roles.states and not algorithm.supports_memory:
        raise ValueError(
            f"{settings.trainer_type.upper()} can't train a recurrent policy. Remove `memory` from "
            "the settings or the state from `model`, or use PPO."
        )
    # As in Keras, one layer that XLA can't compile turns XLA off.
    if not all(x.supports_jit for x in with_sublayers(policy.model)):
        settings = settings.model_copy(update={"jit_compile": False})
    setup = SignalSetup(behavior.action_space, policy, builder, cluster, settings.jit_compile)
    signals = [REWARD_SIGNALS[key](block, setup) for key, block in signal_settings.items()]
    return algorithm(Setup(settings, behavior.action_space, policy, builder, signals, cluster))


def initial_checkpoint(
    names: Sequence[str], init_path: str | None, other_run: RunFolder | None, is_only_behavior: bool
) -> Checkpoint | None:
    """The checkpoint that `init_path`, or else the run of `initialize_from`, gives a behaviour.

    `names` are those that the behaviour may have in the other run, the most exact first.
    """
    if init_path is not None:
        return _checkpoint_at(local_path(init_path))
    if other_run is None:
        return None
    for name in names:
        if checkpoint := final_checkpoint(other_run.behavior_folder(name)):
            return checkpoint
    folders = other_run.behavior_folders()
    if is_only_behavior and len(folders) == 1:
        return find_checkpoint(folders[0])
    raise FileNotFoundError(
        f"`initialize_from` names {other_run.path}, which has no checkpoint of this trainer for "
        f"{names[0]!r}. Give the id of an earlier run in the same results folder, or set init_path."
    )


def _checkpoint_at(path: Path) -> Checkpoint:
    if not path.is_dir():
        raise ValueError(
            "`init_path` must be the folder of a run, a behaviour or a checkpoint of this trainer, "
            f"such as results/RUN_ID. Received: {path}. ML-Agents' .pt files can't be read; give a "
            ".keras file's model as `model`."
        )
    return find_checkpoint(path)


def _standard_head(behavior: Behavior, settings: BehaviorSettings, on_policy: bool) -> PolicyHead:
    options = settings.network_settings.head
    try:
        if behavior.make_head is not None:
            return behavior.make_head(settings.trainer_type, **options)
        # As in ML-Agents, PPO's sigma is a free vector, and SAC's depends on the observation.
        usual: dict[str, Any] = {"condition_sigma": not on_policy}
        return head_for_space(behavior.action_space, **(usual | options))
    except TypeError as error:
        raise ValueError(f"Can't make a head with the options {options}. {error}") from error
