"""Each way in which a vector environment resets gives the right last and first observations."""

import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tests.training.envs.test_gymnasium_environment import OPENERS, every_opener, one_step
from tests.training.envs.toy_envs import VECTOR, Fixed
from tf_policy_dists.training.envs.opening import open_environment

SAME_STEP, NEXT_STEP = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP


def play(opened, count):
    """The `Steps` of so many steps, in which every action is 0."""
    with opened as environment:
        name = environment.name
        steps = [environment.reset(0)[name]]
        for _ in range(count):
            deciding = steps[-1].deciding
            actions = {name: np.zeros(len(deciding.ids), int)} if deciding else {}
            steps.append(environment.step(actions)[name])
    return steps[1:]


class Reusing(gymnasium.Env):
    """Observes 0 and then each of `path`, and is truncated. It keeps one array, mask and info."""

    observation_space, action_space = spaces.Dict(at=VECTOR), spaces.Discrete(2)

    def __init__(self, path=(1,), reuses=("observation", "mask"), terminates=False):
        self.path, self.reuses, self.terminates = path, reuses, terminates
        self.array, self.mask = np.zeros(2, np.float32), np.ones(2, bool)
        self.info = {"trail": [self.array], "action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        self.array[:], self.mask[1], self.steps = 0, True, 0
        return {"at": self.array}, self.info

    def step(self, action):
        self.array[:], self.mask[1] = self.path[self.steps], False
        self.steps += 1
        array = self.array if "observation" in self.reuses else self.array.copy()
        info = self.info if "mask" in self.reuses else {"action_mask": self.mask.copy()}
        is_over = self.steps == len(self.path)
        return {"at": array}, 0.0, is_over and self.terminates, is_over, info


@every_opener
def test_reused_arrays_are_copied_in_time(kind):
    endings = [step.ended for step in play(OPENERS[kind]([Reusing]), 4) if step.ended]
    assert len(endings) >= 2
    for ended in endings:
        assert ended.observations["at"].tolist() == [[1, 1]]
        assert ended.action_mask.tolist() == [[True, False]]
        assert ended.infos[0]["trail"][0].tolist() == [1, 1]


def in_processes(**options):
    return AsyncVectorEnv([lambda: Reusing(**options)], autoreset_mode=SAME_STEP)


@pytest.mark.parametrize(
    "options", [{"reuses": ["observation"]}, {"reuses": ["mask"]}, {"path": (1, 0)}], ids=str
)
def test_an_array_that_another_process_overwrites_is_refused(options):
    envs = in_processes(**options)
    with pytest.raises(ValueError, match="reuses an array"):
        play(open_environment(envs), 2)
    envs.close()


@pytest.mark.parametrize(
    "options",
    [
        {"path": (1, 0), "reuses": []},
        {"path": (0, 0), "reuses": ["observation"]},
        {"path": (1, 2), "terminates": True},
    ],
    ids=["a cycle", "a constant", "nothing is bootstrapped"],
)
def test_a_last_observation_may_equal_the_next_first_one(options):
    envs = in_processes(**options)
    assert sum(step.ended is not None for step in play(open_environment(envs), 8)) == 4
    envs.close()


def test_an_observation_may_be_a_row_of_a_constant_table():
    class Ring(gymnasium.Env):
        observation_space, action_space = VECTOR, spaces.Discrete(2)
        table = np.eye(2, dtype=np.float32)

        def reset(self, *, seed=None, options=None):
            self.steps = 0
            return self.table[0], {}

        def step(self, action):
            self.steps += 1
            return self.table[self.steps % 2], 0.0, False, self.steps == 2, {}

    envs = AsyncVectorEnv([Ring], autoreset_mode=SAME_STEP)
    assert play(open_environment(envs), 2)[-1].ended.observations.tolist() == [[1, 0]]
    envs.close()


class Simulator(VectorEnv):
    """Two copies that count to 3, modulo `period`, and then reset in the same step."""

    num_envs = 2
    single_observation_space, single_action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, final=None, mode=None, period=9, output=np.copy, length=3):
        self.final, self.period, self.output, self.length = final, period, output, length
        self.metadata = {} if mode is None else {"autoreset_mode": mode}
        self.array = np.zeros((2, 1), np.float32)

    def reset(self, *, seed=None, options=None):
        self.array[:] = self.steps = 0
        return self.output(self.array), {}

    def step(self, actions):
        self.steps += 1
        self.array[:], info = self.steps % self.period, {}
        if is_over := self.steps == self.length:
            info = self.final(self.array) if self.final else {}
            self.reset()
        return self.output(self.array), [[1], [2]], False, np.full((2, 1), int(is_over)), info

    def action_masks(self):
        return np.array([[1, 0], [1, 1]])


