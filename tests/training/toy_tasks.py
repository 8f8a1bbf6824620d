"""Tiny tasks whose best policy or value function is known, and short ways to train on them."""

import json
from pathlib import Path

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.command_line import invoke
from tf_policy_dists.training.envs.environment import Agents, Behavior, Environment, Steps

SIGN = spaces.Box(-1.0, 1.0, (1,))


def config(trainer_type="ppo", network=None, gamma=0.5, hyper=None, **keys):
    usual = {"batch_size": 64, "buffer_size": 128, "num_epoch": 4, "beta": 0.0}
    if trainer_type == "sac":
        usual = {"batch_size": 64, "buffer_size": 5000, "init_entcoef": 0.05, "tau": 0.05}
        usual["steps_per_update"] = 8
    behavior = {
        "trainer_type": trainer_type,
        "hyperparameters": {"learning_rate": 0.01, **usual, **(hyper or {})},
        "network_settings": {"hidden_units": 16, "num_layers": 1, **(network or {})},
        "reward_signals": {"extrinsic": {"gamma": gamma}},
        "max_steps": 3000,
        **keys,
    }
    copies = {"num_envs": 8, "seed": 0}
    return {"defaults": "mlagents", "default_settings": behavior, "env_settings": copies}


class Guess(gymnasium.Env):
    """One step: see a sign, and earn up to 1 for matching it. A random policy earns about 0."""

    observation_space = SIGN
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = int(self.np_random.choice([-1, 1]))
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observe(), float(self.score(action)), True, False, self.info()

    def observe(self):
        return np.array([self.sign], np.float32)

    def info(self):
        return {}

    def score(self, action):
        return self.sign * (2 * action - 1)


class Aim(Guess):
    """The best action is 12 + sign, within bounds that are far from -1 to 1."""

    action_space = spaces.Box(10.0, 14.0, (1,))

    def score(self, action):
        return 1 - abs(action[0] - 12 - self.sign)


class MaskedGuess(Guess):
    """Two branches. The first one's last action would pay most, but is never allowed."""

    action_space = spaces.MultiDiscrete([3, 2])

    def info(self):
        return {"action_mask": np.array([1, 1, 0, 1, 1], np.int8)}

    def score(self, action):
        assert action[0] != 2, "an illegal action"
        return self.sign * (action[0] - action[1])


class Hybrid(Guess):
    action_space = spaces.Dict({"turn": Aim.action_space, "gears": MaskedGuess.action_space})

    def info(self):
        return {"action_mask": {"gears": MaskedGuess.info(self)["action_mask"], "turn": None}}

    def score(self, action):
        return (Aim.score(self, action["turn"]) + MaskedGuess.score(self, action["gears"])) / 2


class Senses(Guess):
    """The sign is the product of what an image, a Discrete and an offset vector show."""

    observation_space = spaces.Dict(
        {
            "camera": spaces.Box(0, 255, (20, 20, 1), np.uint8),
            "room": spaces.Discrete(2, start=5),
            "dial": spaces.Box(900.0, 1100.0, (1,)),
        }
    )
    action_space = spaces.MultiDiscrete([2, 2, 2])

    def observe(self):
        self.bits = self.np_random.integers(2, size=3)
        camera = np.zeros((20, 20, 1), np.uint8)
        camera[10 * self.bits[0] :][:10] = 255
        dial = np.array([1000 + self.bits[2]], np.float32)
        return {"camera": camera, "room": 5 + self.bits[1], "dial": dial}

    def step(self, action):
        reward = float(np.all(action == self.bits))
        return self.observe(), reward, True, False, {}


class Recall(Guess):
    """The sign shows only at the start. Two steps of forced waiting come before the answer."""

    action_space = spaces.Discrete(3)

    def reset(self, **kwargs):
        self.time = 0
        return super().reset(**kwargs)

    def step(self, action):
        assert self.action_masks()[action], "an illegal action"
        self.time += 1
        is_over = self.time == 3
        return np.zeros(1, np.float32), float(is_over * self.score(action)), is_over, False, {}

    def action_masks(self):
        return [False, False, True] if self.time < 2 else [True, True, False]


