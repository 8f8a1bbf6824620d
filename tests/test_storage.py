"""Faults while writing never leave a broken or overwritten export."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import keras
import pytest

import tf_policy_dists as tpd
from tests.checks import ROOT
from tf_policy_dists import storage


def writer_of(text):
    return lambda folder: (folder / "content").write_text(text)


@contextlib.contextmanager
def room_for(byte_count):
    """Makes the operating system fail any write past `byte_count`, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        # Python would cache half the bytecode of a module that is first imported now.
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_next_version_follows_the_highest_number(tmp_path):
    for name in ("2", "010", "notes", "²"):
        (tmp_path / name).mkdir()
    (tmp_path / "11").write_text("a file, not a version")
    assert storage.publish_version(tmp_path, writer_of("new")) == tmp_path / "12"
    assert [folder.name for folder in storage.version_folders(tmp_path)] == ["2", "010", "12"]


def test_a_version_is_invisible_until_it_is_whole(tmp_path):
    seen = []
    storage.publish_version(tmp_path, lambda _: seen.append(storage.version_folders(tmp_path)))
    assert seen == [[]]


def test_a_version_is_as_readable_as_any_new_folder(tmp_path):
    (tmp_path / "plain").mkdir()
    version = storage.publish_version(tmp_path, writer_of("new"))
    assert version.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_exporters_that_want_the_same_number_each_get_their_own(tmp_path, monkeypatch):
    count = 4
    all_chose_a_number = threading.Barrier(count)
    rename = os.rename

    def rename_together(source, target):
        if Path(target).name == "1":
            all_chose_a_number.wait(timeout=30)
        rename(source, target)

    monkeypatch.setattr(os, "rename", rename_together)
    with ThreadPoolExecutor(count) as pool:
        versions = pool.map(lambda n: storage.publish_version(tmp_path, writer_of(n)), "abcd")
    assert [(version / "content").read_text() for version in versions] == list("abcd")
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["1", "2", "3", "4"]


def test_a_killed_exporter_leaves_no_version_and_blocks_no_later_one(tmp_path):
    first = storage.publish_version(tmp_path, writer_of("first"))
    program = """
import os, pathlib, signal, sys
from tf_policy_dists.storage import publish_version

def write(folder):
    (folder / "content").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)

publish_version(pathlib.Path(sys.argv[1]), write)
"""
    killed = subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    assert storage.version_folders(tmp_path) == [first]
    assert (first / "content").read_text() == "first"
    assert storage.publish_version(tmp_path, writer_of("second")).name == "2"


@pytest.mark.parametrize("width", [200_000, 1], ids=["in the weights", "in the graph"])
def test_a_full_disk_leaves_only_the_earlier_version(tmp_path, width):
    first = storage.publish_version(tmp_path, writer_of("first"))
    model = keras.Sequential([keras.Input((width,)), tpd.MultiCategoricalHead([2])])
    with room_for(50_000), pytest.raises(OSError, match=f"version in {tmp_path}.*too large"):
        tpd.export_saved_model(model, tmp_path)
    assert list(tmp_path.iterdir()) == [first]


def test_a_full_disk_leaves_an_earlier_file_as_it_was(tmp_path):
    path = tmp_path / "policy.onnx"
    storage.write_atomically(path, b"first")
    with room_for(1_000_000), pytest.raises(OSError, match="too large"):
        storage.write_atomically(path, bytes(2_000_000))
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"first"


WRITERS = {
    "policy.keras": lambda policy, path: policy.save(path),
    "folder": lambda policy, path: policy.save(path, zipped=False),
    "policy.weights.h5": lambda policy, path: policy.save_weights(path),
    "shards.weights.json": lambda policy, path: policy.save_weights(path, max_shard_size=0.001),
    "policy.tflite": tpd.export_litert,
    "policy.onnx": tpd.export_onnx,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_is_blamed_and_spares_every_kind_of_earlier_file(tmp_path, name):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    policy = tpd.PolicyModel(keras.Sequential([keras.Input((40_000,)), tpd.BernoulliHead(2)]))
    WRITERS[name](policy, tmp_path / name)
    earlier = files()
    with room_for(100_000), pytest.raises(OSError, match=f"{name}: File too large.*that disk"):
        WRITERS[name](policy, tmp_path / name)
    assert files() == earlier


@pytest.mark.parametrize("name", list(WRITERS)[:4])
def test_a_safely_saved_model_loads(tmp_path, name):
    policy = tpd.PolicyModel(keras.Sequential([keras.Input((2,)), tpd.BernoulliHead(1)]))
    for bias in (1.0, 2.0, 3.0):
        policy.weights[1].assign([bias])
        if bias < 3:
            WRITERS[name](policy, tmp_path / name)
    if "weights" in name:
        policy.load_weights(tmp_path / name)
    else:
        policy = keras.saving.load_model(tmp_path / name)
    assert policy.weights[1].numpy().tolist() == [2.0]


def test_replacing_a_file_keeps_its_permissions_and_the_links_to_it(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.touch(0o600)
    link.symlink_to(file)
    storage.write_atomically(link, b"new")
    assert (link.is_symlink(), file.read_bytes()) == (True, b"new")
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_home_folder_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert storage.local_path("~/models") == tmp_path / "models"


@pytest.mark.parametrize("path", ["gs://bucket/policy", ""])
def test_a_path_that_is_not_local_is_refused(path):
    with pytest.raises(ValueError, match="mounted file system"):
        storage.local_path(path)
