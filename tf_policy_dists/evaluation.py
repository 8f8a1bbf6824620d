"""`evaluate`: the returns that a policy earns in an environment."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tf_policy_dists.acting.policy import Policy
from tf_policy_dists.extras import import_extra
from tf_policy_dists.matches.match import Match
from tf_policy_dists.serving.runtime.loading import as_policy
from tf_policy_dists.spaces.description import describe_space
from tf_policy_dists.specs.action_spaces import check_action_spaces_match
from tf_policy_dists.specs.numbers import python_number
from tf_policy_dists.storage import PathLike, local_path
from tf_policy_dists.training.envs.environment import Environment, Steps
from tf_policy_dists.training.envs.games.adapter import PettingZooEnvironment
from tf_policy_dists.training.envs.opening import EnvironmentSource, open_environment
from tf_policy_dists.training.playing import play_episodes

if TYPE_CHECKING:
    import keras


def evaluate(
    policy: PathLike | Policy | keras.Model | Mapping[str, Any],
    env: EnvironmentSource,
    episodes: int = 10,
    *,
    seed: int = 0,
    deterministic: bool = True,
    video: PathLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    opponent: Any = None,
    seats: str | Sequence[str] | None = None,
) -> Any:
    """Plays whole episodes, and returns their returns, or the wins, draws and losses of a game.

    In a PettingZoo game, the policy takes each seat in turn and `opponent` plays the others. The
    seat with the highest return wins, and a tie for the highest is a draw. An illegal move ends
    the game as a loss. A seat's return is the mean of its agents' returns.

    `NormalizeReward` keeps its scale meanwhile, so a new one gives raw rewards.
    `NormalizeObservation` is refused, unless its `update_running_mean` is False.

    Args:
        policy: What `load_policy` takes or gives, a `PolicyModel`, or a model that ends in heads.
            For a game, also whatever `opponent` may be.
        env: One Gymnasium or PettingZoo environment, in any form that `train` takes, or an
            adapter with one agent. Masks are found as in `train`.
        episodes: How many to play, from each seat of a game.
        seed: Episode i starts from `reset(seed=seed + i)`.
        deterministic: Whether to act greedily, or to draw each action afresh.
        video: A .gif or .mp4 file to record the episodes in. An environment that you made yourself
            needs `render_mode="rgb_array"`.
        env_kwargs: Keyword arguments for the id or the function that makes the environment.
        max_episode_steps: Cuts an episode short after this many steps. Without it, an episode
            that is still running after 10,000 steps gets a notice, and goes on.
        opponent: "random" for a uniformly random legal player; a policy; or any object with a
            method `act(observation, action_mask, deterministic)`, which gets the game's own
            observation, and whose `reset`, if it has one, is called before each game. With several
            behaviours, it may be a dict of those by agent, behaviour or pattern, or a run's folder
            of exports. Without one, `policy` plays every agent, as suits a cooperative game.
        seats: The seats for `policy`. Each is an agent's name, or a pattern such as "red_*" for a
            team. By default each agent is a seat or, if the game has several behaviours, each
            behaviour is.

    Returns:
        For a Gymnasium environment, the undiscounted return of each episode, [episodes]. For a
        game, an object with `games`, `wins`, `draws`, `losses`, `illegal_moves`,
        `opponent_illegal_moves` and `returns`, and the same for each seat in the dict `seats`. It
        prints as a table.

    Raises:
        ValueError: If the policy's actions or observations don't fit the environment's, or if
            it takes a mask that the environment doesn't give.

    Example:
        >>> model = keras.Sequential([keras.Input((3,)), tpd.GaussianHead(1)])
        >>> tpd.evaluate(model, "Pendulum-v1", episodes=2, max_episode_steps=20).shape
        (2,)
    """
    episodes, seed = _integer(episodes, "episodes", 1), _integer(seed, "seed", 0)
    if max_episode_steps is not None:
        max_episode_steps = _integer(max_episode_steps, "max_episode_steps", 1)
    deterministic = python_number(deterministic)
    with contextlib.ExitStack() as stack:
        environment = stack.enter_context(
            open_environment(
                env,
                env_kwargs=env_kwargs,
                render=video is not None,
                defer_resets=True,
                evaluates=True,
            )
        )
        play = functools.partial(play_episodes, max_steps=max_episode_steps)

        def filming() -> Callable[..., np.ndarray]:
            if video is None:
                return play
            writer = stack.enter_context(_video_writer(video, environment))
            return functools.partial(play, watch=lambda: writer.append_data(environment.render()))

        if isinstance(environment, PettingZooEnvironment):
            match = Match(environment.first_game(), policy, opponent, seats, deterministic)
            return match.play(episodes, seed, filming())
        if environment.num_agents != 1 or len(environment.behaviors) != 1:
            raise TypeError(
                "`env` must be one Gymnasium or PettingZoo environment, its id, or an adapter with "
                f"one behaviour and a `num_agents` of 1. Received: {env}, whose `num_agents` is "
                f"{environment.num_agents}. Make it with one agent."
            )
        if opponent is not None or seats:
            raise ValueError(
                f"`opponent` and `seats` are for PettingZoo games, and {environment.name} has only "
                "one agent. Leave them out."
            )
        actor, ((name, behavior),) = as_policy(policy), environment.behaviors.items()
        action_space = describe_space(behavior.action_space)
        check_action_spaces_match(actor.description["action_space"], action_space)
        act, play_one, returns = functools.partial(_act, actor, deterministic), filming(), []
        for index in range(episodes):
            actor.reset()
            returns.append(play_one(environment, act, name, 1, seed + index))
        return np.concatenate(returns)


def _integer(value: Any, name: str, least: int) -> int:
    if not isinstance(value := python_number(value), int) or value < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}. Received: {value!r}.")
    return value


def _act(policy: Policy, deterministic: bool, name: str, steps: Steps) -> Any:
    if (agents := steps.deciding) is None:
        return None
    try:
        return policy.act(agents.observations, agents.action_mask, deterministic)
    except ValueError as error:
        error.add_note(f"Check that the policy was trained on {name}, with the same wrappers.")
        roles = {entry["role"] for entry in policy.description["inputs"].values()}
        if agents.action_mask is None and "mask" in roles:
            error.add_note(
                f"The policy takes an action mask, and {name} gives none. Give it as "
                "info['action_mask'], with all Trues if every action is allowed."
            )
        raise


def _video_writer(video: PathLike, environment: Environment) -> Any:
    path = local_path(video)
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise ValueError(f"`video` must end in .gif or .mp4. Received: {str(path)!r}.")
    imageio = import_extra("imageio.v2", "video")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".gif":
        return imageio.get_writer(path, duration=1000 / environment.render_fps, loop=0)
    import_extra("imageio_ffmpeg", "video")
    return imageio.get_writer(path, fps=environment.render_fps, macro_block_size=2)
