"""What a checkpoint records beside its variables, in `checkpoint.json`."""

from __future__ import annotations

from typing import Any

import pydantic

from tf_policy_dists.training.networks.design import ModelNormalizers, NetworkDesign

FORMAT_VERSION = 3


class SelfPlayState(pydantic.BaseModel):
    """How far one behaviour's self-play has come. The snapshots' weights are in `state.npz`.

    Attributes:
        elo: The rating of the latest policy.
        snapshot_elos: That of each snapshot in the window, oldest first.
        saved_at: The behaviour's step count at its newest snapshot.
        learning_team: The team that is learning, whichever behaviours it has.
        team_changes: How often the learning team has changed.
        team_changed_at: The behaviour's step count at the last change.
        opponent_steps: Its steps as an opponent since the last swap.
    """

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)

    elo: float
    snapshot_elos: list[float]
    saved_at: int
    learning_team: int | None
    team_changes: int
    team_changed_at: int
    opponent_steps: int


class Header(pydantic.BaseModel):
    """What a checkpoint knows beside its variables.

    Attributes:
        steps: The agent steps so far.
        returns: The returns of the latest training episodes.
        network_settings: The settings that shaped the networks.
        reward_signals: The signals in use, each with the settings that shaped its networks.
        design: The rules by which the networks were built.
        model_normalizers: What a user's own model, if there was one, was trained behind.
        is_unity: Whether the run trained in a Unity environment.
        is_evaluated: Whether the run keeps a best policy.
        lessons: The lesson that each parameter with a curriculum is in.
        mean_return: The evaluation's result, in the checkpoint of a best policy.
        self_play: The ratings and counters of a run with self-play.
    """

    model_config = pydantic.ConfigDict(frozen=True, ser_json_inf_nan="constants")

    format_version: int = FORMAT_VERSION
    trainer_type: str
    steps: int = 0
    returns: list[float] = []
    network_settings: dict[str, Any] = {}
    reward_signals: dict[str, dict[str, Any]] = {"extrinsic": {}}
    design: NetworkDesign
    model_normalizers: ModelNormalizers
    is_unity: bool
    is_evaluated: bool = False
    lessons: dict[str, int] = {}
    mean_return: float | None = None
    self_play: SelfPlayState | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Format 2 told how its networks were built by three flags, and format 1 had one way."""
        if stored.get("format_version", FORMAT_VERSION) > 2:
            return stored
        # Only Unity's runs, and those that came from format 1, had `channels_last`.
        channels_last = stored.get("channels_last", True)
        version = 1 if channels_last and not stored.get("reads_sensor_types") else 2
        is_unity = channels_last and version == 2
        may_wrap = stored.get("may_wrap_model", True)
        return stored | {
            "design": NetworkDesign(version, is_unity),
            "model_normalizers": ModelNormalizers.NEW if may_wrap else ModelNormalizers.NONE,
            "is_unity": is_unity,
        }
