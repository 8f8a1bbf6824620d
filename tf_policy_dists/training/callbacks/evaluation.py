"""Evaluates the greedy policy during training, and keeps the best one."""

from __future__ import annotations

import collections
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from tf_policy_dists.specs.names import leaves
from tf_policy_dists.training.behavior_run import BehaviorRun
from tf_policy_dists.training.callbacks.callback import Callback, Interval
from tf_policy_dists.training.checkpoints import state
from tf_policy_dists.training.checkpoints.files import BEST, Checkpoint, newest_checkpoint
from tf_policy_dists.training.data.actor import Actor, FrozenWeights
from tf_policy_dists.training.data.collector import Collector
from tf_policy_dists.training.envs.environment import Environment, Steps, compare_returns
from tf_policy_dists.training.networks.policy_network import nested_spaces
from tf_policy_dists.training.networks.variable_names import name_variables
from tf_policy_dists.training.settings import behavior as behavior_settings
from tf_policy_dists.training.sides import Member, Sides

logger = logging.getLogger(__name__)

# After this many steps without the end of an episode, the user is told what the run is waiting for.
LONG_EPISODE = 10_000


class Evaluator:
    """Plays whole episodes in an environment of its own, with each behaviour's greedy actions.

    Args:
        environment: The environment to play in.
        runs: The behaviours that are being trained, by name. More may be added later.
        seed: Every evaluation starts from this seed, so that their returns can be compared.
        is_interrupted: Says whether the user has asked the run to stop.
    """

    def __init__(
        self,
        environment: Environment,
        runs: Mapping[str, BehaviorRun],
        seed: int,
        is_interrupted: Callable[[], bool],
    ) -> None:
        self._environment, self._runs, self._seed = environment, runs, seed
        self._is_interrupted = is_interrupted
        self._actors: dict[str, Actor] = {}

    def play(
        self, behavior: str, episodes: int, weights: FrozenWeights | None = None
    ) -> np.ndarray | None:
        """The behaviour's returns, with `weights` in place of its own if they are given.

        In a game, each return is the mean over the behaviour's agents. The games or episodes that
        start first are counted, since those that end first would be the short ones.

        It is None if the user interrupts, or if a behaviour plays that has no policy yet.
        """
        try:
            return self._play(behavior, episodes, weights)
        except (KeyboardInterrupt, Exception):
            # A second Ctrl-C ends a step that hangs, and a first may kill the environment.
            if self._is_interrupted():
                return None
            raise

    def has_other_behaviors(self) -> bool:
        """Whether other policies play too, so that the test changes as they learn."""
        return len(self._runs) > 1

    def _play(
        self, behavior: str, episodes: int, weights: FrozenWeights | None
    ) -> np.ndarray | None:
        environment, collectors = self._environment, dict[str, Collector]()
        all_steps = environment.reset(self._seed)
        # A Gymnasium environment with another id still stands for the one behaviour.
        (name_there,) = environment.behaviors if has_one_behavior(environment) else (behavior,)
        counted = _CountedEpisodes(environment, name_there, episodes)
        games: dict[int, float] = {}
        last_end = 0
        for time in itertools.takewhile(lambda _: not self._is_interrupted(), itertools.count()):
            actions = {}
            for name, steps in all_steps.items():
                count = 0 if steps.deciding is None else len(steps.deciding.ids)
                if count and name not in collectors:
                    collector = self._collector(behavior if name == name_there else name)
                    if collector is None:
                        return None
                    collector.weights = weights if name == name_there else None
                    collectors[name] = collector
                if name in collectors and collectors[name].receive(steps) and name == name_there:
                    last_end = time
                if count:
                    actions[name] = collectors[name].act()
            for result in environment.finished_games or ():
                if result.game < episodes:
                    games[result.game] = result.returns.get(name_there, 0.0)
            if len(games) == episodes:
                return np.array([games[number] for number in range(episodes)])
            # A world that never ends has no games to count, only the episodes of its agents.
            has_games = environment.finished_games is not None and (games or time < LONG_EPISODE)
            if (returns := counted.receive(all_steps)) is not None and not has_games:
                return returns
            if time - last_end == LONG_EPISODE:
                logger.warning(
                    "An evaluation episode of %s has lasted %d steps. If it has no end, press "
                    "Ctrl-C and wrap the environment in gymnasium.wrappers.TimeLimit.",
                    *(behavior, LONG_EPISODE),
                )
            all_steps = environment.step(actions)
        return None

    def _collector(self, name: str) -> Collector | None:
        """What acts greedily for a behaviour. None if it has yet to appear in training."""
        if name not in self._runs:
            if not self._environment.has_fixed_behaviors:
                raise _foreign_behavior(name, self._runs)
            logger.info("An evaluation is left out, as %s has yet to appear in training.", name)
            return None
        if name not in self._actors:
            run = self._runs[name]
            self._actors[name] = Actor(run.policy, run.settings.jit_compile, deterministic=True)
        self._actors[name].refresh()
        collector = Collector(name, self._actors[name], np.random.default_rng(self._seed))
        collector.keeps_steps = False
        return collector


