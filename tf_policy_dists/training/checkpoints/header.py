"""What a checkpoint records beside its variables, in `checkpoint.json`."""

from __future__ import annotations

from typing import Any

import pydantic

FORMAT_VERSION = 2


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
    """What a checkpoint knows beside its variables. The defaults describe format 1.

    Attributes:
        steps: The agent steps so far.
        returns: The returns of the latest training episodes.
        network_settings: The settings that shaped the networks.
        reward_signals: The signals in use, each with the settings that shaped its networks.
        channels_last: How images were read. See `image_layout`.
        may_wrap_model: Whether a user's own model could be put behind normalisers.
        reads_sensor_types: Whether the environment's goals and variable-length sensors got their
            own kinds of layer. Earlier runs read them as ordinary observations.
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
    channels_last: bool = True
    may_wrap_model: bool = True
    reads_sensor_types: bool = False
    is_evaluated: bool = False
    lessons: dict[str, int] = {}
    mean_return: float | None = None
    self_play: SelfPlayState | None = None
