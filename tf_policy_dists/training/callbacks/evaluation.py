"""Evaluates the greedy policy during training, and keeps the best one."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tf_policy_dists.specs.names import leaves
from tf_policy_dists.training.callbacks.callback import Callback, Interval
from tf_policy_dists.training.checkpoints import state
from tf_policy_dists.training.checkpoints.files import BEST, Checkpoint, newest_checkpoint
from tf_policy_dists.training.data.actor import Actor, FrozenWeights
from tf_policy_dists.training.data.collector import Collector
from tf_policy_dists.training.envs.environment import Environment, Steps, compare_returns
from tf_policy_dists.training.networks.policy_network import nested_spaces
from tf_policy_dists.training.networks.variable_names import name_variables
from tf_policy_dists.training.playing import play_episodes
from tf_policy_dists.training.runs.behavior_run import BehaviorRun
from tf_policy_dists.training.runs.interrupts import StopRequest
from tf_policy_dists.training.settings import behavior as behavior_settings

logger = logging.getLogger(__name__)


class _LeftOutError(Exception):
    """Ends an evaluation that can't be finished."""


class Evaluator:
    """Plays whole episodes in an environment of its own, with each behaviour's greedy actions.

    Args:
        trained_in: The training environment.
        given: The user's `eval_env`. Without one, `trained_in` is copied.
        runs: The behaviours that are being trained, by name. More may be added later.
        seed: Every evaluation starts from this seed, so that their returns can be compared.
        stop: The user's request to stop, which ends an evaluation.
    """

    def __init__(
        self,
        trained_in: Environment,
        given: Environment | None,
        runs: Mapping[str, BehaviorRun],
        seed: int,
        stop: StopRequest,
    ) -> None:
        if (environment := given or trained_in.new_copy()) is None:
            raise ValueError(
                "The setting `evaluation` needs an environment of its own, and `env` can't be "
                "copied. Pass `eval_env`, or give `env` as an id or a function."
            )
        self.environment, self._trained_in, self._is_copy = environment, trained_in, given is None
        self._runs, self._seed, self._stop = runs, seed, stop
        self._actors: dict[str, Actor] = {}

    def play(
        self, behavior: str, episodes: int, weights: FrozenWeights | None = None
    ) -> np.ndarray | None:
        """The behaviour's returns, with `weights` in place of its own if they are given.

        It is None if the user interrupts, or if a behaviour plays that has no policy yet.
        """
        name_there, collectors = self._name_there(behavior), dict[str, Collector]()

        def act(name: str, steps: Steps) -> Any:
            if self._stop.is_made:
                raise _LeftOutError
            if name not in collectors:
                if steps.deciding is None or not len(steps.deciding.ids):
                    return None
                collectors[name] = self._collector(behavior if name == name_there else name)
                collectors[name].weights = weights if name == name_there else None
            collectors[name].receive(steps)
            return collectors[name].act()

        try:
            return play_episodes(self.environment, act, name_there, episodes, self._seed)
        except _LeftOutError:
            return None
        except (KeyboardInterrupt, Exception) as error:
            # A second Ctrl-C ends a step that hangs, and a first may kill the environment.
            if not self._stop.is_made:
                raise
            logger.warning("While the run was stopping, an evaluation ended with %r.", error)
            return None

    def has_other_behaviors(self) -> bool:
        """Whether other policies play too, so that the test changes as they learn."""
        return len(self._runs) > 1

    def check_spaces(self, name: str) -> None:
        """Raises if the policy of the behaviour `name` couldn't act in the user's `eval_env`."""
        if self._is_copy:
            return
        here, there = self._trained_in, self.environment
        if here.has_fixed_behaviors and there.has_fixed_behaviors and len(there.behaviors) > 1:
            for foreign in there.behaviors.keys() - here.behaviors.keys():
                raise _foreign_behavior(foreign, here.behaviors)
        trained, played = here.behaviors[name], there.behaviors.get(self._name_there(name))
        if played is None:
            return
        shapes = [
            {path: part.shape for path, part in leaves(nested_spaces(behavior.observation_space))}
            for behavior in (trained, played)
        ]
        if shapes[0] != shapes[1] or trained.action_space != played.action_space:
            raise ValueError(
                f"`eval_env` must have the spaces of `env`: {trained.observation_space} and "
                f"{trained.action_space}. Received: {played.observation_space} and "
                f"{played.action_space}. Give both the same wrappers."
            )

    def close(self) -> None:
        if self._is_copy:
            self.environment.close()

    def _name_there(self, behavior: str) -> str:
        """A Gymnasium environment with another id still stands for the one behaviour."""
        names = list(self.environment.behaviors)
        return names[0] if self.environment.has_fixed_behaviors and len(names) == 1 else behavior

    def _collector(self, name: str) -> Collector:
        """What acts greedily for a behaviour."""
        if name not in self._runs:
            if not self.environment.has_fixed_behaviors:
                raise _foreign_behavior(name, self._runs)
            logger.info("An evaluation is left out, as %s has yet to appear in training.", name)
            raise _LeftOutError
        if name not in self._actors:
            run = self._runs[name]
            self._actors[name] = Actor(run.policy, run.settings.jit_compile, deterministic=True)
        self._actors[name].refresh()
        collector = Collector(name, self._actors[name], np.random.default_rng(self._seed))
        collector.keeps_steps = False
        return collector


