"""The policy that is judged: how likely it is to take each logged action, and what it expects."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tf_policy_dists.acting.actions import output_names
from tf_policy_dists.acting.observations import as_columns
from tf_policy_dists.acting.policy import Policy
from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.logs.rows import refuse_rows
from tf_policy_dists.specs.action_spaces import ArraySpace, Space, subspaces, unit_axes_of
from tf_policy_dists.specs.numbers import IMPOSSIBLE

RewardModel = Callable[[Any, Any], Any]

# A batch has at most this many rows, and about this many numbers in its inputs and parameters.
_MOST_ROWS, _MOST_ENTRIES = 8192, 2**21
# The reward model is asked about every action of up to this many. Otherwise it gets `_DRAWS` draws.
_MOST_CHOICES, _DRAWS = 256, 16


class Scores(NamedTuple):
    """What the target makes of some logged rows, each float [B].

    Attributes:
        log_prob: Of the logged action; -inf if the target never takes it.
        predicted, expected: The reward model's value for the logged action, and its mean over the
            target's actions. Both are 0 without a reward model.
    """

    log_prob: np.ndarray
    predicted: Any = 0.0
    expected: Any = 0.0


class TargetPolicy(Policy):
    """Scores logged rows with the network of `policy`, whose recurrent state it leaves alone.

    Attributes:
        is_discrete: Whether the log-probs are of a mass, and not of a density.
    """

    def __init__(self, policy: Policy, is_greedy: bool, reward_model: RewardModel | None) -> None:
        super().__init__(policy._runtime)
        self._is_greedy, self._reward_model = is_greedy, reward_model
        self._generator = np.random.default_rng(0)  # The same logs give the same report.
        description, self._space = self.description, self.description["action_space"]
        kinds = set(description.get("probabilities") or [_probability_of(self._space)])
        self.is_discrete = kinds == {"mass"}
        if "none" in kinds or (is_greedy and not self.is_discrete):
            raise ValueError(
                "Logs can't judge a continuous action that has no density, such as a greedy one or "
                "that of a DeterministicHead: no logged action equals it exactly. Judge a policy "
                "that draws, such as a GaussianHead with a small sigma, or use a BinnedHead."
            )

        samples, outputs = output_names(description["action"]), description["outputs"]
        # Two actions are the same if these outputs are. For a binned action, that is its bin.
        raw = [self._scorer.beside(name, "raw_sample") for name in samples]
        self._identity = [
            index if index in outputs and "int" in outputs[index]["dtype"] else sample
            for sample, index in zip(samples, raw, strict=True)
        ]
        # If the action is one index, this output may hold the log-probs of all its values.
        self._choices: list[str] = []
        if _is_one_index(self._space) and len(outputs[self._valid[0]]["shape"]) == 1:
            self._sample, self._index = samples[0], ArraySpace(self._space)
            self._choices = list({self._scorer.beside(samples[0], "log_probs")} & outputs.keys())

    def batch_size(self, observation: Any, action_mask: Any) -> int:
        """How many rows to score at a time, given one row."""
        inputs, _ = self._read(observation, action_mask, is_batch=True)
        outputs = self.description["outputs"]
        params = (x["shape"] for name, x in outputs.items() if name.endswith("params"))
        entries = sum(x.size for x in inputs.values())
        entries += sum(math.prod(size or 1 for size in shape) for shape in params)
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
        greedy = None
        if self._is_greedy:
            greedy = self._run(dict(inputs), True, None, self._needed_to_act)
            # Scored in the same way, both actions agree wherever a head ignores an entry.
            _, scored = self._evaluate(inputs, self._action_in(greedy))
            is_same = log_prob > -np.inf
            for name in self._identity:
                agrees = _are_equal(logged[name], scored[name])
                is_same &= agrees.all(axis=tuple(range(1, agrees.ndim)))
            log_prob = np.where(is_same, 0.0, -np.inf)
        if (reward_model := self._reward_model) is None:
            return Scores(log_prob)

        def predict(outputs: Arrays, is_needed: Any = True) -> np.ndarray:
            taken = _shaped_like(self._action_in(logged | outputs), action, self._space)
            return _checked(reward_model(observation, taken), len(log_prob), is_needed)

        expected = predict(greedy) if greedy else self._mean_over_actions(predict, inputs, logged)
        return Scores(log_prob, predict({}, log_prob > -np.inf), expected)

    def _evaluate(self, inputs: Arrays, action: Any) -> tuple[np.ndarray, Arrays]:
        """The log-prob [B] of `action`, and the outputs, in which it is the `sample`."""
        wanted = [*self._identity, *self._choices]
        if "evaluate" not in self.description["signatures"]:
            log_prob, outputs = self._look_up(inputs, action, wanted)
        else:
            needs_more = self._is_greedy or self._reward_model is not None
            log_prob, outputs = self._score(inputs, action, True, wanted if needs_more else [])
        log_prob = np.where(log_prob > IMPOSSIBLE / 2, log_prob.astype(np.float64), -np.inf)
        return log_prob.sum(axis=tuple(range(1, log_prob.ndim))), outputs

    def _look_up(self, inputs: Arrays, action: Any, wanted: list[str]) -> tuple[np.ndarray, Arrays]:
        """A LiteRT or ONNX file can't score an action, but it may list the log-probs of all."""
        outputs = self._run(dict(inputs), True, None, (*{*self._needed_to_act, *wanted},))
        self._check_valid(inputs, outputs)
        log_probs = self._all_log_probs(outputs)
        if log_probs is None or not self.description.get("heads_score_as_given"):
            raise ValueError(
                "A .tflite or .onnx file can be judged only if its action is one choice, as of a "
                "categorical head with one branch. Give the model, a .keras file or a SavedModel."
            )
        rows, count = log_probs.shape
        given = self._scorer.read(action, (rows,), True).parts[self._sample].reshape(rows)
        low = self._index.low[0]
        inside = given.clip(low, low + count - 1)
        log_prob = np.where(inside == given, log_probs[np.arange(rows), inside - low], IMPOSSIBLE)
        return log_prob, outputs | dict.fromkeys([self._sample, *self._identity], inside)

    def _all_log_probs(self, outputs: Arrays) -> np.ndarray | None:
        """[B, N], of each value of an action that is one index. None if the head gives no such."""
        if not self._choices:
            return None
        log_probs = outputs[self._choices[0]].astype(np.float64)
        is_complete = self._index.is_pointer or [*log_probs.shape[1:]] == self._index.branches
        sums_to_one = is_complete and np.allclose(np.exp(log_probs).sum(-1), 1, atol=1e-3)
        return log_probs if sums_to_one else None

    def _mean_over_actions(
        self, predict: Callable[[Arrays], np.ndarray], inputs: Arrays, outputs: Arrays
    ) -> np.ndarray:
        """The mean of `predict` over the target's actions: exact, or else from a few draws."""
        log_probs, rows = self._all_log_probs(outputs), len(outputs[self._valid[0]])
        total = np.zeros(rows)
        if log_probs is None or (self._takes_seeds and log_probs.shape[1] > _MOST_CHOICES):
            for seeds in self._generator.integers(2**63, size=(_DRAWS, rows)):
                total += predict(self._run(dict(inputs), False, seeds, self._needed_to_act))
            return total / _DRAWS
        probs, likeliest = np.exp(log_probs), log_probs.argmax(-1)
        for choice in np.flatnonzero(probs.any(axis=0)):
            # The reward model may know nothing of a masked action, so such a row asks of another.
            index = np.where(probs[:, choice] > 0, choice, likeliest)
            total += probs[:, choice] * predict({self._sample: index + self._index.low[0]})
        return total

    def _action_in(self, outputs: Arrays) -> Any:
        return self._decode(outputs, outputs[self._valid[0]].shape, ())


def _probability_of(space: Space) -> str:
    """What the log-probs of an export are of, if its description has only the action's space."""
    if parts := subspaces(space):
        return min(map(_probability_of, parts.values()), key=["density", "mass"].index)
    return "density" if ArraySpace(space).is_continuous else "mass"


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
        logged = as_columns(logged) if space["type"] == "Dict" else logged
        shaped = {key: _shaped_like(action[key], logged[key], x) for key, x in parts.items()}
        return shaped if isinstance(action, dict) else tuple(shaped.values())
    return action.reshape(len(action), *np.shape(next(iter(logged))))


def _checked(prediction: Any, rows: int, is_needed: Any) -> np.ndarray:
    """What a reward model returned, as [rows]. It may hold anything where it isn't needed."""
    values = np.asarray(prediction, np.float64)
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"`reward_model` must return one number for each of the {rows} rows that it is given, "
            f"which are a batch of the logs. Received shape {values.shape}."
        )
    values = np.where(is_needed, values.reshape(rows), 0.0)
    refuse_rows(~np.isfinite(values), "`reward_model` must return finite numbers", values)
    return values
