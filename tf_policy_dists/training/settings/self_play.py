"""The settings under `self_play`, with ML-Agents' names and defaults."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator

from tf_policy_dists.training.settings.section import (
    Fraction,
    Number,
    Section,
    StepCount,
    none_if_off,
)

NO_EVALUATION = (
    "can't be combined with `self_play`: a return against itself doesn't show which policy is "
    "best. Remove it, and run `tf-policy-dists evaluate` on the export"
)


class SelfPlaySettings(Section):
    place = "'self_play'"

    save_steps: StepCount = 20_000
    team_change: StepCount | None = None
    swap_steps: StepCount = 2000
    window: StepCount = 10
    play_against_latest_model_ratio: Fraction = 0.5
    initial_elo: Number = 1200.0

    @property
    def team_change_steps(self) -> int:
        """`team_change`, which by default is five times `save_steps`."""
        return self.team_change or 5 * self.save_steps


SelfPlaySetting = Annotated[SelfPlaySettings | None, BeforeValidator(none_if_off)]
