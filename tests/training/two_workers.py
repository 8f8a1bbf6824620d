"""What each of two workers runs, for test_workers.py: python -m tests.training.two_workers RANK.

It prints each scenario's result as JSON. The workers' environments differ on purpose.
"""

import functools
import hashlib
import json
import runpy
import sys
import tempfile

import numpy as np
import tensorflow as tf
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.checks import ROOT
from tests.training.demonstrations.writers import record, write_demo
from tests.training.duels import ASYMMETRIC, Duel, duel_config
from tests.training.envs.toy_games import Simultaneous
from tests.training.toy_tasks import SIGN, Aim, Guess, config, failing_at
from tf_policy_dists.training.envs.environment import Agents, Behavior, Environment, Steps

RANK = int(sys.argv[1]) if __name__ == "__main__" else 0  # pytest imports it, for doctests.
# One worker brings its own strategy, and the other leaves that to `train`.
STRATEGY = tf.distribute.MultiWorkerMirroredStrategy() if RANK else None
train = functools.partial(tpd.train, progress=False, export_dir=None, strategy=STRATEGY)


def digest(arrays):
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()


def state_of(run):
    """All that must be equal on the two workers."""
    state = {"steps": run.steps, "variables": {k: digest([x]) for k, x in run.variables.items()}}
    if run.window is not None:
        state["snapshots"] = [digest(values) for values in run.window.arrays().values()]
        state |= run.window.state().model_dump(exclude={"opponent_steps"})
    return state


class States(tpd.Callback):
    def __init__(self):
        self.first, self.last = {}, {}

    def on_start(self, run):
        self.first[run.behavior] = state_of(run)

    def on_end(self, run):
        self.last[run.behavior] = state_of(run)


def states(env, settings, *callbacks, **options):
    train(env, settings, callbacks=[noted := States(), *callbacks], **options)
    return {"first": noted.first, "last": noted.last}


def ppo():
    actions, seeds = [], []

    class OneSided(Aim):
        """Each worker meets only one of the two signs, so neither can learn the task alone."""

        def observe(self):
            self.sign = 2 * RANK - 1
            return super().observe() + 10

        def reset(self, *, seed=None, options=None):
            seeds.extend([] if seed is None else [seed])
            return super().reset(seed=seed)

        def score(self, action):
            actions.append(float(action[0]))
            return super().score(action)

    settings = config(network={"normalize": True}, max_steps=3072)
    result = train(OneSided, settings, export_dir="saved_models")["OneSided"]
    settings["default_settings"]["jit_compile"] = False
    resumed = train(OneSided, settings, resume=True)["OneSided"]
    (normalizer,) = [layer for layer in result.model.layers if hasattr(layer, "variance")]
    params = result.model({"observation": np.array([[9.0], [11.0]])})["params"]
    return {
        "steps": [result.steps, resumed.steps],
        "weights": [digest(x.model.get_weights()) for x in (result, resumed)],
        "normalizer": [weight.item() for weight in normalizer.get_weights()],
        "means": params.numpy()[:, 0].tolist(),
        "actions": actions,
        "seeds": seeds,
    }


def signals():
    with tempfile.TemporaryDirectory() as folder:
        records = [record([sign], continuous=[12 + sign]) for sign in (-1, 1) * 9]
        demos = {"demo_path": write_demo(folder + "/expert.demo", records, 1)}
        rnd = {"network_settings": {"normalize": True}}
        blocks = {"gail": demos | {"use_vail": True}, "rnd": rnd}
        return states(Aim, config(reward_signals=blocks, behavioral_cloning=demos, max_steps=256))


class Squad(Environment):
    """One group, paid for each member that takes the action 1. On worker 1 it grows in mid-run."""

    name = "Squad"

    def __init__(self):
        self.behaviors, self.time = {"A": Behavior(SIGN, spaces.Discrete(2))}, 0

    def reset(self, seed):
        return {"A": Steps(self.agents())}

    def step(self, actions):
        ended = self.agents()
        ended = ended._replace(group_rewards=np.full(len(ended.ids), actions["A"].mean()))
        self.time += 1
        return {"A": Steps(self.agents(), ended)}

    def agents(self):
        size = 5 if RANK and self.time > 50 else 2 + RANK
        return Agents(range(size), np.zeros((size, 1)), np.zeros(size), groups=[1] * size)

    def close(self):
        pass


