"""`tf-policy-dists inspect`, and the request that it prints."""

import json
import os
import shutil
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.checks import run_python
from tests.command_line import invoke
from tests.serving import models
from tests.serving.c_api import Session


def report_on(path):
    result = invoke("inspect", path)
    assert result.exit_code == 0, result.output
    return result.output


def rows_of(report):
    return [" ".join(line.split()) for line in report.splitlines()]


def run_request(report, folder):
    """Runs the printed command in a shell whose `curl` only records. Returns the URL and body."""
    curl = folder / "curl"
    curl.write_text('#!/bin/sh\necho "$1"\nif [ "$3" = @- ]; then cat; else printf %s "$3"; fi\n')
    curl.chmod(0o755)
    command = report[report.rindex("\ncurl ") :]
    environment = {"PATH": f"{folder}{os.pathsep}{os.defpath}"}
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
    url, body = subprocess.run(["sh"], input=command, check=True, **options).stdout.split("\n", 1)
    return url, json.loads(body)


def predict(version, body):
    """Answers a row request by TF Serving's rules: every input is named, in its own JSON type."""
    session = Session(version)
    infos, (row,) = session.signatures[body["signature_name"]].inputs, body["instances"]
    inputs = {}
    for name, value in row.items():
        dtype = np.dtype(tf.as_dtype(infos[name].dtype).as_numpy_dtype)
        assert np.array(value).dtype.kind == dtype.kind
        inputs[name] = np.array([value], dtype)
    return session.run(body["signature_name"], inputs)


@pytest.mark.parametrize("name", ["saved_model", "policy.tflite", "policy.onnx", "policy.keras"])
def test_every_format_shows_its_tensors_signatures_and_spaces(name, tmp_path):
    path = models.FORMAT_1 / name
    if name == "policy.keras":
        models.logits_model([3, 2]).save(path := tmp_path / name)
    report = report_on(path)
    assert {
        "observation float32 [batch, 5] observation",
        "action_mask float32 [batch, 5] mask",
        "sample int64 [batch, 2]",
        "observation float32 of shape (5,), with no bounds recorded",
        "action MultiDiscrete([3, 2])",
    } <= set(rows_of(report))
    can_score = "evaluate given_action int64 [batch, 2]" in rows_of(report)
    assert can_score == (name in ("saved_model", "policy.keras"))
    assert ("curl" in report) == (name == "saved_model")


def test_a_folders_name_stays_text(tmp_path):
    folder = tmp_path / "it's $(touch made) a\n\x1b?b"
    shutil.copytree(models.FORMAT_1 / "saved_model", folder)
    report = report_on(folder)
    url, body = run_request(report, tmp_path)
    assert url == "http://localhost:8501/v1/models/it_s___touch_made__a___b:predict"
    assert not (tmp_path / "made").exists()
    assert r"a\n\x1b?b" in report.splitlines()[0]
    assert predict(folder / "1", body)["valid"].all()


@pytest.mark.slow
def test_the_request_is_valid_for_ranges_masks_state_and_a_large_image(tmp_path):
    space = spaces.Dict(room=spaces.Discrete(3, start=2), image=spaces.Box(0, 9, (200, 200), int))
    seen = tpd.inputs_for_space(space)
    state, bits = keras.Input((1,), name="h"), keras.Input((2,), dtype="int8", name="bits")
    gears = keras.Input((3,), dtype="bool", name="gears")
    numbers = [keras.ops.cast(x, "float32") for x in (seen["room"][:, None], seen["image"][:, 0])]
    features = keras.layers.Dense(1)(keras.ops.concatenate([*numbers, state], -1))
    actions = spaces.Dict(
        {"it's": spaces.Discrete(3, start=-1), "b": spaces.MultiBinary(2), "c": spaces.Box(0, 2)}
    )
    outputs = tpd.head_for_space(actions)(features, action_mask={"it's": gears, "b": bits})
    inputs = {"seen": seen, "h": state, "bits": bits, "gears": gears}
    version = tpd.export_saved_model(keras.Model(inputs, outputs | {"next_h": features}), tmp_path)
    report = report_on(version)
    assert {
        "seen/room Discrete(3, start=2)",
        "h float32 [batch, 1] recurrent state: zeros at first, then the output next_h",
        """action["it's"] Discrete(3, start=-1)""",
        "action['c'] Box(0, 2, shape=(1,), dtype=float32)",
    } <= set(rows_of(report))
    _, body = run_request(report, tmp_path)
    assert body["instances"][0]["bits"] == [2, 2]  # Both are free.
    assert predict(version, body)["valid"].all()


@pytest.mark.slow
def test_without_tensorflow_exports_are_shown_and_the_rest_says_what_to_install(tmp_path):
    program = """
import sys
for name in ("tensorflow", "keras", "gymnasium", "optree", "pydantic"):
    sys.modules[name] = None
from click.testing import CliRunner
import tf_policy_dists as tpd
from tf_policy_dists.cli import main

folder, keras_file = sys.argv[1:]
for name in ("saved_model", "policy.tflite", "policy.onnx"):
    assert "MultiDiscrete" in CliRunner().invoke(main, ["inspect", f"{folder}/{name}"]).output
for words in (["inspect", keras_file], ["train", "CartPole-v1"]):
    print(CliRunner().invoke(main, words).output)
for use in (lambda: tpd.load_policy(f"{folder}/saved_model"), lambda: tpd.GaussianHead):
    try:
        use()
    except ImportError as error:
        print(error)
"""
    (tmp_path / "policy.keras").touch()
    printed = run_python("-c", program, models.FORMAT_1, tmp_path / "policy.keras", cwd=tmp_path)
    assert printed.count("needs the full install") == 4, printed
