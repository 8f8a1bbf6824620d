import re

import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.training.demonstrations.writers import camera, record, sensor, write_demo
from tf_policy_dists.training.demonstrations import recording
from tf_policy_dists.training.demonstrations.loading import read_recording

PIXELS = np.random.default_rng(0).integers(256, size=(2, 4, 5, 3), dtype=np.uint8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "expert.demo"


def counting(actions, done=()):
    """Records whose observation is their number."""
    return [record([n], discrete=[x], done=n in done) for n, x in enumerate(actions)]


def test_in_a_file_from_unity_the_next_record_holds_the_action(path):
    write_demo(path, counting([0, 1, 2, 0, 3, 4], done=[2]), branches=[5], by_unity=True)
    steps = read_recording(path)
    assert steps.observations.tolist() == [[0], [1], [3], [4]]
    assert steps.actions.tolist() == [[1], [2], [3], [4]]
    assert steps.ends_episode.tolist() == [False, True, False, False]
    assert steps.starts_sequence.tolist() == [True, False, True, False]


def test_in_a_file_from_a_script_the_same_record_holds_the_action(path):
    write_demo(path, [*counting([1, 2, 0, 3], done=[2]), record([4])], branches=[5])
    observations, actions = tpd.load_demonstrations(path)
    assert (observations.tolist(), actions.tolist()) == ([[0], [1], [3]], [[1], [2], [3]])


@pytest.mark.parametrize(
    ("sizes", "dtype"), [({"size": 2}, np.float32), ({"branches": [3, 2]}, np.int64)]
)
def test_old_files_hold_every_action_as_floats_and_may_have_an_empty_sensor(path, sizes, dtype):
    write_demo(path, [record([7], [], old=[2, 1])] * 2, is_old=True, **sizes)
    observations, actions = tpd.load_demonstrations(path)
    assert (observations.tolist(), actions.tolist(), actions.dtype) == ([[7]], [[2, 1]], dtype)


def test_hybrid_actions_several_sensors_and_masks(path):
    action = {"continuous": [0.5], "discrete": [2, 0]}
    masks = [[1, 0, 0, 0, 1], [], []]
    write_demo(path, [record([1], [[2, 3]], **action, masked=x) for x in masks], 1, [3, 2])
    steps = read_recording(path)
    assert [x.shape for x in steps.observations] == [(2, 1), (2, 1, 2)]
    assert {key: x[0].tolist() for key, x in steps.actions.items()} == action
    assert steps.action_mask["discrete"].tolist() == [[0, 1, 1, 1, 0], [1] * 5]


@pytest.mark.parametrize(
    ("make_sensor", "expected"),
    [
        (lambda: camera((3, 4, 5), PIXELS[0]), PIXELS[0]),
        (lambda: camera((4, 5, 3), PIXELS[0]), PIXELS[0]),
        (lambda: camera((1, 4, 5), PIXELS[0]), PIXELS[0].mean(-1, keepdims=True)),
        (lambda: camera((4, 4, 5), *PIXELS), np.dstack([PIXELS[0], PIXELS[1, ..., 0]])),
        (
            lambda: camera((2, 4, 5), *PIXELS, mapping=[0, 0, 0, -1, 1, -1]),
            np.dstack([PIXELS[0].mean(-1), PIXELS[1, ..., 1]]),
        ),
        (lambda: sensor(np.moveaxis(PIXELS[0], -1, 0) / 255, [1, 2, 2]), PIXELS[0]),
        (lambda: sensor(PIXELS[0] / 255, [2, 2, 1]), PIXELS[0]),
        (lambda: sensor(PIXELS[0] / 255), PIXELS[0]),
    ],
)
def test_every_kind_of_image_comes_out_channels_last(path, make_sensor, expected):
    write_demo(path, [record(make_sensor(), discrete=[0])] * 2, branches=[2], by_unity=True)
    images, _ = tpd.load_demonstrations(path)
    np.testing.assert_allclose(images, expected[None] / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("make_sensor", "is_told"),
    [
        (lambda: sensor(np.zeros((3, 4, 5)), [1, 2, 2]), True),
        (lambda: sensor(np.zeros((1, 4, 5)), [1, 2, 2]), False),
        (lambda: sensor(np.zeros((4, 5, 3)), [2, 2, 1]), False),
        (lambda: camera((3, 4, 5), PIXELS[0]), False),
    ],
)
def test_the_user_is_told_of_images_that_unity_may_have_scrambled(
    path, caplog, make_sensor, is_told
):
    write_demo(path, [record(make_sensor(), discrete=[0])] * 2, branches=[2], by_unity=True)
    tpd.load_demonstrations(path)
    assert ("may be scrambled" in caplog.text) == is_told


@pytest.mark.parametrize(
    ("header", "sensor_name", "actions"),
    [
        ({"version": 0, "name": b""}, b"Eye", [1, 2]),
        ({}, b"", [1, 2]),
        ({}, b"Eye", [2, 3]),
        ({"by_unity": True}, b"", [2, 3]),
    ],
    ids=["empty header", "script", "left open by Unity", "closed by Unity"],
)
def test_a_file_without_a_count_is_read_to_its_end(path, header, sensor_name, actions):
    records = [record(sensor([n], name=sensor_name), discrete=[n + 1]) for n in range(3)]
    write_demo(path, records, branches=[4], count=0, **header)
    observations, found = tpd.load_demonstrations(path)
    assert (observations[:, 0].tolist(), found[:, 0].tolist()) == ([0, 1], actions)

    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"cut short|damaged"):
        tpd.load_demonstrations(path)