@pytest.mark.parametrize("period", [9, 3])
@pytest.mark.parametrize(
    "final",
    [
        lambda array: {"final_obs": array.copy(), "fps": 60},
        lambda array: {"final_observation": array.copy()},
        lambda array: [{"terminal_observation": row.copy()} for row in array],
    ],
)
def test_last_observations_show_the_mode_of_a_simulator(final, period):
    steps = play(open_environment(Simulator(final, period=period)), 6)
    assert [step.deciding.observations[0, 0] for step in steps] == [1, 2, 0] * 2
    deciding, ended = steps[-1]
    assert (ended.observations.tolist(), ended.rewards.tolist()) == ([[3 % period]] * 2, [1, 2])
    assert deciding.action_mask.tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "declares no autoreset mode"),
        ({"mode": SAME_STEP}, "must give the last observation"),
        ({"mode": NEXT_STEP, "length": 1}, "should spend resetting"),
        ({"final": lambda array: {"final_obs": array}}, "reuses an array"),
        ({"final": lambda x: {"final_obs": x}, "output": np.asarray, "length": 1}, "reuses"),
    ],
)
def test_a_simulator_that_would_be_misread_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        play(open_environment(Simulator(**options)), 4)


@pytest.mark.filterwarnings("ignore:.*autoreset_mode")
def test_a_wrapper_transforms_last_observations_too_or_is_refused():
    class Doubles(gymnasium.vector.VectorObservationWrapper):
        def observations(self, observations):
            return 2 * observations

    class DoublesBoth(Doubles):
        def step(self, actions):
            *result, info = super().step(actions)
            return *result, {key: 2 * value for key, value in info.items()}

    envs = Simulator(lambda array: {"final_obs": array.copy()})
    envs.observation_space = spaces.Box(0, 9, (2, 1))
    assert play(open_environment(DoublesBoth(envs)), 3)[-1].ended.observations.sum() == 2 * 6
    for wrap in (Doubles, wrappers.vector.FlattenObservation):
        with pytest.raises(ValueError, match="doesn't transform the last observation"):
            play(open_environment(wrap(envs)), 3)


def test_an_overwritten_array_that_is_out_of_reach_is_noticed(caplog):
    play(open_environment(Simulator(lambda array: {"final_obs": array.copy()})), 24)
    assert not caplog.text
    envs = Simulator(lambda array: {"final_obs": np.zeros_like(array)})
    play(open_environment(envs), 24)
    assert caplog.text.count("equals the next episode's first") == 1
    envs.procs = []
    with pytest.raises(ValueError, match="num_cpus=0"):
        play(open_environment(envs), 24)


class LikeSuperSuit(VectorEnv):
    """Has one copy's spaces, and packs the infos of a reset by process, as ProcConcatVec does."""

    __module__ = "supersuit.vector"
    num_envs, metadata, idx_starts = 2, {}, (0, 1, 2)
    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return [0, 0], [[(0, {"action_mask": [1, 0]})], [(0, {"action_mask": [0, 1]})]]

    def step(self, actions):
        infos = [{"terminal_observation": x, "action_mask": [1, 1], "score": x} for x in (2, 3)]
        return [0, 0], [1, 1], [0, 0], [1, 1], infos


def test_the_conventions_of_supersuit_are_understood():
    with open_environment(LikeSuperSuit()) as environment:
        (first,) = environment.reset(0).values()
    assert first.deciding.action_mask.tolist() == [[1, 0], [0, 1]]
    ended = one_step(LikeSuperSuit()).ended
    assert ended.observations.tolist() == [info["score"] for info in ended.infos] == [2, 3]


def test_the_spaces_of_one_copy_are_asked_for():
    envs = VectorEnv()
    envs.num_envs = 2
    with pytest.raises(TypeError, match="Set its `single_observation_space`"):
        open_environment(envs).__enter__()


@pytest.mark.parametrize(("mode", "other"), [(SAME_STEP, NEXT_STEP), (NEXT_STEP, SAME_STEP)])
def test_the_mode_of_another_vector_in_shared_metadata_is_ignored(mode, other):
    envs = SyncVectorEnv([lambda: Reusing((1, 2), terminates=True)], autoreset_mode=mode)
    envs.metadata["autoreset_mode"] = other  # As a second vector does, before Gymnasium 1.4.
    steps = play(open_environment(envs), 5)
    seen = [step.deciding.observations["at"][0, 0] for step in steps if step.deciding]
    assert seen[:4] == [1, 0, 1, 0][: len(seen)]
    assert len(seen) == (5 if mode is SAME_STEP else 3)


def test_a_single_environment_that_resets_itself_gives_its_last_observation():
    info = {"final_obs": np.float32([7, 7]), "final_info": {"n": 1}}
    env = Fixed(truncated=True)
    env.result["info"] = info
    ended = one_step(env).ended
    assert (ended.observations.tolist(), ended.infos[0]) == ([[7, 7]], {"n": 1})


def test_what_an_async_vector_cannot_send_is_avoided_or_explained():
    def make():
        return wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: 2 * reward)

    envs = AsyncVectorEnv([make])
    assert one_step(envs).deciding.rewards.tolist() == [2]
    envs.close()
    envs = AsyncVectorEnv([lambda: Fixed(info={"lock": threading.Lock()})])
    with pytest.warns(UserWarning, match="."), pytest.raises(ValueError, match="subprocesses=True"):
        one_step(envs)
    envs.close(terminate=True)
