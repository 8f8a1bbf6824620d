"""Small tasks, each as the episode of one agent. A solved episode earns about 1."""

import numpy as np
from mlagents_envs.base_env import ActionSpec, DimensionProperty, ObservationSpec, ObservationType

BEHAVIOR = "Task"
STEP_COST = 0.01


def sensor(name, shape, *properties):
    properties = properties or (DimensionProperty.NONE,) * len(shape)
    return ObservationSpec(shape, properties, ObservationType.DEFAULT, name)


class Reach:
    """Walk to a target on a board of 5 by 5 cells, by up to one cell a step along each axis.

    A step earns the share of the starting distance that it covers, less STEP_COST. So the return
    is 1 less the cost of the steps if the agent arrives, and about 0 or less for a random walk.
    Subclasses choose the sensors, and which axes have a continuous action.
    """

    agents = 8
    time_limit = 16
    sensors = (sensor("position and target", (4,)),)
    actions = ActionSpec(2, ())
    EDGE = 2

    def __init__(self, random):
        self._start_distance = 0.0
        while self._start_distance < 2:
            self.position, self.target = random.integers(-self.EDGE, self.EDGE + 1, (2, 2))
            self._start_distance = np.hypot(*(self.target - self.position))
        self._distance = self._start_distance

    def observe(self):
        return [np.concatenate([self.position, self.target]) / self.EDGE]

    def step(self, continuous, discrete):
        """Returns the reward, and whether the episode has terminated."""
        move = np.concatenate([continuous, discrete - 1])
        self.position = np.minimum(np.maximum(self.position + move, -self.EDGE), self.EDGE)
        distance = np.hypot(*(self.target - self.position))
        has_arrived = distance < 0.5
        previous, self._distance = self._distance, 0.0 if has_arrived else distance
        return (previous - self._distance) / self._start_distance - STEP_COST, has_arrived


class HybridReach(Reach):
    """One axis has a continuous action, and the other has a branch: back, stay or forward."""

    actions = ActionSpec(1, (3,))


class ImageReach(Reach):
    """A camera shows the agent in red and the target in green. Each axis has a branch."""

    PIXELS_PER_CELL = 4
    sensors = (
        sensor(
            "camera",
            (3, 20, 20),
            DimensionProperty.NONE,
            DimensionProperty.TRANSLATIONAL_EQUIVARIANCE,
            DimensionProperty.TRANSLATIONAL_EQUIVARIANCE,
        ),
    )
    actions = ActionSpec(0, (3, 3))

    def observe(self):
        image, size = np.zeros(self.sensors[0].shape, np.float32), self.PIXELS_PER_CELL
        for channel, cell in enumerate([self.position, self.target]):
            top, left = ((cell + self.EDGE) * size).astype(int)
            image[channel, top : top + size, left : left + size] = 1
        return [image]


class EntityReach(Reach):
    """The target is one of one to six entities, in any order, and the others are decoys.

    An entity's row is its offset from the agent, then (1, 0) for the target or (0, 1) for a decoy.
    Unused rows are zero, as in Unity's BufferSensor.
    """

    sensors = (
        sensor("position", (2,)),
        sensor("entities", (6, 4), DimensionProperty.VARIABLE_SIZE, DimensionProperty.NONE),
    )
    actions = ActionSpec(0, (3, 3))

    def __init__(self, random):
        super().__init__(random)
        self._count = random.integers(1, self.sensors[1].shape[0] + 1)
        self._entities = np.zeros(self.sensors[1].shape)
        self._entities[: self._count, :2] = random.integers(
            -self.EDGE, self.EDGE + 1, (self._count, 2)
        )
        self._entities[: self._count, 3] = 1
        self._entities[random.integers(self._count)] = [*self.target, 1, 0]

    def observe(self):
        rows = self._entities.copy()
        rows[: self._count, :2] = (rows[: self._count, :2] - self.position) / self.EDGE
        return [self.position / self.EDGE, rows]


class Recall:
    """Move two positions from 0 to a goal of -1 or +1, which shows only in the first two steps.

    One position has a continuous action and the other a branch, and each moves by up to 0.5 a
    step. Once both are at an edge, the episode pays 1.06 times the mean of position * goal. Earlier
    steps cost STEP_COST, so the best return is 1.05.
    """

    agents = 1
    time_limit = None
    sensors = (sensor("goal", (1,)),)
    actions = ActionSpec(1, (2,))
    STRIDE = 0.5

    def __init__(self, random):
        self.goal = 2.0 * random.integers(2) - 1
        self._positions, self._steps = np.zeros(self.actions.continuous_size * 2), 0

    def observe(self):
        return [np.array([self.goal if self._steps < 2 else 0.0])]

    def step(self, continuous, discrete):
        """Returns the reward, and whether the episode has terminated."""
        move = np.concatenate([continuous, 2 * discrete - 1]).clip(-self.STRIDE, self.STRIDE)
        self._positions = (self._positions + move).clip(-1, 1)
        self._steps += 1
        if np.abs(self._positions).min() < 1:
            return -STEP_COST, False
        return 1.06 * self.goal * self._positions.mean(), True


class Corner(Recall):
    """`Recall` with four positions that move by up to 0.8 a step, and a goal that always shows."""

    actions = ActionSpec(2, (2, 2))
    STRIDE = 0.8

    def observe(self):
        return [np.array([self.goal])]


TASKS = {
    "vector": Reach,
    "image": ImageReach,
    "hybrid": HybridReach,
    "memory": Recall,
    "variable_length": EntityReach,
    "corner": Corner,
}