def test_a_folder_is_read_in_order_of_name_and_no_step_joins_two_files(tmp_path):
    write_demo(tmp_path / "b.demo", counting([3, 4]), branches=[5])
    write_demo(tmp_path / "a.demo", counting([0, 1, 2]), branches=[5], by_unity=True)
    for other in ("a.demo.meta", "._a.demo"):
        (tmp_path / other).write_text("not a recording")
    steps = read_recording(tmp_path)
    assert steps.actions.tolist() == [[1], [2], [3]]
    assert steps.starts_sequence.tolist() == [True, False, True]

    write_demo(tmp_path / "c.demo", counting([0, 1]), branches=[2])
    with pytest.raises(ValueError, match=r"c\.demo have .* but a\.demo has"):
        read_recording(tmp_path)


def test_a_file_cut_at_any_byte_is_refused_by_name(path):
    whole = write_demo(path, counting([0, 1, 1]), branches=[2], by_unity=True).read_bytes()
    # This one prefix is a whole file of the other kind.
    from_script = write_demo(path, counting([0, 1, 1]), branches=[2]).read_bytes()
    for length in set(range(len(whole))) - {len(from_script)}:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=re.escape(f"{path} are cut short")):
            tpd.load_demonstrations(path)


def test_a_changed_byte_never_gives_an_obscure_error(path):
    records = [record([1], camera((3, 4, 5), PIXELS[0]), discrete=[1], masked=[1, 0])] * 2
    whole = write_demo(path, records, branches=[2]).read_bytes()
    messages = []
    for position in range(len(whole) // 2):
        for byte in (0, 127, 255):
            path.write_bytes(whole[:position] + bytes([byte]) + whole[position + 1 :])
            try:
                tpd.load_demonstrations(path)
            except ValueError as error:
                messages.append(str(error))
    assert len(messages) > 100
    assert all(str(path) in message for message in messages)


@pytest.mark.parametrize(
    ("records", "header", "message"),
    [
        (counting([0, 1]), {"version": 2}, "of version 2"),
        ([], {}, "nothing was recorded"),
        ([], {"by_unity": True}, "nothing was recorded"),
        (counting([0, 1, 0]), {"count": 2}, "damaged, after the last of 2 records"),
        (counting([0]), {}, "no whole step"),
        (counting([0, 2, 0]), {}, "the value 2 in `action` at step 1"),
        ([record([np.nan], discrete=[0])] * 2, {}, "nan in `observation` at step 0"),
        ([record([0], discrete=[0, 0])] * 2, {}, "2 values instead of 1"),
        ([record([0], discrete=[0], masked=[0])] * 2, {}, "a mask has 1 entries"),
        ([record([0, 0], discrete=[0]), *counting([0, 0])], {}, "shape changes"),
        ([record(camera((3, 9, 9), PIXELS[0]), discrete=[0])] * 2, {}, "not a whole PNG"),
        ([record(camera((3, 10**5, 10**5), PIXELS[0]), discrete=[0])] * 2, {}, "limit is 8 GiB"),
    ],
)
def test_faults_are_named(path, records, header, message):
    write_demo(path, records, branches=[2], **header)
    with pytest.raises(ValueError, match=f"expert.demo .*{message}"):
        tpd.load_demonstrations(path)


def test_the_limit_of_size_is_for_a_whole_folder(tmp_path, monkeypatch):
    for name in "ab":
        size = write_demo(tmp_path / f"{name}.demo", counting([0, 1]), branches=[2]).stat().st_size
    monkeypatch.setattr(recording, "MAX_BYTES", size)
    read_recording(tmp_path / "a.demo")
    with pytest.raises(ValueError, match="Use fewer episodes"):
        read_recording(tmp_path)


def test_paths_without_demonstrations(path):
    for empty in (path, path.parent):
        with pytest.raises(FileNotFoundError, match=re.escape(f"no demonstrations at {empty}.")):
            tpd.load_demonstrations(empty)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        tpd.load_demonstrations(path)
