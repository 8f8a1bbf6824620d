"""Shows a run's progress in the terminal."""

from __future__ import annotations

import contextlib
import statistics
import sys

import numpy as np
from tqdm import tqdm

from tf_policy_dists.training.callbacks.callback import Callback, Interval
from tf_policy_dists.training.data.episodes import Episodes
from tf_policy_dists.training.runs.behavior_run import BehaviorRun


class Progress(Callback):
    """A progress bar, and a line for each summary and each evaluation."""

    def __init__(self) -> None:
        self._bar = tqdm(disable=True)
        self._returns: list[float] = []

    def on_start(self, run: BehaviorRun) -> None:
        total = run.settings.max_steps
        self._bar = tqdm(
            desc=run.behavior, total=total, initial=run.steps, unit="step", disable=None
        )
        self._interval = Interval(run.settings.summary_freq, run.steps)
        self._shown_steps = self._reported_at = run.steps

    def on_episodes_end(self, run: BehaviorRun, episodes: Episodes) -> None:
        self._returns += episodes.rewards.tolist()

    def on_step(self, run: BehaviorRun) -> None:
        self._bar.update(run.steps - self._shown_steps)
        self._shown_steps = run.steps
        if self._interval.has_passed(run.steps):
            self._report(run)

    def on_evaluation(self, run: BehaviorRun, returns: np.ndarray) -> None:
        _write(run, f"evaluation return {returns.mean():.2f} over {len(returns)} episodes")

    def on_end(self, run: BehaviorRun) -> None:
        if run.steps > self._reported_at:
            self._report(run)
        self.close()

    def close(self) -> None:
        self._bar.close()

    def _report(self, run: BehaviorRun) -> None:
        if returns := self._returns:
            text = f"mean return {statistics.fmean(returns):.2f} over {len(returns)} episodes"
        else:
            text = "no episode ended"
        _write(run, text if run.window is None else f"{text}, Elo {run.window.rating.elo:.0f}")
        self._returns, self._reported_at = [], run.steps


def _write(run: BehaviorRun, text: str) -> None:
    # A closed terminal, or a `tee` that Ctrl-C has ended, must not cost the run its export.
    with contextlib.suppress(OSError):
        tqdm.write(f"{run.behavior}, step {run.steps}: {text}", file=sys.stderr)
