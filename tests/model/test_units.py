"""Units and branches out of play in a whole model: acting, scoring, fitting and training."""

import functools
import json

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from scipy import special

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_frequencies
from tests.training.demonstrations.writers import write_minari

RANDOM = np.random.default_rng(0)
# The first unit is forced to (2, 0), the second is out of play, and the third has four choices.
MASK = np.array([[0, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 0, 1, 1]], bool)


def cell_head():
    return tpd.MultiCategoricalHead([3, 2], optional_branches=True, kernel_initializer="zeros")


def list_model(inner, present_dtype="bool"):
    inputs = {
        "units": keras.Input((None, 2), name="units"),
        "present": keras.Input((None,), dtype=present_dtype, name="present"),
    }
    head = tpd.PerUnitHead(inner)
    if isinstance(head.mask_size, int):
        inputs["action_mask"] = keras.Input((None, head.mask_size), name="action_mask")
    arguments = {key: inputs.get(key) for key in ("present", "action_mask")}
    return keras.Model(inputs, head(inputs["units"], **arguments))


def units(count, absent=0):
    return {"units": np.zeros((count, 2)), "present": np.arange(count) < count - absent}


@pytest.fixture(scope="module", params=["live", pytest.param("saved", marks=pytest.mark.slow)])
def policy(request, tmp_path_factory):
    if request.param == "live":
        return tpd.PolicyModel(list_model(cell_head()))
    return tpd.load_policy(
        tpd.export_saved_model(list_model(cell_head()), tmp_path_factory.mktemp("x"))
    )


BY_BRANCH = tuple(tuple(np.split(row, [3])) for row in MASK.astype(np.int8))


@pytest.mark.parametrize(
    "mask",
    [MASK, MASK.ravel(), (MASK[:, :3], MASK[:, 3:]), BY_BRANCH, sum(BY_BRANCH, ())],
    ids=["by unit", "flat", "by branch", "gymnasium's grid", "gymnasium's list"],
)
def test_every_layout_of_a_mask(policy, mask):
    action = policy.act(units(3), mask, deterministic=True)
    assert action.tolist() == [[2, 0], [0, 0], [0, 0]]
    assert_close(policy.log_prob(units(3), [[2, 0], [-1, -1], [1, 1]], mask), -np.log(4))


def test_a_flat_mask_for_one_unit_is_not_taken_for_several(policy):
    batch = {key: np.stack([x] * 3) for key, x in units(1).items()}
    assert policy.act(batch, MASK, deterministic=True).tolist() == [[[2, 0]], [[0, 0]], [[0, 0]]]
    for mask in (MASK[0], MASK[0].tolist(), BY_BRANCH[:1]):
        assert policy.act(units(1), mask).tolist() == [[2, 0]]
    with pytest.raises(ValueError, match="an entry for each unit"):
        policy.act(units(1), MASK)


def test_an_open_grid_takes_its_sizes_from_the_observation():
    board, mask = keras.Input((None, None, 1)), keras.Input((None, None, 5))
    head = tpd.PerUnitHead(cell_head(), unit_axes=2)
    policy = tpd.PolicyModel(keras.Model([board, mask], head(board, action_mask=mask)))
    grid = np.stack([MASK, MASK[::-1]])
    for layout in (grid.ravel(), grid.reshape(6, 5), (BY_BRANCH, BY_BRANCH[::-1])):
        action = policy.act(np.zeros((2, 3, 1)), layout, deterministic=True)
        assert action[..., 0].tolist() == [[2, 0, 0], [0, 0, 2]]


@pytest.mark.parametrize("sides", [(None, None), (2, 3)], ids=str)
def test_a_transposed_grid_of_masks_is_refused(sides):
    board, mask = keras.Input((*sides, 1)), keras.Input((*sides, 5))
    head = tpd.PerUnitHead(cell_head(), unit_axes=2)
    policy = tpd.PolicyModel(keras.Model([board, mask], head(board, action_mask=mask)))
    transposed = np.stack([MASK, MASK], axis=1)
    for rows in [(), (1,), (4,)]:
        with pytest.raises(ValueError, match=r"3, 2"):
            policy.act(np.zeros((*rows, 2, 3, 1)), np.broadcast_to(transposed, (*rows, 3, 2, 5)))


