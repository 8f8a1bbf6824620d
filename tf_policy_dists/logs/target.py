"""The policy that is judged: how likely it is to take each logged action, and what it expects."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tf_policy_dists.acting.actions import output_names
from tf_policy_dists.acting.policy import Policy
from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.acting.scoring import LoggedActions
from tf_policy_dists.logs.real_actions import (
    RealPart,
    on_open_bound,
    real_spaces,
    refuse_off_centre,
    repeated_share,
)
from tf_policy_dists.logs.rows import refuse_rows
from tf_policy_dists.specs.action_spaces import ArraySpace, Space, subspaces, unit_axes_of
from tf_policy_dists.specs.columns import as_columns, is_table
from tf_policy_dists.specs.numbers import IMPOSSIBLE

RewardModel = Callable[[Any, Any], Any]

# A batch has at most this many rows, and about this many numbers in its inputs and parameters.
_MOST_ROWS, _MOST_ENTRIES = 8192, 2**21
# A guess at how many numbers a network computes for each candidate, unit or step of a row.
_ENTRIES_PER_ITEM = 64
# The reward model is asked about every action of up to this many. Otherwise it gets `_DRAWS` draws.
_MOST_CHOICES, _DRAWS = 256, 16
# Keeps the square of a weight finite.
_HIGHEST_LOG_WEIGHT = 100


class Scores(NamedTuple):
    """What the target makes of some logged rows, each float [B].

    Attributes:
        log_prob: Of the logged action; -inf if the target never takes it.
        predicted, expected: The reward model's value for the logged action, and its mean over the
            target's actions. Both are 0 without a reward model.
        own_weight: The weight that a draw of the target itself would get from its logged action.
            Only rounding makes it differ from 1.
        is_own_on_bound, is_on_bound: 1 if that draw, or the logged action, lies on a bound that
            the target only approaches.
        more_repeats: The share of the logged action's real entries that recur in other rows, less
            that of the target's own draw.
    """

    log_prob: np.ndarray
    predicted: Any = 0.0
    expected: Any = 0.0
    own_weight: Any = 1.0
    is_own_on_bound: Any = 0.0
    is_on_bound: Any = 0.0
    more_repeats: Any = 0.0


class _SingleChoice(NamedTuple):
    """An action that is one index, and the names of its outputs `sample` and `log_probs`."""

    space: ArraySpace
    sample: str
    log_probs: str

    def all_log_probs(self, outputs: Arrays) -> np.ndarray | None:
        """[B, N], of each value of the index. None if `log_probs` holds something else."""
        log_probs = outputs[self.log_probs].astype(np.float64)
        is_complete = self.space.is_pointer or [*log_probs.shape[1:]] == self.space.branches
        sums_to_one = is_complete and np.allclose(np.exp(log_probs).sum(-1), 1, atol=1e-3)
        return log_probs if sums_to_one else None


class TargetPolicy(Policy):
    """Scores logged rows with the network of `policy`, whose recurrent state it leaves alone.

    Attributes:
        is_discrete: Whether the log-probs are of a mass, and not of a density.
    """

    def __init__(self, policy: Policy, is_greedy: bool, reward_model: RewardModel | None) -> None:
        super().__init__(policy._runtime)
        self._is_greedy, self._reward_model = is_greedy, reward_model
        self._generator = np.random.default_rng(0)  # The same logs give the same report.
        self._own_generator = np.random.default_rng(1)
        description, self._space = self.description, self.description["action_space"]
        kinds = set(description["probabilities"])
        self.is_discrete = kinds == {"mass"}
        if "none" in kinds or (is_greedy and not self.is_discrete):
            raise ValueError(
                "Logs can't judge a continuous action that has no density, such as a greedy one or "
                "that of a DeterministicHead: no logged action equals it exactly. Judge a policy "
                "that draws, such as a GaussianHead with a small sigma, or use a BinnedHead."
            )

        samples, outputs = output_names(description["action"]), description["outputs"]
        # Two actions are the same if these outputs are: their samples, or a binned action's bins.
        raw = [self._scorer.beside(name, "raw_sample") for name in samples]
        self._compared = [
            bins if bins in outputs and "int" in outputs[bins]["dtype"] else sample
            for sample, bins in zip(samples, raw, strict=True)
        ]
        real = [
            RealPart(members, name, raw_name)
            for name, members in real_spaces(self._space, description["action"]).items()
            if (raw_name := self._scorer.beside(name, "raw_sample")) in outputs
            and _size(outputs[raw_name]) == _size(outputs[name])
        ]
        self._binned = [x for x in real if "int" in outputs[x.raw_sample]["dtype"]]
        self._continuous = [x for x in real if x not in self._binned]
        self._choice, log_probs = None, self._scorer.beside(samples[0], "log_probs")
        has_steps = len(outputs[self._valid[0]]["shape"]) > 1
        if _is_one_index(self._space) and log_probs in outputs and not has_steps:
            self._choice = _SingleChoice(ArraySpace(self._space), samples[0], log_probs)

    def batch_size(self, observation: Any, action_mask: Any) -> int:
        """How many rows to score at a time, given one row."""
        inputs, _ = self._read(observation, action_mask, is_batch=True)
        outputs = self.description["outputs"]
        entries = sum(x.size for x in inputs.values())
        entries += sum(_size(x) for name, x in outputs.items() if name.endswith("params"))
        entries += _ENTRIES_PER_ITEM * max(
            math.prod(
                n for n, own in zip(inputs[x.name].shape[1:], x.shape, strict=True) if not own
            )
            for x in self._observations.slots
        )
        return max(1, min(_MOST_ROWS, _MOST_ENTRIES // entries))

    def carries_state(self, observation: Any) -> bool:
        """Whether the policy is recurrent, and `observation` doesn't hold all its state."""
        _, _, named = self._observations.read(observation, is_batch=True)
        return any(slot.name not in named for slot in self._next_state)

    def score(self, observation: Any, action: Any, action_mask: Any) -> Scores:
        """Scores a batch of rows. Like `act`, it starts from `state` and advances it."""
        inputs, _ = self._read(observation, action_mask, is_batch=True)
        self._check_values(inputs)
        log_prob, logged = self._evaluate(inputs, action)
        self._carry_state(logged)
        if self._binned:
            self._check_centres(inputs, action, logged)
        rounding = {} if self.is_discrete else self._rounding(inputs, action, logged)
        if self._is_greedy:
            # Scored in the same way, both actions agree wherever a head ignores an entry.
            _, greedy = self._evaluate(inputs, self._action_in(self._act_on(inputs, True)))
            is_same = log_prob > -np.inf
            for name in self._compared:
                agrees = _are_equal(logged[name], greedy[name])
                is_same &= agrees.all(axis=tuple(range(1, agrees.ndim)))
            log_prob = np.where(is_same, 0.0, -np.inf)
        if (reward_model := self._reward_model) is None:
            return Scores(log_prob, **rounding)

        def predict(outputs: Arrays) -> np.ndarray:
            taken = _shaped_like(self._action_in(logged | outputs), action, self._space)
            return _checked(reward_model(observation, taken), len(log_prob))

        if self._is_greedy:  # Only a logged action that is the greedy one has any weight.
            expected = predict(greedy)
            return Scores(log_prob, expected, expected)
        asked = logged
        if (is_impossible := log_prob == -np.inf).any():
            # The reward model may know nothing of such an action, so it is asked of another.
            other = self._act_on(inputs, True)
            asked = {k: np.where(is_impossible, x.T, logged[k].T).T for k, x in other.items()}
        predicted, expected = predict(asked), self._mean_over_actions(predict, inputs, logged)
        return Scores(log_prob, predicted, expected, **rounding)

    def _check_centres(self, inputs: Arrays, action: Any, logged: Arrays) -> None:
        """Refuses a binned action that is no centre, which a head would score by its bin."""
        scorer, given = self._scorer, self._split(action, logged)
        own = self._own_action(inputs)
        for part in (x for x in self._binned if x.sample in given.parts):
            high = np.resize(part.space.high, given.parts[part.sample].shape)
            probe = dataclasses.replace(given, parts=given.parts | {part.sample: high})
            wanted = (part.sample, part.raw_sample)
            at_high = self._runtime.run(inputs | scorer.inputs(probe), wanted, "evaluate")
            refuse_off_centre(part, given, logged, own, at_high)

    def _rounding(self, inputs: Arrays, action: Any, logged: Arrays) -> Arrays:
        """The `Scores` that show rounding. It draws an action, and scores it as if logged."""
        own = self._own_action(inputs)
        own_action = self._action_in(own)
        log_prob, rescored = self._evaluate(inputs, own_action)
        drawn = sum(own[x].reshape(len(log_prob), -1).sum(1) for x in self._scorer.totals)
        own_parts = (self._continuous, self._split(own_action, rescored), rescored)
        logged_parts = (self._continuous, self._split(action, logged), logged)
        return {
            "own_weight": np.exp(np.minimum(log_prob - drawn, _HIGHEST_LOG_WEIGHT)),
            "is_own_on_bound": on_open_bound(*own_parts),
            "is_on_bound": on_open_bound(*logged_parts),
            "more_repeats": repeated_share(*logged_parts) - repeated_share(*own_parts),
        }

    def _own_action(self, inputs: Arrays) -> Arrays:
        """The outputs of acting as the target does, with its raw samples and its log-probs."""
        raw = (part.raw_sample for part in self._binned)
        seeds = self._own_generator.integers(2**63, size=len(next(iter(inputs.values()))))
        wanted = (*self._needed_to_act, *self._scorer.totals, *raw)
        return self._run(dict(inputs), self._is_greedy, seeds, wanted)

    def _split(self, action: Any, outputs: Arrays) -> LoggedActions:
        return self._scorer.read(action, outputs[self._valid[0]].shape, True)

    def _act_on(self, inputs: Arrays, is_greedy: bool, seeds: Any = None) -> Arrays:
        return self._run(dict(inputs), is_greedy, seeds, self._needed_to_act)

    def _evaluate(self, inputs: Arrays, action: Any) -> tuple[np.ndarray, Arrays]:
        """The log-prob [B] of `action`, and the outputs, in which it is the `sample`."""
        if "evaluate" in self.description["signatures"]:
            wanted = list(self._compared) if self._is_greedy else []
            wanted += [part.raw_sample for part in self._binned + self._continuous]
            if self._choice and self._reward_model is not None:
                wanted.append(self._choice.log_probs)
            log_prob, outputs = self._score(inputs, action, True, wanted)
        else:
            log_prob, outputs = self._look_up(inputs, action)
        log_prob = np.where(log_prob > IMPOSSIBLE / 2, log_prob.astype(np.float64), -np.inf)
        return log_prob.sum(axis=tuple(range(1, log_prob.ndim))), outputs

    def _look_up(self, inputs: Arrays, action: Any) -> tuple[np.ndarray, Arrays]:
        """A LiteRT or ONNX file can't score an action, but it may list the log-probs of all."""
        log_probs, choice = None, self._choice
        if choice and self.description.get("heads_score_as_given"):
            outputs = self._run(dict(inputs), True, None, (*self._needed_to_act, choice.log_probs))
            self._check_valid(inputs, outputs)
            log_probs = choice.all_log_probs(outputs)
        if choice is None or log_probs is None:
            raise ValueError(
                "A .tflite or .onnx file can be judged only if its action is one choice, among a "
                "branch's actions or candidates. Give the model, a .keras file or a SavedModel."
            )
        (rows, count), low = log_probs.shape, choice.space.low[0]
        given = self._scorer.read(action, (rows,), True).parts[choice.sample].reshape(rows)
        inside = given.clip(low, low + count - 1)
        log_prob = np.where(inside == given, log_probs[np.arange(rows), inside - low], IMPOSSIBLE)
        sample = inside.reshape(outputs[choice.sample].shape)
        return log_prob, outputs | dict.fromkeys([choice.sample, *self._compared], sample)

    def _mean_over_actions(
        self, predict: Callable[[Arrays], np.ndarray], inputs: Arrays, outputs: Arrays
    ) -> np.ndarray:
        """The mean of `predict` over the target's actions: exact, or else from a few draws."""
        choice, total = self._choice, np.zeros(len(outputs[self._valid[0]]))
        log_probs = choice.all_log_probs(outputs) if choice else None
        most = _MOST_CHOICES if self._takes_seeds else math.inf  # Draws need seeds, to repeat.
        if choice and log_probs is not None and log_probs.shape[1] <= most:
            probs, likeliest = np.exp(log_probs), log_probs.argmax(-1)
            for each in np.flatnonzero(probs.any(axis=0)):
                index = np.where(probs[:, each] > 0, each, likeliest)  # Never a masked action.
                total += probs[:, each] * predict({choice.sample: index + choice.space.low[0]})
            return total
        for seeds in self._generator.integers(2**63, size=(_DRAWS, len(total))):
            total += predict(self._act_on(inputs, False, seeds))
        return total / _DRAWS

    def _action_in(self, outputs: Arrays) -> Any:
        return self._decode(outputs, outputs[self._valid[0]].shape, ())