class Corridor(gymnasium.Env):
    """Rooms 0, 1, 1, with reward 1 for each of the two steps, and then the episode ends.

    With gamma 0.5, termination gives V = (1.5, 1). Truncation leaves room 1 paying for ever, so
    V = (2, 2). Learning from a reset step would add a move from room 1 to room 0 that pays 0.
    """

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(1)

    def __init__(self, truncates):
        self.truncates = truncates

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        is_over = self.time == 2
        return 1, 1.0, is_over and not self.truncates, is_over and self.truncates, {}


class Crowd(Environment):
    """Agents with ever new ids, who wait 1 to 3 steps for the outcome of their one decision.

    "Match" is paid for matching the sign. "Late?team=1" appears at step 20, and is paid for
    opposing it. Rows come in a shuffled order.
    """

    name = "Crowd"
    write_extras = None

    def __init__(self):
        self.behaviors = {}

    def reset(self, seed):
        self.random, self.time, self.next_id = np.random.default_rng(seed), 0, 0
        self.signs, self.outcomes = {}, {}
        return self.step({})

    def step(self, actions):
        self.time += 1
        for name, chosen in actions.items():
            for (agent, sign), action in zip(self.signs[name].items(), chosen, strict=True):
                reward = sign * (2 * action - 1) * (1 if name == "Match" else -1)
                due = self.time + self.random.integers(3)
                self.outcomes.setdefault((name, due), []).append((agent, reward))
        names = ["Match"] if self.time < 20 else ["Match", "Late?team=1"]
        return {name: self._steps(name) for name in names}

    def _steps(self, name):
        self.behaviors.setdefault(name, Behavior(SIGN, spaces.Discrete(2), None, self.write_extras))
        count = int(self.random.integers(9))
        ids = (self.next_id + self.random.permutation(count)).tolist()
        self.next_id += count
        signs = self.random.choice([-1.0, 1.0], count)
        self.signs[name] = dict(zip(ids, signs, strict=True))
        deciding = Agents(ids, signs[:, None], np.zeros(count)) if count else None
        if not (outcomes := self.outcomes.pop((name, self.time), None)):
            return Steps(deciding)
        ended, rewards = zip(*outcomes, strict=True)
        flags = np.zeros(len(ended), bool)
        return Steps(
            deciding, Agents(ended, np.zeros((len(ended), 1)), np.array(rewards), None, flags)
        )

    def close(self):
        pass


def logged(folder):
    """The TensorBoard events in `folder`, as {tag: {step: value}}."""
    events = EventAccumulator(str(folder), {"tensors": 0}).Reload()
    return {
        tag: {event.step: tf.make_ndarray(event.tensor_proto) for event in events.Tensors(tag)}
        for tag in events.Tags()["tensors"]
    }


def failing_at(step, fail):
    """One `Guess`, which passes the outcome of that step through `fail`."""

    class Failing(Guess):
        steps = 0

        def step(self, action):
            self.steps += 1
            return fail(*super().step(action)) if self.steps == step else super().step(action)

    return Failing()


def saved(run, kind="checkpoints"):
    """The header and the arrays of a run's newest checkpoint, but for an unfinished rollout."""
    (folder,) = Path(run).glob(f"*/{kind}")
    path = max(folder.glob("[0-9]*"), key=lambda entry: int(entry.name))
    header, arrays = json.loads((path / "checkpoint.json").read_text()), {}
    for file in sorted(path.glob("*.npz" if header["trainer_type"] == "sac" else "state.npz")):
        with np.load(file) as archive:
            arrays |= archive
    return header, arrays


def export_run(run, output, *flags):
    """Runs `tf-policy-dists export`, and returns `output`."""
    result = invoke("export", str(run), str(output), *flags)
    assert result.exit_code == 0, result.output
    return output


def file_contents():
    """Every file under the current folder but the runs' locks, with its bytes."""
    files = (path for path in Path().rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def sequential(width, *layers):
    return keras.Sequential([keras.Input((width,)), *layers])


STORED_RUNS = Path(__file__).parent / "data"
# Compiling would take longer than these runs do.
BRIEF = config(network={"normalize": True}, max_steps=256, jit_compile=False)