def poca():
    noted = States()
    model = train(Squad(), config("poca", max_steps=1500), callbacks=[noted])["A"].model
    logits = model({"observation": np.zeros((1, 1))})["params"].numpy()[0]
    return {"last": noted.last, "odds": float(np.exp(logits[1] - logits[0]))}


def a2c():
    """A compiled step of a user's own, on trajectories whose size changes on worker 1 alone."""
    runpy.run_path(ROOT / "examples/a2c.py")["A2c"].supports_workers = True
    behavior = {"trainer_type": "a2c", "hyperparameters": {"buffer_size": 32}, "max_steps": 512}
    return states(Squad(), {"default_settings": behavior}, run_id="a2c")


def learning_duel(**keys):
    settings = duel_config(**keys)
    settings["default_settings"]["hyperparameters"]["learning_rate"] = 0.01
    return settings


def symmetric():
    """A lesson resets the game, and worker 1 alone asks the resumed run to stop."""

    class StopsOneWorker(tpd.Callback):
        def on_update(self, run, metrics):
            if RANK:
                run.stop()

    env = Duel(lengths=[(2, 3, 5, 8), (4, 7)][RANK])
    env.set_parameters = lambda samplers: None
    criteria = {"measure": "progress", "threshold": 0.2, "require_reset": True}
    lessons = [{"value": 1, "completion_criteria": criteria}, {"value": 2}]
    settings = learning_duel(max_steps=120) | {
        "environment_parameters": {"x": {"curriculum": lessons}}
    }
    result = states(env, settings)
    result["resets"] = env.resets
    return result | {"resumed": states(env, None, StopsOneWorker(), resume=True, max_steps=999)}


def elo():
    """Team 0 learns throughout, and beats the one snapshot in every game."""
    env = Duel(lengths=[(2, 3), (5,)][RANK])
    keys = {"save_steps": 999, "team_change": 999, "play_against_latest_model_ratio": 0}
    result = states(env, duel_config(max_steps=40, **keys), run_id="elo")
    return result | {"games": env.games_started - len(env.lengths)}


def asymmetric():
    """Cat moves first on one worker, and Mouse on the other."""

    class OwnOpening(Duel):
        def _to_move(self, team):
            return super()._to_move((team + RANK) % 2)

    env, settings = OwnOpening(ASYMMETRIC), learning_duel(max_steps=40, team_change=30)
    result = states(env, settings, run_id="chase")
    return result | {"resumed": states(env, settings, run_id="chase", resume=True)}


def refusals():
    class BreaksBeforeMouseMoves(Duel):
        def step(self, actions):
            return 1 / 0

    own_batches = config(hyper={"batch_size": 64 >> RANK})
    cases = {
        "sac": lambda: train(Guess, config("sac")),
        "two behaviours": lambda: train(Simultaneous("ab", [{}]), config()),
        "other settings": lambda: train(Guess, own_batches),
        "the chief's run exists": lambda: train(Guess, config(), run_id="elo"),
        "an early crash": lambda: train(
            BreaksBeforeMouseMoves(ASYMMETRIC), duel_config(), run_id="early"
        ),
        "a crash": lambda: train(
            failing_at(3, lambda *_: 1 / 0) if RANK else Guess, config(), run_id="crash"
        ),
    }
    errors = {}
    for name, case in cases.items():
        try:
            case()
        except Exception as error:
            errors[name] = "\n".join([repr(error), *getattr(error, "__notes__", ())])
    return errors


if __name__ == "__main__":
    # The scenarios after the refusals show that the workers are still in step.
    scenarios = [elo, refusals, ppo, signals, poca, a2c, symmetric, asymmetric]
    print(json.dumps({scenario.__name__: scenario() for scenario in scenarios}))
