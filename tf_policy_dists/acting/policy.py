"""`Policy`: acts with a stored or live network, as an environment expects."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_policy_dists.acting.actions import action_decoder, output_names
from tf_policy_dists.acting.observations import ObservationReader
from tf_policy_dists.acting.runtime import Arrays, Runtime, fresh_seeds, process_generator
from tf_policy_dists.acting.scoring import ActionScorer
from tf_policy_dists.masks.inputs import MaskReader
from tf_policy_dists.specs.input_slot import InputSlot, flagged_rows, is_surely_below

_DETERMINISTIC = InputSlot("deterministic", {"dtype": "bool", "shape": [None]})
_SEED = InputSlot("seed", {"dtype": "int64", "shape": [None]})


class Policy:
    """An export that takes Gymnasium's observations and gives its actions. See `load_policy`.

    With recurrent state, use one `Policy` for each stream of episodes.

    Attributes:
        description: The export's inputs, outputs, action space and library versions.
        state: The recurrent state that the next call starts from, by input name, each [B, ...].
            What is absent counts as zeros. Assign to it to switch between episodes.

    >>> model = keras.Sequential([keras.Input((4,)), tpd.GaussianHead(2)])
    >>> policy = tpd.load_policy(tpd.export_saved_model(model, "saved_models/acting"))
    >>> policy.act([0, 0, 0, 0], deterministic=True)
    array([0., 0.], dtype=float32)
    """

    def __init__(self, runtime: Runtime) -> None:
        self.description = description = runtime.description
        self.state: Arrays = {}
        self._runtime = runtime
        self._observations = ObservationReader(description)
        self._masks = MaskReader(description, is_required=True)
        self._next_state = {
            InputSlot(name, entry): entry["next"]
            for name, entry in description["inputs"].items()
            if entry["role"] == "state"
        }
        # These may hold NaN for a masked candidate or an absent unit, so `valid` alone judges them.
        self._padded = {
            name for name, entry in description["inputs"].items() if entry.get("has_padding")
        }
        self._decode = action_decoder(description["action_space"], description["action"])
        self._valid = description["valid"]
        needed = [*output_names(description["action"]), *self._valid, *self._next_state.values()]
        self._needed_to_act = tuple(dict.fromkeys(needed))
        self._takes_seeds = "seeded" in description["signatures"]
        self._noise = description["signatures"]["serving_default"].get("noise")

    def act(
        self,
        observation: Any,
        action_mask: Any = None,
        deterministic: Any = False,
        seed: Any = None,
    ) -> Any:
        """Returns the action for one observation, or the actions for a batch.

        A DataFrame is a batch, even with one row, and `df.iloc[0]` is one observation. Each input
        takes the column of its name, whose scalars fit the shape () or (1,). Other columns are
        ignored, but an unknown key of a dict is an error. If the only input is a vector of n
        numbers and no column holds it, a table's n columns are its entries, in order.

        Args:
            observation: An array, number or string, or dicts and tuples of them, with or without a
                batch axis; or a DataFrame. A dict or DataFrame may also hold the mask, under the
                name of that input.
            action_mask: 1 or True where an action is allowed: flat, or nested like the action
                space. A model with mask inputs needs a mask for each; a part that is `None`
                allows everything. A batch may share one mask.
            deterministic: Whether to act greedily; one bool, or one for each row.
            seed: An integer that makes a row's draw replayable; one for each row of a batch.
                A .tflite or .onnx file doesn't take it.

        Returns:
            A member of the action space, or a batch of them as a vector environment takes it.

        Raises:
            ValueError: If a shape or key is wrong, the mask is missing, a value is outside its
                space or its input's dtype, or a row has no valid action because of a NaN or a
                wholly masked branch. The recurrent state then stays as it was.
            RuntimeError: If the policy needs TensorFlow, and the process has since been forked.
        """
        inputs, is_batch = self._read(observation, action_mask)
        self._check_values(inputs)
        outputs = self._run(inputs, deterministic, seed, self._needed_to_act)
        self._check_valid(inputs, outputs)
        self._carry_state(outputs)
        return self._decode(outputs, outputs[self._valid[0]].shape, () if is_batch else (0,))

    def log_prob(self, observation: Any, action: Any, action_mask: Any = None) -> Any:
        """Returns the log-probability of a logged action, or of one for each row of a batch.

        Like `act`, it starts from the carried recurrent state and advances it. So score an episode
        step by step after `reset`, with a `Policy` that is not acting meanwhile.

        The log-prob is the sampling policy's, also for a greedy action. Near a tanh bound a float32
        action loses precision: a draw's exact log-prob is `log_propensity`, from `run`.

        Args:
            observation: As for `act`.
            action: What `act` returns for such an observation: a member of the action space, or a
                batch of them.
            action_mask: As for `act`.

        Returns:
            A scalar, [B] for a batch or [B, T] for sequences, summed over every part of the action.
            It is -1e30, whose exp is 0, for an action that is masked or outside the action space.

        Raises:
            ValueError: For what `act` refuses, for an action that has the wrong shape or holds NaN,
                for a model that changes its head's `sample`, and for a .tflite or .onnx file,
                which can only act.

        >>> model = keras.Sequential([keras.Input((4,)), tpd.MultiCategoricalHead([4])])
        >>> policy = tpd.load_policy(tpd.export_saved_model(model, "saved_models/scoring"))
        >>> np.exp(policy.log_prob(np.zeros((2, 4)), [3, 4]))
        array([0.25, 0.  ], dtype=float32)
        """
        if "evaluate" not in self.description["signatures"]:
            raise ValueError(
                "`log_prob` needs a SavedModel or a .keras file: a .tflite or .onnx file holds "
                "only the graph that acts. Write the model with export_saved_model and load that. "
                "For the log-prob of an action as it is drawn, read `log_propensity` from `run`."
            )
        inputs, is_batch = self._read(observation, action_mask)
        self._check_values(inputs)
        log_probs, outputs = self._score(inputs, action, is_batch)
        self._carry_state(outputs)
        return log_probs if is_batch else log_probs[0]

    def run(
        self,
        observation: Any,
        action_mask: Any = None,
        deterministic: Any = False,
        seed: Any = None,
    ) -> Arrays:
        """Like `act`, but returns every output by name: log-probs, a value, `valid` and the rest.

        `log_propensity`, [B], is what a service logs: the log-prob that this call returned this
        action, over all heads. It is 0 for a greedy action.

        An invalid row does not raise. One observation gives outputs without a batch axis.
        """
        inputs, is_batch = self._read(observation, action_mask)
        outputs = self._run(inputs, deterministic, seed, list(self.description["outputs"]))
        self._carry_state(outputs)
        return outputs if is_batch else {name: array[0] for name, array in outputs.items()}

    def reset(self, rows: Any = None) -> None:
        """Forgets the recurrent state: all of it, or that of `rows` (indices, or one bool each)."""
        if rows is None:
            self.state = {}
            return
        self.state = {name: np.array(array) for name, array in self.state.items()}
        for array in self.state.values():
            array[rows] = 0

    @functools.cached_property
    def _scorer(self) -> ActionScorer:
        return ActionScorer(self.description)

    def _score(
        self, inputs: Arrays, action: Any, is_batch: bool, more_outputs: Sequence[str] = ()
    ) -> tuple[np.ndarray, Arrays]:
        """Returns the log-probs of `action`, and the outputs of the call that scored it."""
        scorer = self._scorer
        leading = scorer.leading_shape(inputs, self._observations.slots)
        logged = scorer.read(action, leading, is_batch)
        inputs = inputs | scorer.inputs(logged)
        needed = tuple(dict.fromkeys([*scorer.outputs, *self._needed_to_act, *more_outputs]))
        outputs = self._runtime.run(inputs, needed, "evaluate")
        self._check_valid(inputs, outputs)
        return scorer.log_probs(logged, inputs, outputs), outputs

    def _check_values(self, inputs: Arrays) -> None:
        self._observations.check_bounds(inputs)
        for name, array in inputs.items():
            # Checked here because a runtime's ReLU or tanh can turn NaN into a number.
            is_checked = array.dtype.kind == "f" and name not in self._padded
            if is_checked and not is_surely_below(array, math.inf) and np.isnan(array).any():
                rows = flagged_rows(np.isnan(array))
                raise ValueError(f"Input {name!r} holds NaN in the rows {rows}.")

    def _check_valid(self, inputs: Arrays, outputs: Arrays) -> None:
        for name in self._valid:
            valid = outputs[name]
            if np.count_nonzero(valid) < valid.size:
                for slot in (*self._observations.slots, *self._next_state):
                    is_checked = slot.dtype.kind == "f" and slot.name not in self._padded
                    if is_checked and (rows := flagged_rows(np.isinf(inputs[slot.name]))):
                        raise ValueError(f"Input {slot.name!r} holds infinity in the rows {rows}.")
                raise ValueError(
                    f"No valid action exists for the rows {flagged_rows(~valid)} ({name!r} is "
                    "false): the mask forbids a whole branch, or the network gave NaN. Allow at "
                    "least one action in each branch, give a head of branches `optional_branches`, "
                    "or leave such a unit out of `present`; and check the observation and weights."
                )

    def _read(
        self, observation: Any, action_mask: Any, is_batch: bool = False
    ) -> tuple[Arrays, bool]:
        inputs, is_batch, named = self._observations.read(observation, is_batch)
        first = next(iter(inputs.values()))
        if not len(first):
            raise ValueError(f"`observation` must have at least one row. Received {first.shape}.")
        if action_mask is None:
            action_mask = named.get("action_mask")
        if self._masks.slots or action_mask is not None:
            inputs |= self._masks.read(action_mask, named, inputs)
        for slot in self._next_state:
            inputs[slot.name] = self._read_state(slot, named, len(first))
        return inputs, is_batch

    def _read_state(self, slot: InputSlot, named: dict[str, Any], batch_size: int) -> np.ndarray:
        if slot.name in named:
            return slot.read_rows(named[slot.name], batch_size)
        if slot.name not in self.state:
            return np.zeros((batch_size, *slot.shape), slot.dtype)
        state, _ = slot.read(self.state[slot.name])
        if len(state) != batch_size:
            raise ValueError(
                f"The policy carries recurrent state for {len(state)} rows, but received "
                f"{batch_size}. Call reset() before changing the batch size."
            )
        return state

    def _run(self, inputs: Arrays, deterministic: Any, seed: Any, outputs: Sequence[str]) -> Arrays:
        if self._takes_seeds and seed is None and isinstance(deterministic, bool):
            # Quicker than `seeded`, which computes both a draw and the greedy action.
            signature = "deterministic" if deterministic else "serving_default"
            return self._runtime.run(inputs, outputs, signature)
        batch_size = len(next(iter(inputs.values())))
        inputs["deterministic"] = (
            np.zeros(batch_size, bool)
            if deterministic is False
            else _DETERMINISTIC.read_rows(deterministic, batch_size)
        )
        if self._takes_seeds:
            inputs["seed"] = fresh_seeds(batch_size) if seed is None else _seeds(seed, batch_size)
            return self._runtime.run(inputs, outputs, "seeded")
        if seed is not None:
            raise ValueError(
                "`seed` needs a SavedModel or a .keras file. With a .tflite or .onnx file, `act` "
                "always draws fresh noise, even if the file was exported with noise_input=True: "
                "that option is for programs that call LiteRT or ONNX Runtime themselves. Leave "
                "out `seed`, or load a SavedModel."
            )
        if self._noise:
            shape = (batch_size, self._noise["shape"][1])
            inputs["noise"] = process_generator().random(shape, np.float32)
        return self._runtime.run(inputs, outputs)

    def _carry_state(self, outputs: Arrays) -> None:
        if self._next_state:
            self.state = {slot.name: outputs[output] for slot, output in self._next_state.items()}


def _seeds(seed: Any, batch_size: int) -> np.ndarray:
    seeds, _ = _SEED.read(seed)
    if len(seeds) != batch_size:
        raise ValueError(
            f"`seed` must hold one integer for each of the {batch_size} rows, since rows with "
            f"one seed share their noise. Received {len(seeds)}."
        )
    return seeds
