"""`evaluate_logs`: runs a policy over logged rows in batches, and reports what it would earn."""

import numbers
from typing import Any

import numpy as np

from tf_policy_dists.logs.estimators import ImportanceSampling
from tf_policy_dists.logs.real_actions import RoundingCheck
from tf_policy_dists.logs.report import LogReport, find_doubts
from tf_policy_dists.logs.rows import (
    EpisodeIndex,
    Episodes,
    NestedColumns,
    Rows,
    check_propensities,
    number_column,
    refuse_greedy_rows,
    refuse_rows,
)
from tf_policy_dists.logs.target import RewardModel, Scores, TargetPolicy
from tf_policy_dists.serving.runtime.loading import as_policy
from tf_policy_dists.specs.columns import numbering_rows
from tf_policy_dists.specs.numbers import python_number

# A recurrent policy takes one step of each episode at a time, so its batches hold more rows.
_STEPS_IN_BATCH = 32


def evaluate_logs(
    policy: Any,
    observation: Any,
    action: Any,
    reward: Any,
    log_propensity: Any,
    *,
    action_mask: Any = None,
    deterministic: bool = False,
    reward_model: RewardModel | None = None,
    episode: Any = None,
    gamma: float = 1.0,
) -> LogReport:
    """Estimates what `policy` would have earned on the requests that another policy logged.

    With the weight w = policy(action) / propensity, IPS is mean(w * reward), and self-normalised
    IPS is sum(w * reward) / sum(w). Doubly robust is mean(v + w * (reward - q)), where q is the
    reward model's value for the logged action and v is its mean over the policy's actions. v is
    exact for a greedy policy or one choice among up to 256, and otherwise from 16 seeded draws.

    No log can show what an action earns where the logger never took it. IPS counts it as 0.

    Args:
        policy: A model that ends in heads, a `PolicyModel`, or what `load_policy` takes or gives.
        observation: A batch of N rows, as for `act`: an array, a dict of columns or a DataFrame.
        action: The N logged actions, as `act` returns them. One that `policy` can't take has the
            weight 0.
        reward: [N].
        log_propensity: [N], the log-prob with which the logger took each action: its output of
            that name.
        action_mask: What `policy` would have been allowed, for each row or for all.
        deterministic: Whether to judge the greedy policy. Its action must be discrete.
        reward_model: A function that predicts the rewards, [B], of some rows of `observation`
            and an action for each: NumPy arrays, shaped and nested like the logged ones. With
            `episode`, it best predicts the return from that step on. Fit it on other logs.
        episode: [N], an id for each row. An episode's rows must be in order, but may have others
            between them. The estimates are then of an episode's discounted return, and each reward
            is weighted by the decisions up to its own. A recurrent policy starts each episode from
            zeros, unless the observation holds its state.
        gamma: The discount, from 0 to 1.

    Returns:
        A report with the estimates `ips`, `snips` and `doubly_robust` (None without a reward
        model), and the logger's own mean, `logged`. Each has a `value`, and `low` and `high` at
        95%. It also has `effective_sample_size`, `mean_weight`, `rows`, `episodes`, and
        `warnings`: the reasons to doubt it. It prints as a table.

    Raises:
        ValueError: Naming the rows, for a reward that isn't finite, a propensity that is NaN or
            zero, a positive `log_propensity` of a discrete action, and what `log_prob` refuses.
            Also for columns of unequal length, and a continuous action that has no density.
            For a binned action that isn't the centre of one of the policy's bins, and for a density
            on logs of bins.
            For squashed actions that round onto their bounds so often as to bias the weights.

    Example:
        >>> head = tpd.MultiCategoricalHead([2], project=False)
        >>> model = keras.Sequential([keras.Input((2,)), head])
        >>> logits, action = np.log([[0.2, 0.8]] * 100), np.arange(100) % 2
        >>> report = tpd.evaluate_logs(model, logits, action, action, np.log(np.full(100, 0.5)))
        >>> print(f"{report.ips.value:.2f} {report.effective_sample_size:.0f}")
        0.80 74
    """
    deterministic, gamma = python_number(deterministic), python_number(gamma)
    _check_options(deterministic, reward_model, episode, gamma)
    reward = number_column(reward, "reward")
    refuse_rows(~np.isfinite(reward), "`reward` must be finite", reward, "Correct or drop them.")
    count = len(reward)
    log_propensity = number_column(log_propensity, "log_propensity", count)
    observations = NestedColumns(observation, "observation", count)
    actions = NestedColumns(action, "action", count)
    masks = NestedColumns(action_mask, "action_mask", count, is_mask=True)
    index = EpisodeIndex(episode, count)
    target = TargetPolicy(as_policy(policy), deterministic, reward_model)
    check_propensities(log_propensity, target.is_discrete)
    scorer = _EpisodeScorer(target, observations, actions, masks)
    if scorer.is_recurrent and episode is None:
        raise ValueError(
            "A recurrent policy needs `episode`, to carry its state from row to row. If each row "
            "stands alone, pass episode=np.arange(len(reward))."
        )

    sampling = ImportanceSampling(reward, float(gamma), int(index.lengths.max()))
    is_greedy, rounding = np.zeros(count, bool), RoundingCheck()
    for episodes in index.batches(scorer.batch_size):
        log_prob, predicted, expected, *of_rounding = scorer.score(episodes)
        logged = log_propensity[episodes.rows]
        is_greedy[episodes.rows] = (logged == 0) & (log_prob != 0)
        with np.errstate(all="ignore"):  # Weights of 0 have a log of -inf, and some may overflow.
            sampling.add(episodes, log_prob - logged, predicted, expected)
            if not target.is_discrete:
                rounding.add(np.exp(log_prob - logged), *of_rounding)
    if not target.is_discrete:
        refuse_greedy_rows(is_greedy, log_propensity, actions[:4096])
        with np.errstate(all="ignore"):  # One row has no standard error.
            rounding.check(*sampling.mean_ratio())

    with np.errstate(all="ignore"):
        units = "rows" if episode is None else "episodes"
        return LogReport(
            ips=sampling.ips(),
            snips=sampling.snips(),
            doubly_robust=None if reward_model is None else sampling.doubly_robust(),
            logged=sampling.logged(),
            effective_sample_size=sampling.effective_sample_size(),
            mean_weight=float(sampling.mean_ratio()[0]),
            rows=count,
            episodes=None if episode is None else len(index.lengths),
            warnings=tuple(find_doubts(sampling, reward, units, int(is_greedy.sum()))),
        )