class _CountedEpisodes:
    """Chooses the episodes that an evaluation counts, where games are unknown.

    Of independent copies, those are the first `wanted` to start. A scene's agents may have unlike
    parts in one game, so there every agent plays as often as the others, which may take more.
    """

    def __init__(self, environment: Environment, behavior: str, wanted: int) -> None:
        self._behavior, self._wanted = behavior, wanted
        self._is_scene = environment.num_agents is None
        self._sides = Sides(lambda name: environment.behaviors[name].team)
        self._counted: list[Member] = []
        self._running: list[Member] = []
        self._counts_by_agent: collections.Counter[int] = collections.Counter()

    def receive(self, all_steps: Mapping[str, Steps]) -> np.ndarray | None:
        """Returns what each counted episode earned, once all have ended."""
        started, _ = self._sides.receive(all_steps)
        self._running = [member for member in self._running if not member.has_ended]
        for member in started:
            if member.behavior == self._behavior and self._counts(member):
                self._counted.append(member)
                self._running.append(member)
                self._counts_by_agent[member.id] += 1
        if self._running or len(self._counted) < self._wanted:
            return None
        return np.array([member.earned for member in self._counted])

    def _counts(self, member: Member) -> bool:
        lacks_episodes = len(self._counted) < self._wanted
        if not self._is_scene:
            return lacks_episodes
        if (count := self._counts_by_agent[member.id]) == 0:
            # A new agent may share a game with any of the first episodes that is still running.
            return lacks_episodes or not all(x.has_ended for x in self._counted[: self._wanted])
        is_behind = count * len(self._counts_by_agent) < self._wanted
        # Agents that never come back leave their part to the others.
        return is_behind or (lacks_episodes and not self._running)


class Evaluation(Callback):
    """Evaluates at intervals and at the end, and saves each best policy in the folder `best`.

    Returns are compared only on the same test. Whenever that may have changed, the best policy
    plays again: after a resume, in a new lesson, and always beside other behaviours.

    Args:
        settings: The behaviour's `evaluation` block.
        evaluator: Plays the episodes.
        listener: Is told of each evaluation.
    """

    def __init__(
        self, settings: behavior_settings.Evaluation, evaluator: Evaluator, listener: Callback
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
    arrays = checkpoint.arrays()
    try:
        return FrozenWeights([arrays[name] for name in name_variables("policy", run.model.weights)])
    except KeyError as error:
        raise checkpoint.damaged(error) from error


class RestoreBest(Callback):
    """At the end, gives the model the weights of the best policy. It must follow the checkpoint."""

    def on_end(self, run: BehaviorRun) -> None:
        if best := newest_checkpoint(run.folder / BEST):
            state.assign(run.variables, best.arrays())
            run.actor.refresh()
            logger.info(
                "The best policy of %s is that of step %d, with an evaluation return of %.2f.",
                *(run.behavior, best.header.steps, best.header.mean_return),
            )


def has_one_behavior(environment: Environment) -> bool:
    """Whether `environment` has exactly one behaviour, and will never have another."""
    return environment.has_fixed_behaviors and len(environment.behaviors) == 1


def _foreign_behavior(name: str, trained: Iterable[str]) -> ValueError:
    return ValueError(
        f"`eval_env` has the behaviour {name!r}, but only {list(trained)} are being trained. Give "
        "it the behaviours of `env`."
    )


def check_same_spaces(name: str, environment: Environment, evaluation: Environment) -> None:
    """Raises if the policy of the behaviour `name` couldn't act in `evaluation`."""
    trained, played = environment.behaviors[name], evaluation.behaviors.get(name)
    if has_one_behavior(evaluation):
        (played,) = evaluation.behaviors.values()
    elif environment.has_fixed_behaviors and evaluation.has_fixed_behaviors:
        for foreign in evaluation.behaviors.keys() - environment.behaviors.keys():
            raise _foreign_behavior(foreign, environment.behaviors)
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