@pytest.mark.slow
def test_a_served_grid_draws_by_the_right_law_in_the_cells_in_play(tmp_path):
    logits, mask = keras.Input((None, None, 43)), keras.Input((None, None, 43))
    cell = tpd.MultiCategoricalHead([3, 40], 0.5, optional_branches=True, project=False)
    out = tpd.PerUnitHead(cell, unit_axes=2)(logits, action_mask=mask)
    policy = tpd.load_policy(tpd.export_saved_model(keras.Model([logits, mask], out), tmp_path))
    board, legal = RANDOM.normal(size=(2, 3, 43)), np.zeros((2, 3, 43), bool)
    legal[0, 1, 1:], legal[1, 2, :3] = True, True
    outputs = policy.run(np.stack([board] * 5000), legal)
    expected = np.zeros((5000, 2, 3))
    for place, branch, columns in [
        ((0, 1), 0, np.s_[:3]),
        ((0, 1), 1, np.s_[3:]),
        ((1, 2), 0, np.s_[:3]),
    ]:
        probs = special.softmax(np.where(legal, 2 * board, -np.inf)[place][columns])
        drawn = outputs["sample"][:, *place, branch]
        assert_frequencies(drawn, probs)
        expected[:, *place] += np.log(probs[drawn])
    assert_close(outputs["unit_log_probs"], expected)
    assert not outputs["sample"][:, ~legal.any(-1)].any()
    for empty in (board, board[:0]):
        assert not policy.act(empty, np.zeros(empty.shape)).any()


def test_any_number_of_units(policy):
    for count, absent in [(0, 0), (1, 0), (7, 2)]:
        batch = {key: np.stack([x] * 2) for key, x in units(count, absent).items()}
        action = policy.act(batch, np.ones((2, count, 5)))
        assert action.shape == (2, count, 2)
        expected = np.full(2, (absent - count) * np.log(6))
        assert_close(policy.log_prob(batch, action, np.ones((count, 5))), expected)
    assert policy.act(units(4), (None,)).shape == (4, 2)


def test_only_an_absent_unit_may_hold_nan(policy):
    padded = units(4, absent=1)
    padded["units"][3] = np.nan
    mask = np.concatenate([MASK, MASK[:1]])
    assert_close(policy.log_prob(padded, policy.act(padded, mask), mask), -np.log(4))
    for bad in (np.nan, np.inf):
        padded["units"][1, 0] = bad  # This unit is present, though its mask allows nothing.
        with pytest.raises(ValueError, match="No valid action"):
            policy.act(padded, mask)


def test_nan_padding_is_refused_behind_a_layer():
    x, present = keras.Input((None, 2), name="units"), keras.Input((None,), name="present")
    out = tpd.PerUnitHead(cell_head())(keras.layers.Dense(2)(x), present=present)
    with pytest.raises(ValueError, match="'units' holds NaN"):
        tpd.PolicyModel(keras.Model([x, present], out)).act(([[np.nan, 0]], [0]))


def test_wrong_actions_and_masks(policy):
    assert policy.log_prob(units(3), [[1, 0], [0, 0], [1, 1]], MASK) == np.float32(-1e30)
    for action in ([[2, 0]], [2, 0], 2, [[2, 0, 0]] * 3):
        with pytest.raises(ValueError, match=r"action"):
            policy.log_prob(units(3), action, MASK)
    with pytest.raises(ValueError, match=r"refused|action_mask"):
        policy.act(units(4), MASK)


def test_nan_is_refused_only_for_a_unit_that_is_present():
    policy = tpd.PolicyModel(list_model(tpd.GaussianHead(1)))
    assert_close(policy.log_prob(units(2, 1), [[0], [np.nan]]), -np.log(2 * np.pi) / 2)
    with pytest.raises(ValueError, match="NaN for a unit that is present"):
        policy.log_prob(units(2), [[0], [np.nan]])


def test_a_one_of_for_each_unit():
    space = spaces.OneOf([spaces.Discrete(2, start=5), spaces.Discrete(2)])
    x = keras.Input((None, 2))
    policy = tpd.PolicyModel(keras.Model(x, tpd.PerUnitHead(tpd.head_for_space(space))(x)))
    action = policy.act(np.zeros((3, 2)))
    assert [member in space for member in action] == [True] * 3
    assert_close(policy.log_prob(np.zeros((3, 2)), action), -3 * np.log(4))