def _check_options(deterministic: Any, reward_model: Any, episode: Any, gamma: Any) -> None:
    if not isinstance(deterministic, bool):
        raise TypeError(f"`deterministic` must be True or False. Received: {deterministic!r}.")
    if not (reward_model is None or callable(reward_model)):
        raise TypeError(
            "`reward_model` must be a function of (observation, action). "
            f"Received a {type(reward_model).__name__}."
        )
    if not (isinstance(gamma, numbers.Real) and 0 <= float(gamma) <= 1):
        raise ValueError(f"`gamma` must be a number from 0 to 1. Received: {gamma!r}.")
    if gamma != 1 and episode is None:
        raise ValueError("`gamma` discounts the steps of an episode, so it needs `episode`.")


class _EpisodeScorer:
    """Feeds whole episodes to the target, in pieces that fit in memory.

    Attributes:
        is_recurrent: Whether the target's state must be carried along each episode.
        batch_size: The number of rows that `score` should get at a time.
    """

    def __init__(
        self,
        target: TargetPolicy,
        observations: NestedColumns,
        actions: NestedColumns,
        masks: NestedColumns,
    ) -> None:
        self._target, self._columns = target, (observations, actions, masks)
        first = slice(0, 1)
        self.is_recurrent = target.carries_state(observations[first])
        try:
            self._size = target.batch_size(observations[first], masks[first])
        except ValueError:
            masks.refuse_other_lengths()
            raise
        self.batch_size = self._size * (_STEPS_IN_BATCH if self.is_recurrent else 1)

    def score(self, episodes: Episodes) -> np.ndarray:
        """The target's `Scores` for each row of `episodes`, as [fields, rows]."""
        target, size = self._target, self._size
        scores = np.empty((len(Scores._fields), episodes.lengths.sum()))

        def score_at(places: Rows) -> None:
            rows = episodes.rows_at(places)
            with numbering_rows(range(rows.start, rows.stop) if isinstance(rows, slice) else rows):
                found = target.score(*(column[rows] for column in self._columns))
            scores[:, places] = np.broadcast_arrays(*found)

        if not self.is_recurrent:
            for start in range(0, scores.shape[1], size):
                score_at(slice(start, start + size))
            return scores
        all_starts = episodes.starts
        for first in range(0, len(all_starts), size):
            starts, lengths = (x[first : first + size] for x in (all_starts, episodes.lengths))
            target.reset()
            for step in range(lengths.max()):
                goes_on = lengths > step
                starts, lengths = starts[goes_on], lengths[goes_on]
                target.state = {name: state[goes_on] for name, state in target.state.items()}
                score_at(starts + step)
        return scores
