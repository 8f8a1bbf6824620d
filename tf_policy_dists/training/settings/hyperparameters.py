"""The settings under `hyperparameters`, for each algorithm."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from tf_policy_dists.training.settings.section import (
    Count,
    Fraction,
    Integer,
    NonNegative,
    Number,
    Positive,
    Schedule,
    Section,
    at_most,
)

BatchSize = Annotated[Count, at_most(10**7)]
BufferSize = Annotated[Count, at_most(10**8)]


class Hyperparameters(Section):
    """The keys under `hyperparameters` that every algorithm has.

    It is a frozen Pydantic model. A subclass adds a key, or changes a default, with a line such as
    `beta: float = 0.01`. A key that no class declares is refused.
    """

    batch_size: BatchSize = 1024
    buffer_size: BufferSize = 10240
    learning_rate: NonNegative = 3e-4
    learning_rate_schedule: Schedule = "linear"

    def implied_values(self) -> dict[str, Any]:
        """The value in effect for each key whose default is another key's value."""
        return {}


class PpoHyperparameters(Hyperparameters):
    place = "'hyperparameters' with trainer_type ppo or poca"

    beta: NonNegative = 0.005
    beta_schedule: Schedule | None = None
    epsilon: Positive = 0.2
    epsilon_schedule: Schedule | None = None
    lambd: Fraction = 0.95
    num_epoch: Annotated[Count, at_most(10_000)] = 3
    shared_critic: bool = False

    # A Unity run gets "per_dimension" for these two, from defaults.py.
    ratio: Literal["total", "per_dimension"] = "total"
    entropy: Literal["total", "per_dimension"] = "total"
    clip_value_loss: bool = True
    value_coefficient: NonNegative = 0.5
    max_gradient_norm: Positive | None = None
    normalize_rewards: bool = False
    target_kl: Positive | None = None

    def implied_values(self) -> dict[str, Any]:
        keys = ("beta_schedule", "epsilon_schedule")
        return {key: getattr(self, key) or self.learning_rate_schedule for key in keys}


class PocaHyperparameters(PpoHyperparameters):
    @field_validator("shared_critic")
    @classmethod
    def _refuse_sharing(cls, is_shared: bool) -> bool:
        if is_shared:
            raise ValueError("must be false for POCA, whose critic reads the whole group")
        return is_shared


class OffPolicyHyperparameters(Hyperparameters):
    """The keys that an `OffPolicyAlgorithm` reads. They are SAC's, without `init_entcoef`."""

    batch_size: BatchSize = 128
    buffer_size: BufferSize = 50000
    learning_rate_schedule: Schedule = "constant"
    buffer_init_steps: Annotated[Integer, Field(ge=0), at_most(10**18)] = 0
    tau: Fraction = 0.005
    steps_per_update: Annotated[Number, Field(ge=1e-4)] = 1.0
    # None stands for `steps_per_update`.
    reward_signal_steps_per_update: Annotated[Number, Field(ge=1e-4)] | None = None
    # Which checkpoints hold the buffer: only the newest, each, or none.
    save_replay_buffer: bool | Literal["newest"] = "newest"

    def implied_values(self) -> dict[str, Any]:
        steps = self.reward_signal_steps_per_update or self.steps_per_update
        return {"reward_signal_steps_per_update": steps}


class SacHyperparameters(OffPolicyHyperparameters):
    place = "'hyperparameters' with trainer_type sac"

    init_entcoef: Positive = 1.0
