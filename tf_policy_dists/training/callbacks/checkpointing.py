"""Saves checkpoints at intervals."""

from tf_policy_dists.training.behavior_run import BehaviorRun
from tf_policy_dists.training.callbacks.callback import Callback, Interval
from tf_policy_dists.training.checkpoints.files import CHECKPOINTS


class Checkpointing(Callback):
    """Follows the settings `checkpoint_interval`, `even_checkpoints` and `keep_checkpoints`."""

    def on_start(self, run: BehaviorRun) -> None:
        settings = run.settings
        period = settings.checkpoint_interval
        if settings.even_checkpoints and settings.keep_checkpoints > 0:
            period = max(settings.max_steps // settings.keep_checkpoints, 1)
        self._interval = Interval(period, run.steps)
        # This folder marks the behaviour as part of the run, even before its first checkpoint.
        (run.folder / CHECKPOINTS).mkdir(parents=True, exist_ok=True)

    def on_step(self, run: BehaviorRun) -> None:
        if self._interval.has_passed(run.steps):
            run.save_checkpoint()
