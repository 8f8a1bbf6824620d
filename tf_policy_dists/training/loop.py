"""The training loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tf_policy_dists.training.behaviors import Behaviors
from tf_policy_dists.training.envs.environment import Environment, EnvironmentDiedError, Steps
from tf_policy_dists.training.interrupts import StopRequest


def run_loop(environment: Environment, behaviors: Behaviors, seed: int, stop: StopRequest) -> None:
    """Steps the environment and trains, until every behaviour is done or the user stops the run."""
    learners, self_play = behaviors.learners, behaviors.self_play
    all_steps = _call_environment(environment.reset, seed, stop)
    while all_steps is not None:
        behaviors.start_new(all_steps)
        if environment.statistics:
            behaviors.record(environment.statistics)
        actions = {}
        for name, steps in all_steps.items():
            player = self_play.opponents.get(name) or learners.get(name)
            if player and (action := player.act(steps)) is not None:
                actions[name] = action
        self_play.end_step(all_steps, environment.finished_games)
        if stop.is_made:
            behaviors.stop()
        if behaviors.are_done():
            return
        if behaviors.wants_reset:
            behaviors.abandon_episodes()
            seed = int(np.random.default_rng(seed).integers(2**30))
            all_steps = _call_environment(environment.reset, seed, stop)
        else:
            all_steps = _call_environment(environment.step, actions, stop)
    behaviors.stop()


def _call_environment(
    method: Callable[[Any], Mapping[str, Steps]], argument: Any, stop: StopRequest
) -> Mapping[str, Steps] | None:
    """The environment's next steps, or None if the user's request to stop has ended it."""
    try:
        return method(argument)
    except KeyboardInterrupt:
        # A second Ctrl-C, for an environment that hangs. No update is under way.
        stop.is_made = True
        return None
    except Exception as error:
        if stop.is_made:
            return None  # A terminal sends Ctrl-C to an environment's own processes too.
        if isinstance(error, EnvironmentDiedError):
            raise
        raise EnvironmentDiedError(
            f"The environment failed with {type(error).__name__}: {error}"
        ) from error