def _size(output: dict[str, Any]) -> int:
    """The number of entries of a described tensor, with 1 for each open axis."""
    return math.prod(size or 1 for size in output["shape"])


def _is_one_index(space: Space) -> bool:
    if subspaces(space) or unit_axes_of(space):
        return False
    members = ArraySpace(space)
    return members.size == 1 and not members.is_continuous


def _are_equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # A discrete action may be a float, such as a count times a price, which a log has rounded.
    return np.isclose(a, b, rtol=1e-6, atol=0) if a.dtype.kind == "f" else a == b


def _shaped_like(action: Any, logged: Any, space: Space) -> Any:
    """`action` in the shapes of the `logged` one, which may hold one number as [B] or as [B, 1]."""
    if space["type"] == "OneOf":
        return action
    if parts := subspaces(space):
        logged = as_columns(logged)
        shaped = {key: _shaped_like(action[key], logged[key], x) for key, x in parts.items()}
        return shaped if isinstance(action, dict) else tuple(shaped.values())
    first = np.asarray(logged)[0] if is_table(logged) else next(iter(logged))
    return action.reshape(len(action), *np.shape(first))


def _checked(prediction: Any, rows: int) -> np.ndarray:
    """What a reward model returned, as [rows]."""
    values = np.asarray(prediction, np.float64)
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"`reward_model` must return one number for each of the {rows} rows that it is given, "
            f"which are a batch of the logs. Received shape {values.shape}."
        )
    values = values.reshape(rows)
    refuse_rows(~np.isfinite(values), "`reward_model` must return finite numbers", values)
    return values