def test_a_narrow_space_ignores_a_branch_out_of_play():
    head = tpd.head_for_space(spaces.MultiDiscrete([2, 2], np.uint8), optional_branches=True)
    x, mask = keras.Input((1,)), keras.Input((4,))
    policy = tpd.PolicyModel(keras.Model([x, mask], head(x, action_mask=mask)))
    scores = policy.log_prob(np.zeros((3, 1)), [[1, -1], [256, 0], [2**32, 0]], [1, 1, 0, 0])
    assert_close(np.exp(scores), [0.5, 0, 0])


@pytest.mark.slow
def test_fit_learns_from_the_units_in_play():
    x = RANDOM.choice([-1.0, 1.0], (256, 4, 2))
    present, mask = RANDOM.random((256, 4)) < 0.7, np.ones((256, 4, 5))
    mask[x[..., 0] < 0, 3:] = 0
    actions = np.stack([1 + x[..., 1], np.where(x[..., 0] < 0, -1, 1)], -1).astype(int)
    actions[~present], x[~present] = -1, np.nan
    policy = tpd.PolicyModel(list_model(cell_head()))
    policy.compile(keras.optimizers.Adam(0.2), metrics=["mae"])
    inputs = {"units": x, "present": present, "action_mask": mask}
    history = policy.fit(inputs, actions, epochs=3, verbose=0, class_weight={1: 2.0}).history
    assert (history["accuracy"][-1], history["forbidden_share"][-1], history["mae"][-1]) == (
        1,
        0,
        0,
    )


@pytest.mark.slow
def test_fit_takes_chunks_that_end_in_nan():
    present = np.arange(4) < RANDOM.integers(1, 5, (256, 1))
    actions = np.where(present, RANDOM.normal(0.5, 0.1, (256, 4)), np.nan)
    policy = tpd.PolicyModel(list_model(tpd.GaussianHead(1, tanh_squash=True)))
    policy.compile(keras.optimizers.Adam(0.05), metrics=["mae"])
    inputs = {"units": np.zeros((256, 4, 2)), "present": present}
    assert policy.fit(inputs, actions, epochs=10, verbose=0).history["forbidden_share"][-1] == 0
    assert_close(policy.act(units(2), deterministic=True), [[0.5], [0.5]], 0.05)
    error = np.nanmean(np.abs(actions - policy.act(units(1), deterministic=True).item()))
    assert_close(policy.evaluate(inputs, actions, verbose=0, return_dict=True)["mae"], error)


def test_a_ready_head_must_fit_the_grid():
    head = tpd.PerUnitHead(cell_head())
    assert tpd.head_for_space(spaces.MultiDiscrete([[3, 2]] * 4), head) is head
    for nvec in ([[3, 2], [3, 3]], [3, 2]):
        with pytest.raises(ValueError, match="must act in that space"):
            tpd.head_for_space(spaces.MultiDiscrete(nvec), head)


class Squad(gym.Env):
    """The third unit earns 1 for (1, 1). The fourth is absent, though its mask allows all."""

    observation_space = spaces.Dict(units=spaces.Box(-1, 1, (4, 2)), present=spaces.Box(0, 1, (4,)))
    mask = np.concatenate([MASK, np.ones((1, 5), bool)])

    def __init__(self, is_flat=False, as_tuple=False):
        nvec = np.tile([3, 2], (4, 1))
        self.action_space = spaces.MultiDiscrete(nvec.ravel() if is_flat else nvec)
        self.given_mask = self.mask.ravel() if is_flat else self.mask
        if as_tuple:
            self.given_mask = tuple(tuple(np.split(x, [3])) for x in self.mask.astype(np.int8))

    def reset(self, *, seed=None, options=None):
        observation = {key: x.astype(np.float32) for key, x in units(4, absent=1).items()}
        return observation, {"action_mask": self.given_mask}

    def step(self, action):
        assert action in self.action_space
        action = action.reshape(4, 2)
        assert action[:2].tolist() == [[2, 0], [0, 0]]
        assert action[2, 0] < 2
        observation, info = self.reset()
        return observation, float(action[2].sum() == 2), True, False, info


