"""`Callback`: the hooks through which everything watches a run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

    from tf_policy_dists.training.data.episodes import Episode, Episodes
    from tf_policy_dists.training.runs.behavior_run import BehaviorRun


class Callback:
    """Watches `train`. Subclass it, override any of the hooks, and pass it in `callbacks`.

    Each hook receives the `run` of one behaviour:

    | member | is |
    |---|---|
    | `run.behavior` | the behaviour's name |
    | `run.steps` | its agent steps so far, including those before a resume |
    | `run.model` | the policy that is being trained |
    | `run.stop()` | ends the behaviour's training, with a checkpoint and an export as usual |

    If a hook raises an error, `train` saves a checkpoint and then raises that error.

    A hook may change the weights of `run.model`, and the next action uses them.

    Example:
        >>> class StopEarly(tpd.Callback):
        ...     def on_episode_end(self, run, episode):
        ...         if episode.reward >= 20:
        ...             run.stop()
        >>> results = tpd.train(
        ...     "CartPole-v1", callbacks=[StopEarly()], export_dir=None, progress=False
        ... )
        >>> results["CartPole-v1"].steps < 1000
        True
    """

    def on_start(self, run: BehaviorRun) -> None:
        """Called before the behaviour's first action."""

    def on_episode_end(self, run: BehaviorRun, episode: Episode) -> None:
        """Called for each training episode, with its `reward`, `length` and last `info`."""

    def on_episodes_end(self, run: BehaviorRun, episodes: Episodes) -> None:
        """Called once for all the episodes that end in a step. It calls `on_episode_end` for each.

        With thousands of copies it is quicker to override this, and read the arrays
        `episodes.rewards` and `episodes.lengths`.
        """
        if _overrides(self, "on_episode_end"):
            for episode in episodes:
                self.on_episode_end(run, episode)

    def on_update(self, run: BehaviorRun, metrics: Mapping[str, float]) -> None:
        """Called after each update, with its losses and other metrics by TensorBoard tag."""

    def on_step(self, run: BehaviorRun) -> None:
        """Called after each step of the environment, and after that step's episodes and update."""

    def on_evaluation(self, run: BehaviorRun, returns: np.ndarray) -> None:
        """Called after each evaluation, with the return of each of its episodes."""

    def on_end(self, run: BehaviorRun) -> None:
        """Called after the last checkpoint and the export, unless the run ends in an error."""


class CallbackList(Callback):
    """Passes each call on to its `members`, in order."""

    def __init__(self, members: Iterable[Callback] = ()) -> None:
        self.members = list(members)

    def on_start(self, run: BehaviorRun) -> None:
        for member in self.members:
            member.on_start(run)

    def on_episodes_end(self, run: BehaviorRun, episodes: Episodes) -> None:
        for member in self.members:
            member.on_episodes_end(run, episodes)

    def on_update(self, run: BehaviorRun, metrics: Mapping[str, float]) -> None:
        for member in self.members:
            member.on_update(run, metrics)

    def on_step(self, run: BehaviorRun) -> None:
        for member in self.members:
            member.on_step(run)

    def on_evaluation(self, run: BehaviorRun, returns: np.ndarray) -> None:
        for member in self.members:
            member.on_evaluation(run, returns)

    def on_end(self, run: BehaviorRun) -> None:
        for member in self.members:
            member.on_end(run)


class UserCallbacks(CallbackList):
    """A user's hooks may change weights, so the copy that a small policy acts from is renewed."""

    def on_episodes_end(self, run: BehaviorRun, episodes: Episodes) -> None:
        super().on_episodes_end(run, episodes)
        self._refresh_after(run, "on_episode_end", "on_episodes_end")

    def on_step(self, run: BehaviorRun) -> None:
        super().on_step(run)
        self._refresh_after(run, "on_step")

    def on_evaluation(self, run: BehaviorRun, returns: np.ndarray) -> None:
        super().on_evaluation(run, returns)
        run.actor.refresh()

    def _refresh_after(self, run: BehaviorRun, *hooks: str) -> None:
        """Renewing costs about as much as acting, so a run without these hooks is spared it."""
        if any(_overrides(member, hook) for member in self.members for hook in hooks):
            run.actor.refresh()


def _overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


class Interval:
    """Says when a step count has passed another multiple of `period`, counting from `start`."""

    def __init__(self, period: int, start: int) -> None:
        self._period, self._next = period, (start // period + 1) * period

    def has_passed(self, steps: int) -> bool:
        if steps < self._next:
            return False
        self._next = (steps // self._period + 1) * self._period
        return True
