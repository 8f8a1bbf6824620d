"""Moves each environment parameter through its lessons, by ML-Agents' rules."""

from __future__ import annotations

import collections
import logging
import statistics
from collections.abc import Mapping

from tf_policy_dists.training.callbacks.callback import Callback
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.data.episodes import Episodes
from tf_policy_dists.training.envs.environment import Environment
from tf_policy_dists.training.runs.behavior_run import BehaviorRun
from tf_policy_dists.training.settings.parameters import CompletionCriteria
from tf_policy_dists.training.settings.schema import Settings, without_team

logger = logging.getLogger(__name__)

# With `signal_smoothing`, the share of the previous step's measure in this step's.
_SMOOTHING = 0.25


class Curriculum(Callback):
    """Gives environments their parameters. One instance is a callback of all a run's behaviours.

    Args:
        settings: The run's settings.
        lessons: The lesson that each parameter starts in, if not its first. Only the chief's count.
        cluster: The chief decides when a lesson ends, and the other workers follow.

    Attributes:
        wants_reset: True once a lesson with `require_reset` has ended. The reset clears it.
    """

    def __init__(self, settings: Settings, lessons: Mapping[str, int], cluster: Cluster) -> None:
        self._settings, self._cluster = settings, cluster
        self._curricula = {
            name: parameter.curriculum
            for name, parameter in settings.environment_parameters.items()
        }
        self._lessons = self._from_chief(
            {name: min(lessons.get(name, 0), len(x) - 1) for name, x in self._curricula.items()}
        )
        self._smoothed = dict.fromkeys(self._curricula, 0.0)
        self._environments: list[Environment] = []
        self._progress: dict[str, _Progress] = {}
        self.wants_reset = False
        for name in self._curricula:
            self._announce(name)

    def add_environment(self, environment: Environment) -> None:
        """Gives `environment` the present parameters, and all later ones."""
        if self._curricula:
            self._environments.append(environment)
            self._send_to(environment)

    def add_behavior(self, run: BehaviorRun, is_only: bool) -> None:
        """Lets `run` end the lessons that name it, or all lessons if it is the only behaviour."""
        criteria = [
            lesson.completion_criteria
            for lessons in self._curricula.values()
            for lesson in lessons[:-1]
            if lesson.completion_criteria is not None
        ]
        named = {each.behavior for each in criteria}
        is_only = is_only and len(self._settings.behaviors) <= 1
        names = named if is_only else {None, run.behavior, without_team(run.behavior)}
        if run.settings.self_play:  # The run stands for its behaviour on every team.
            names |= {name for name in named if name and without_team(name) == run.behavior}
        window = max([1, *(each.min_lesson_length for each in criteria if each.behavior in names)])
        self._progress[run.behavior] = _Progress(run, names, window)
        if len(self._progress) == 1 and not self._settings.checkpoint_settings.inference:
            self._check_awaited(named - names)

    def _check_awaited(self, names: set[str | None]) -> None:
        """A lesson that waits for a behaviour which never appears would never end."""
        environment = self._environments[0]
        present = list(environment.behaviors)
        for name in names - {*present, *map(without_team, present)}:
            if environment.has_fixed_behaviors:
                raise ValueError(
                    f"A lesson waits for the behaviour {name!r}, so it would never end. Set the "
                    f"`behavior` of its completion_criteria to one of {present}."
                )
            if name not in self._settings.behaviors:
                logger.warning(
                    "A lesson waits for the behaviour %r, and won't end unless that appears. The "
                    "environment has %s so far.",
                    *(name, present),
                )

    def on_start(self, run: BehaviorRun) -> None:
        self._progress[run.behavior].checked_at = run.steps
        self._record(run)

    def on_episodes_end(self, run: BehaviorRun, episodes: Episodes) -> None:
        self._progress[run.behavior].add(episodes.rewards.tolist())

    def on_step(self, run: BehaviorRun) -> None:
        progress = self._progress[run.behavior]
        # With several workers, `run.steps` changes only at an update, which they make together.
        # So they all reach the exchange below at the same time.
        if run.steps == progress.checked_at or self._settings.checkpoint_settings.inference:
            return
        progress.checked_at = run.steps
        lessons = {name: n + self._is_over(name, progress) for name, n in self._lessons.items()}
        if self._cluster.size > 1:
            lessons = self._from_chief(lessons)
        if lessons != self._lessons:
            self._move_to(lessons)

    def _is_over(self, name: str, progress: _Progress) -> bool:
        criteria = self._criteria(name)
        if criteria is None or criteria.behavior not in progress.names:
            return False
        if len(progress.returns) < criteria.min_lesson_length:
            return False
        if criteria.measure == "progress":
            return progress.run.steps / progress.run.settings.max_steps > criteria.threshold
        if not progress.returns:
            return False
        measure = progress.mean_return()
        if criteria.signal_smoothing:
            measure = _SMOOTHING * self._smoothed[name] + (1 - _SMOOTHING) * measure
            self._smoothed[name] = measure
        return measure > criteria.threshold

    def _criteria(self, name: str) -> CompletionCriteria | None:
        """What ends the present lesson of a parameter, or None in its last lesson."""
        lessons, number = self._curricula[name], self._lessons[name]
        return lessons[number].completion_criteria if number < len(lessons) - 1 else None

    def _move_to(self, lessons: dict[str, int]) -> None:
        changed = [name for name in lessons if lessons[name] != self._lessons[name]]
        for criteria in filter(None, map(self._criteria, changed)):
            self.wants_reset |= criteria.require_reset
        self._lessons = lessons
        for name in changed:
            self._announce(name)
        for environment in self._environments:
            self._send_to(environment)
        for progress in self._progress.values():
            progress.returns.clear()  # They were earned in the earlier lessons.
            self._record(progress.run)

    def _send_to(self, environment: Environment) -> None:
        environment.set_parameters(
            {name: self._curricula[name][number].value for name, number in self._lessons.items()}
        )

    def _record(self, run: BehaviorRun) -> None:
        """Puts the lessons into the later checkpoints and summaries of `run`."""
        curricula = {name: n for name, n in self._lessons.items() if len(self._curricula[name]) > 1}
        run.set_lessons(curricula, any(map(self._criteria, self._lessons)))
        for name, number in self._lessons.items():
            run.statistics.standing[f"Environment/Lesson Number/{name}"] = number

    def _announce(self, name: str) -> None:
        if self._cluster.is_chief:
            lessons, number = self._curricula[name], self._lessons[name]
            lesson = lessons[number]
            where = f", in lesson {lesson.name or number!r}" if len(lessons) > 1 else ""
            logger.info("The parameter %r is %s%s.", name, lesson.value, where)

    def _from_chief(self, lessons: dict[str, int]) -> dict[str, int]:
        numbers = self._cluster.from_chief(list(lessons.values())) if lessons else ()
        return dict(zip(lessons, map(int, numbers), strict=True))


class _Progress:
    """How far one behaviour has come in the present lessons.

    Attributes:
        names: The values of a lesson's `behavior` that mean this behaviour.
        returns: The returns of its latest episodes since a lesson last changed.
        checked_at: Its step count when the lessons were last checked.
    """

    def __init__(self, run: BehaviorRun, names: set[str | None], window: int) -> None:
        self.run, self.names, self.checked_at = run, names, run.steps
        self.returns: collections.deque[float] = collections.deque(maxlen=window)
        self._mean: float | None = None

    def add(self, returns: list[float]) -> None:
        self.returns.extend(returns)
        self._mean = None

    def mean_return(self) -> float:
        if self._mean is None:
            self._mean = statistics.fmean(self.returns)
        return self._mean