class Evaluation(Callback):
    """Evaluates at intervals and at the end, and saves each best policy in the folder `best`.

    At the end, which follows the last checkpoint, the model gets the best policy's weights.

    Returns are compared only on the same test. Whenever that may have changed, the best policy
    plays again: after a resume, in a new lesson, and always beside other behaviours.

    Args:
        settings: The behaviour's `evaluation` block.
        evaluator: Plays the episodes.
        listener: Is told of each evaluation.
    """

    def __init__(
        self,
        settings: behavior_settings.EvaluationSettings,
        evaluator: Evaluator,
        listener: Callback,
    ) -> None:
        self._settings, self._evaluator, self._listener = settings, evaluator, listener

    def on_start(self, run: BehaviorRun) -> None:
        self._best_return = -math.inf
        # The lessons in which this process measured that return, or None if it hasn't yet.
        self._measured_in: Mapping[str, int] | None = None
        self._interval = Interval(self._settings.interval, run.steps)
        self._evaluated_at = run.steps

    def on_step(self, run: BehaviorRun) -> None:
        if self._interval.has_passed(run.steps):
            self._evaluate(run)

    def on_end(self, run: BehaviorRun) -> None:
        if run.steps > self._evaluated_at or newest_checkpoint(run.folder / BEST) is None:
            self._evaluate(run)
        if best := newest_checkpoint(run.folder / BEST):
            run.load_state(best.arrays(run.variables))
            logger.info(
                "The best policy of %s is that of step %d, with an evaluation return of %.2f.",
                *(run.behavior, best.header.steps, best.header.mean_return),
            )

    def _evaluate(self, run: BehaviorRun) -> None:
        returns = self._evaluator.play(run.behavior, self._settings.episodes)
        if returns is None or not self._measure_best(run):
            return
        self._evaluated_at, mean = run.steps, float(returns.mean())
        # Of two equal policies, the one that has trained longer is usually the more robust.
        if compare_returns(mean, self._best_return) >= 0:
            run.write_to(run.folder / BEST, keep=1, with_replay=False, mean_return=mean)
            self._best_return = mean
        target = self._settings.stop_at_return
        if target is not None and mean >= target and not run.has_lessons_left:
            run.stop()
        self._listener.on_evaluation(run, returns)

    def _measure_best(self, run: BehaviorRun) -> bool:
        """Makes `_best_return` that of the present test. Returns False if interrupted."""
        is_same_test = self._measured_in == run.header.lessons
        if is_same_test and not self._evaluator.has_other_behaviors():
            return True
        if best := newest_checkpoint(run.folder / BEST):
            weights = _policy_weights(best, run)
            returns = self._evaluator.play(run.behavior, self._settings.episodes, weights)
            if returns is None:
                return False
            self._best_return = float(returns.mean())
        self._measured_in = run.header.lessons
        return True


def _policy_weights(checkpoint: Checkpoint, run: BehaviorRun) -> FrozenWeights:
    arrays = checkpoint.arrays(run.variables)
    with checkpoint.reading():
        return FrozenWeights(state.required(arrays, name_variables("policy", run.model.weights)))


def _foreign_behavior(name: str, trained: Iterable[str]) -> ValueError:
    return ValueError(
        f"`eval_env` has the behaviour {name!r}, but only {list(trained)} are being trained. Give "
        "it the behaviours of `env`."
    )
