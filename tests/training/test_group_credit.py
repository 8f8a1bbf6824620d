"""In a PettingZoo game, a member's step earns all that its group earns because of it."""

import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.training.envs.toy_games import Simultaneous, TurnBased
from tests.training.toy_tasks import config

pytestmark = pytest.mark.slow

A, B, C = "p_0", "p_1", "p_2"
PULL = {"rewards": {A: -1}, "terminated": [A], "next": B}


class NoteSteps(tpd.Callback):
    """Keeps the group's reward and termination for each step, by the time that the agent saw."""

    def on_start(self, run):
        self.steps = {}

        def noting(steps, *arguments):
            (seen,) = steps.inputs.values()
            for time, *outcome in zip(
                seen[:, 0], steps.group.rewards, steps.group.terminated, strict=True
            ):
                self.steps.setdefault(time, set()).add(tuple(outcome))
            run.stop()
            return {}

        run.algorithm.update = noting


@pytest.mark.parametrize(
    ("game", "expected"),
    [
        (TurnBased([A, B], [PULL, {"rewards": {B: 8}}]), {0: (7, True), 1: (8, True)}),
        (TurnBased([A, B], [PULL, {"rewards": {A: 8}}]), {0: (7, True), 1: (8, True)}),
        (TurnBased([A, B], [{"rewards": {A: -1, B: 8}}]), {0: (7, True)}),
        # The leaver's step lasts until its mate has answered it, and then its return bootstraps.
        (
            TurnBased([B, A], [{}, PULL, {"rewards": {B: 8}}, {"rewards": {B: 16}}]),
            {0: (-1, False), 1: (7, False), 2: (8, False), 3: (16, True)},
        ),
        # A reward reaches the group at once, though its agent hears of it only on its next turn.
        (
            TurnBased([A, B], [{"rewards": {A: 1}}, {"rewards": {B: 2}}, {"rewards": {A: 4}}, {}]),
            {0: (3, False), 1: (6, False), 2: (4, True), 3: (0, True)},
        ),
        (
            Simultaneous([A], [PULL | {"joins": [C]}, {"rewards": {C: 8}}], late=[C]),
            {0: (7, True), 1: (8, True)},
        ),
    ],
    ids=["mate", "leaver", "never moves", "answered", "at once", "joins"],
)
def test_a_step_earns_what_the_group_earns_until_it_is_answered(train, game, expected):
    # 12 steps are a whole number of each of these games.
    settings = config("poca", hyper={"batch_size": 12, "buffer_size": 12}, jit_compile=False)
    train(game, settings, callbacks=[noted := NoteSteps()])
    assert noted.steps == {time: {outcome} for time, outcome in expected.items()}


class Lever(TurnBased):
    """The first agent may pay 0.1 for a lever, and leaves. No one sees whether it did.

    If it did, the next agent's move earns 1 for `paid`.
    """

    def __init__(self, paid, agents=(A, B)):
        super().__init__(agents, [], sizes=dict.fromkeys(agents, 2))
        self._paid = paid

    def step(self, action):
        if self._time == 0:
            first = {"rewards": {A: -0.1 * action}, "terminated": [A]}
            self._moves = [first, {"rewards": {self._paid: 1.0 * action}}]
        super().step(action)


@pytest.mark.parametrize(("trainer_type", "paid"), [("poca", B), ("poca", A), ("ppo", A)])
def test_an_agent_learns_to_pull_a_lever_and_leave(train, trainer_type, paid):
    settings = config(trainer_type, gamma=0.9, max_steps=2000, jit_compile=False)
    model = train(lambda: Lever(paid), settings).model
    pulls = tpd.PolicyModel(model).act(np.zeros((1000, 2), np.float32))
    assert pulls.mean() > 0.9