def train(env, tmp_path, model=None, **settings):
    hyperparameters = {"batch_size": 64, "buffer_size": 64, "learning_rate": 0.05}
    behavior = {"max_steps": 640, "hyperparameters": hyperparameters, **settings}
    options = {"results_dir": tmp_path, "export_dir": None, "progress": False, "seed": 0}
    return tpd.train(env, {"default_settings": behavior}, model=model, **options).popitem()[1]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"is_flat": True}, {"as_tuple": True}], ids=str)
def test_ppo_trains_a_list_of_units_and_leaves_present_unnormalised(layout, tmp_path):
    env = functools.partial(Squad, **layout)
    result = train(env, tmp_path, list_model(cell_head(), "float32"))
    assert tpd.evaluate(result.model, env, 2).tolist() == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("trainer_type", ["ppo", "sac"])
def test_the_head_settings_make_branches_optional(trainer_type, tmp_path):
    network = {"head": {"optional_branches": [2, 3]}, "hidden_units": 8}
    hyperparameters = {"batch_size": 32, "buffer_size": 64, "learning_rate": 0.02}
    settings = {"network_settings": network, "hyperparameters": hyperparameters}
    result = train(Squad, tmp_path, trainer_type=trainer_type, **settings)
    assert tpd.evaluate(result.model, Squad, 2).tolist() == [1, 1]


@pytest.mark.slow
def test_the_standard_network_takes_a_mask_by_cell_for_a_flat_space(tmp_path):
    def env():
        squad = Squad(is_flat=True)
        squad.given_mask = squad.mask.reshape(2, 2, 5)
        return squad

    result = train(env, tmp_path, network_settings={"head": {"optional_branches": True}})
    assert tpd.evaluate(result.model, env, 2).tolist() == [1, 1]


@pytest.mark.slow
def test_the_trainer_refuses_an_empty_mask_that_the_model_applies_itself(tmp_path):
    inputs = tpd.inputs_for_space(Squad.observation_space)
    mask = keras.Input((20,), dtype="bool", name="action_mask")
    logits = keras.ops.where(mask, keras.layers.Dense(20)(inputs["present"]), -1e9)
    logits += keras.layers.Dense(20)(keras.layers.Flatten()(inputs["units"]))
    out = tpd.MultiCategoricalHead([3, 2] * 4, project=False)(logits)
    with pytest.raises(ValueError, match="allows agent 0 no action"):
        train(lambda: Squad(is_flat=True), tmp_path, keras.Model([inputs, mask], out))


class Arms(Squad):
    """Only the first of four arms is present, and it should move to 5."""

    def __init__(self):
        self.action_space = spaces.Box(-10, 10, (4, 1))

    def reset(self, *, seed=None, options=None):
        return {key: x.astype(np.float32) for key, x in units(4, absent=3).items()}, {}

    def step(self, action):
        return self.reset()[0], -abs(action[0, 0] - 5), True, False, {}


@pytest.mark.slow
def test_sac_sets_no_entropy_target_for_absent_units(tmp_path):
    model = list_model(tpd.GaussianHead(1, tanh_squash=True, low=-10, high=10), "float32")
    hyperparameters = {"batch_size": 32, "learning_rate": 0.02, "buffer_init_steps": 64}
    settings = {"hyperparameters": hyperparameters, "network_settings": {"hidden_units": 32}}
    result = train(Arms, tmp_path, model, trainer_type="sac", **settings)
    assert tpd.evaluate(result.model, Arms, 1) > -1


@pytest.mark.slow
def test_curiosity_reads_the_action_of_every_unit(tmp_path):
    signals = {"extrinsic": {}, "curiosity": {"network_settings": {"hidden_units": 8}}}
    result = train(Squad, tmp_path, list_model(cell_head()), reward_signals=signals)
    assert tpd.evaluate(result.model, Squad, 2).tolist() == [1, 1]


@pytest.mark.slow
def test_the_trainer_refuses_an_empty_branch_that_is_not_optional(tmp_path):
    with pytest.raises(ValueError, match=r"Squad allows agent 0 no action.*`optional_branches`"):
        train(Squad, tmp_path, network_settings={"head": {"optional_branches": [2]}})


