import shutil

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.training.toy_tasks import STORED_RUNS, Guess
from tf_policy_dists.training.networks.images import as_channels_last, encode_image, image_layout


def pixels(*shape, high=255, dtype=np.uint8):
    return spaces.Box(0, high, shape, dtype)


@pytest.mark.parametrize(
    ("space", "axes"),
    [
        (pixels(20, 24, 3), "hwc"),
        (pixels(3, 20, 24), "chw"),
        (pixels(20, 24), "hw"),
        (pixels(20, 24, 1), "hwc"),
        (pixels(4, 20, 20), "fhw"),
        (pixels(4, 20, 24, 3), "fhwc"),
        (pixels(4, 3, 20, 24), "fchw"),
        (pixels(4, 20, 24, 1), "fhwc"),
        (pixels(20, 24, 3, 4), "hwcf"),
        (pixels(4, 20, 24, dtype=np.float32), "fhw"),
        (pixels(4, 20, 24, 3, high=1, dtype=np.float32), "fhwc"),
        (pixels(20, 24, high=1, dtype=np.float32), "hw"),
        (pixels(8, 8, 12, high=1), "hwc"),
        (pixels(12, 8, 8, high=1), "chw"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_usual_layout_becomes_channels_last_from_0_to_1(space, axes):
    space.seed(0)
    batch = np.stack([space.sample(), space.sample()])
    channel_axes = "".join(axis for axis in axes if axis not in "hw")
    expected = np.einsum(f"b{axes}->bhw{channel_axes}", batch) / space.high.max()
    layout = image_layout(space)
    assert layout.sides == expected.shape[1:3]
    by_channel = expected.reshape(2, -1, layout.channels)
    np.testing.assert_allclose(layout.by_channel(batch) * layout.scale, by_channel, atol=1e-6)
    features = encode_image(as_channels_last(batch, layout) * layout.scale, "fully_connected", "x")
    np.testing.assert_allclose(features, expected.reshape(2, -1), atol=1e-6)


@pytest.mark.parametrize(
    "space",
    [pixels(128), pixels(4, 128), pixels(10, 10, high=1, dtype=float), spaces.Box(-9, 9, (30, 30))],
    ids=["memory bytes", "stacked memory bytes", "small table", "table"],
)
def test_a_vector_or_table_is_no_image(space):
    assert image_layout(space) is None


def test_stacked_frames_are_convolved_as_channels():
    x = keras.Input((4, 84, 84, 3), dtype="uint8")
    image = as_channels_last(x, image_layout(pixels(4, 84, 84, 3)))
    model = keras.Model(x, encode_image(image, "simple", "image"))
    assert (model.weights[0].shape, model.output_shape) == ((8, 8, 12, 16), (None, 9 * 9 * 32))


def test_an_image_too_small_for_its_encoder_gets_a_notice(caplog):
    features = encode_image(keras.Input((8, 8, 3)), "simple", "eye")
    assert features.shape == (None, 192)
    assert "eye, read as (height, width, channels) = (8, 8, 3), is too small" in caplog.text


def test_a_channel_keeps_the_first_peak_that_any_worker_shows():
    scaling = keras.saving.get_registered_object("tf_policy_dists>PeakScaling")(255)
    x = np.float32([[2, 100, 51], [255, 200, 0]])
    np.testing.assert_allclose(scaling(x), x / 255, rtol=1e-6)
    # One bright value in twenty doesn't count, nor does any in a later batch.
    for rows in ([[4, 200, 0]] * 19 + [[255, 0, 0]], [[255, 255, 0]]):
        scaling.update(np.uint8(rows), np.asarray)
        expected = [[0.5, 0.5, 0.2], [1 + np.log(255 / 4), 1, 0]]
        np.testing.assert_allclose(scaling(x), expected, rtol=1e-6)
    others = np.zeros((3, 255))
    others[2, 101] = 50  # Another worker has seen the value 102 in the last channel.
    scaling.update(np.uint8([[1, 1, 1]]), lambda counts: counts + others)
    np.testing.assert_allclose(scaling(x)[0], [0.5, 0.5, 0.5], rtol=1e-6)


@pytest.mark.slow
def test_small_codes_in_a_space_of_bytes_are_told_apart(train):
    class Codes(Guess):
        observation_space = pixels(7, 7, 3)

        def observe(self):
            grid = np.ones((7, 7, 3), np.uint8)
            grid[0], grid[3, 3, 0], grid[6, 6, 2] = 2, 4 + self.sign, 255
            return grid

    assert np.mean(train(Codes, max_steps=8000, seed=0).returns) > 0.8


class Screens(gymnasium.Env):
    """Format 1 read `colour` as channels-last, and `grey` as a vector to normalise."""

    observation_space = spaces.Dict(colour=pixels(3, 6, 6), grey=pixels(6, 6))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), True, False, {}


@pytest.mark.slow
def test_a_run_of_format_1_keeps_reading_images_as_it_did(train):
    shutil.copytree(STORED_RUNS / "images_v1", "results/old")
    stored = keras.saving.load_model("results/old/Screens/checkpoints/1/policy.keras")
    resumed = train(Screens, run_id="old", resume=True, max_steps=17)  # Too few for an update.
    assert resumed.steps == 17
    random = np.random.default_rng(0)
    batch = {
        key: random.integers(256, size=(5, *space.shape), dtype=np.uint8)
        for key, space in Screens.observation_space.items()
    }
    old, new = (
        tpd.PolicyModel(model)({"observation": batch})["params"]
        for model in (stored, resumed.model)
    )
    assert np.ptp(old, axis=0).min() > 1e-3
    np.testing.assert_allclose(new, old, atol=1e-6)


@pytest.mark.slow
def test_stacked_colour_frames_train_and_export(train):
    class Camera(Screens):
        observation_space = pixels(20, 20, 3)

    def make():
        return gymnasium.wrappers.FrameStackObservation(Camera(), 2)

    sizes = {"batch_size": 8, "buffer_size": 8, "num_epoch": 1}
    settings = {"default_settings": {"hyperparameters": sizes, "jit_compile": False}}
    result = train(make, settings, max_steps=8, export_dir="exports")
    assert (8, 8, 6, 16) in [weight.shape for weight in result.model.weights]
    frames = np.random.default_rng(0).integers(256, size=(9, 2, 20, 20, 3), dtype=np.uint8)
    actions = np.zeros(9, int)
    exported = tpd.load_policy(result.export_path).log_prob(frames, actions)
    live = tpd.PolicyModel(result.model).log_prob(frames, actions)
    np.testing.assert_allclose(exported, live, atol=1e-5)
