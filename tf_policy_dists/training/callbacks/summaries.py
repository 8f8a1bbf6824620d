"""Writes summaries to TensorBoard, under ML-Agents' tags, and to progress.csv."""

from __future__ import annotations

import collections
import logging
import time
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb

from tf_policy_dists.training.callbacks.callback import Callback, Interval
from tf_policy_dists.training.callbacks.progress_table import ProgressTable
from tf_policy_dists.training.data.episodes import Episodes
from tf_policy_dists.training.envs.vector.infos import numbers_in
from tf_policy_dists.training.runs.behavior_run import BehaviorRun
from tf_policy_dists.training.runs.run_folder import PROGRESS_FILE

logger = logging.getLogger(__name__)

RETURN = "Environment/Cumulative Reward"
# An `info` with keys that keep changing would otherwise add columns without end.
MAX_INFO_TAGS = 200
MAX_INFO_DEPTH = 4


class Summaries(Callback):
    """Every `summary_freq` steps, writes the mean of each value since the last summary.

    An evaluation is written at its own step.
    """

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = collections.defaultdict(list)
        self._evaluation: dict[str, float] = {}
        self._info_tags: set[str] = set()
        self._run: BehaviorRun | None = None

    def on_start(self, run: BehaviorRun) -> None:
        self._table = ProgressTable(run.folder / PROGRESS_FILE, run.steps)
        self._writer = tf.summary.create_file_writer(str(run.folder))
        self._interval = Interval(run.settings.summary_freq, run.steps)
        self._run, self._last_step, self._last_time = run, run.steps, time.perf_counter()

    def on_episodes_end(self, run: BehaviorRun, episodes: Episodes) -> None:
        values, earned = self._values, episodes.rewards
        values[RETURN] += earned.tolist()
        if (has_group := ~np.isnan(episodes.group_rewards)).any():
            earned = earned + np.nan_to_num(episodes.group_rewards)
            if stayed := episodes.group_rewards[has_group & ~episodes.left_early].tolist():
                values["Environment/Group Cumulative Reward"] += stayed
        if extrinsic := run.settings.reward_signals.extrinsic:
            values["Policy/Extrinsic Reward"] += (earned * extrinsic.strength).tolist()
        # ML-Agents leaves out the last step.
        values["Environment/Episode Length"] += (episodes.lengths - 1).tolist()
        for tag, numbers in numbers_in(episodes.infos or (), "Info", MAX_INFO_DEPTH):
            if tag in self._info_tags or self._admit(tag):
                values[tag] += numbers

    def on_update(self, run: BehaviorRun, metrics: Mapping[str, float]) -> None:
        for tag, value in metrics.items():
            self._values[tag].append(value)

    def on_evaluation(self, run: BehaviorRun, returns: np.ndarray) -> None:
        self._evaluation = {
            "Evaluation/Mean Return": float(returns.mean()),
            "Evaluation/Return Standard Deviation": float(returns.std()),
        }

    def on_step(self, run: BehaviorRun) -> None:
        is_due = self._interval.has_passed(run.steps)
        if is_due or self._evaluation:
            self._write(run, with_means=is_due)

    def on_end(self, run: BehaviorRun) -> None:
        self.close()

    def close(self) -> None:
        """Writes what is left, which after an error is the best clue to its cause."""
        if (run := self._run) is not None:
            self._run = None
            self._write(run, with_means=run.steps > self._last_step)
            self._writer.close()

    def _admit(self, tag: str) -> bool:
        if len(self._info_tags) == MAX_INFO_TAGS:
            return False
        self._info_tags.add(tag)
        if len(self._info_tags) == MAX_INFO_TAGS:
            logger.warning("Only the first %d numbers in `info` are summarised.", MAX_INFO_TAGS)
        return True

    def _write(self, run: BehaviorRun, with_means: bool) -> None:
        step = run.steps
        row, histograms = run.statistics.take() if with_means else ({}, {})
        if with_means and RETURN in self._values:
            histograms[RETURN] = self._values[RETURN]
        row |= (self._take_means(step) if with_means else {}) | self._evaluation
        self._evaluation = {}
        if not row:
            return
        # Made in NumPy, since `tf.summary.histogram` alone takes as long as a small update.
        summaries = [scalar_pb(tag, value) for tag, value in row.items()]
        for tag, values in histograms.items():
            summaries.append(histogram_pb(f"{tag}_hist", np.extract(np.isfinite(values), values)))
        with self._writer.as_default(step):
            tf.summary.experimental.write_raw_pb([x.SerializeToString() for x in summaries])
        self._writer.flush()
        self._table.append(step, row)

    def _take_means(self, step: int) -> dict[str, float]:
        means = {tag: sum(values) / len(values) for tag, values in self._values.items()}
        self._values.clear()
        now = time.perf_counter()
        means["Performance/Steps per Second"] = (step - self._last_step) / (now - self._last_time)
        self._last_step, self._last_time = step, now
        return means