@pytest.mark.parametrize("is_flat", [False, True])
def test_demonstrations_come_in_the_shape_of_the_units(is_flat, tmp_path):
    env, action = Squad(is_flat), np.array([[2, 0], [0, 0], [1, 1], [0, 0]])
    path = write_minari(tmp_path, env, lambda _: action.reshape(env.action_space.shape), 2)
    inputs, actions = tpd.load_demonstrations(path, list_model(cell_head(), "float32"))
    assert np.array_equal(actions, [action] * 2)
    assert np.array_equal(inputs["action_mask"], [Squad.mask] * 2)


def test_the_standard_network_has_no_units_to_give(tmp_path):
    with pytest.raises(ValueError, match="give that as `model`"):
        tpd.train(Squad, head=tpd.PerUnitHead(cell_head()), results_dir=tmp_path, progress=False)


class Board(gym.Env):
    observation_space = spaces.Box(0, 1, (2, 3, 1))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return np.zeros((2, 3, 1), np.float32), {}

    def step(self, action):
        assert action in self.action_space, "played outside the space"
        return self.reset()[0], 0.0, True, False, {}


def board_model(head=None):
    last = [keras.layers.Flatten(), head] if head else [tpd.PerUnitHead(cell_head(), unit_axes=2)]
    return keras.Sequential([keras.Input((2, 3, 1)), *last])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "branches"),
    [
        (spaces.Discrete(3), [4]),
        (spaces.Discrete(3, start=-1), [3]),
        (spaces.MultiDiscrete([3] * 6 + [2] * 6), None),  # By branch, where a grid is by cell.
    ],
    ids=str,
)
def test_train_refuses_a_head_that_can_act_outside_the_space(space, branches, tmp_path):
    model = board_model(branches and tpd.MultiCategoricalHead(branches))
    with pytest.raises(ValueError, match="does not act in this environment's action space"):
        train(lambda: Board(space), tmp_path, model)


def masks_its_surplus():
    board = keras.Input((2, 3, 1))
    features = keras.layers.Flatten()(board)
    mask = keras.ops.ones_like(features) * np.float32([1, 1, 1, 0, 0, 0])
    return keras.Model(board, tpd.MultiCategoricalHead([6])(features, action_mask=mask))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "make_model"),
    [
        (spaces.Discrete(3), lambda: board_model(tpd.MultiCategoricalHead([2]))),
        (spaces.Discrete(3), masks_its_surplus),
        (
            spaces.Box(0, 2**64 - 1, (1,), np.uint64),
            lambda: board_model(tpd.MultiCategoricalHead([2])),
        ),
        (spaces.MultiDiscrete(np.tile([3, 2], (2, 3))), board_model),
    ],
    ids=["narrower", "masked", "uint64", "by row"],
)
def test_train_takes_a_head_that_stays_inside_the_space(space, make_model, tmp_path):
    assert train(lambda: Board(space), tmp_path, make_model(), max_steps=64).steps >= 64


@pytest.mark.slow
def test_a_transposed_grid_of_actions_is_refused(tmp_path):
    env = functools.partial(Board, spaces.MultiDiscrete(np.tile([3, 2], (3, 2, 1))))
    for play in (lambda x: train(env, tmp_path, x), lambda x: tpd.evaluate(x, env)):
        with pytest.raises((ValueError, RuntimeError), match=r"shape \(2, 3, 2\).*\(3, 2, 2\)"):
            play(board_model())


def test_evaluate_refuses_units_of_another_space():
    other = tpd.MultiCategoricalHead([2, 3], optional_branches=True)
    with pytest.raises(ValueError, match=r"nvec=\[2, 3\], unit_axes=1"):
        tpd.evaluate(list_model(other), Squad)


@pytest.mark.slow
def test_the_description_has_a_version_that_older_clients_refuse(tmp_path):
    path = tpd.export_saved_model(list_model(cell_head()), tmp_path)
    description = json.loads((path / "assets.extra/policy.json").read_text())
    assert description["format_version"] == 2
    assert description["action_space"] == {"type": "MultiDiscrete", "nvec": [3, 2], "unit_axes": 1}
