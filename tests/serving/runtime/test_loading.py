"""Opening exports: old ones, damaged ones, and in processes that lack our dependencies."""

import json
import re
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.checks import run_python
from tests.serving import models
from tests.serving.models import FORMAT_1


def output_of(program, *arguments):
    return json.loads(run_python("-c", program, *arguments).splitlines()[-1])


@pytest.mark.parametrize("name", ["saved_model", "policy.tflite", "policy.onnx"])
def test_format_1_still_opens(name):
    policy = tpd.load_policy(FORMAT_1 / name)
    assert policy.act([1, 5, 3, 2, 0], [1, 0, 1, 1, 1], deterministic=True).tolist() == [2, 0]


def test_an_export_holds_no_gradient_function_to_keep_it_in_memory(tmp_path):
    model = keras.Sequential([keras.Input((2,)), tpd.BetaHead(1, reparameterize=True)])
    folder = tpd.export_saved_model(model, tmp_path)
    assert b"RandomGammaGrad" not in (folder / "saved_model.pb").read_bytes()
    assert abs(tpd.load_policy(folder).act([0.0, 0.0])) <= 1


@pytest.fixture(scope="module")
def new_process(agent_export, tmp_path_factory):
    """What two programs found. They run one after the other, to share importing TensorFlow."""
    program = """
import json, sys
hidden = ("tf_policy_dists", "tensorflow_probability", "gymnasium", "tensorflow_serving")
sys.modules.update(dict.fromkeys(hidden))
import numpy as np, tensorflow as tf

tf.random.set_seed(0)
loaded = tf.saved_model.load(sys.argv[1])
inputs = {name: tf.constant(array) for name, array in np.load(sys.argv[2]).items()}
replies = (loaded.signatures[name](**inputs) for name in ("deterministic", "serving_default"))
found = {"alone": [reply["aim/sample"].numpy().tolist() for reply in replies]}

for name in hidden:
    del sys.modules[name]
tf.random.set_seed(None)
import tf_policy_dists as tpd

tf.config.experimental.enable_op_determinism()
policy = tpd.load_policy(sys.argv[3])
draws = (policy.act([[0] * 5] * 100, [True] * 5, deterministic=x) for x in (False, False, True))
found["distinct_with_determinism"] = [len(set(actions[:, 0])) for actions in draws]
print(json.dumps(found))
"""
    np.savez(inputs := tmp_path_factory.mktemp("inputs") / "inputs.npz", **models.agent_inputs(2))
    return output_of(program, agent_export(""), inputs, FORMAT_1 / "saved_model")


@pytest.mark.slow
def test_a_saved_model_runs_with_tensorflow_alone_and_draws_anew(new_process, agent_policy):
    (greedy, drawn), inputs, policy = new_process["alone"], models.agent_inputs(2), agent_policy("")
    assert (policy.act(inputs)["aim"] != drawn).all()
    np.testing.assert_allclose(policy.act(inputs, deterministic=True)["aim"], greedy, atol=1e-5)


@pytest.mark.slow
def test_a_program_with_op_determinism_still_draws(new_process):
    assert new_process["distinct_with_determinism"] == [3, 3, 1]


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
@pytest.mark.slow
def test_two_processes_draw_differently_and_import_no_tensorflow(agent_export, suffix):
    program = """
import json, sys
import numpy as np, tf_policy_dists as tpd

observation = {"image": np.zeros((6, 6, 3)), "vector": [0, 0, 0]}
action = tpd.load_policy(sys.argv[1]).act(observation, np.ones(5))
assert not {"tensorflow", "keras"} & set(sys.modules)
print(json.dumps(action["aim"].tolist()))
"""
    assert output_of(program, agent_export(suffix)) != output_of(program, agent_export(suffix))


@pytest.mark.parametrize(
    "name",
    [
        "saved_model/1/saved_model.pb",
        "saved_model/1/variables/variables.index",
        "saved_model/1/variables/variables.data-00000-of-00001",
        "saved_model/1/assets.extra/policy.json",
        "policy.tflite",
        "policy.onnx",
    ],
)
@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_truncated_file_is_named(tmp_path, name, kept):
    file = shutil.copytree(FORMAT_1, tmp_path / "copy") / name
    content = file.read_bytes()
    file.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(ValueError, match=re.escape(f"{file} is truncated or damaged")):
        tpd.load_policy(tmp_path / "copy" / Path(name).parts[0])


@pytest.mark.parametrize("name", ["saved_model", "policy.tflite", "policy.onnx"])
def test_a_newer_format_is_refused(tmp_path, name):
    export = shutil.copytree(FORMAT_1, tmp_path / "copy") / name
    file = export / "1/assets.extra/policy.json" if export.is_dir() else export
    file.write_bytes(file.read_bytes().replace(b'"format_version": 1', b'"format_version": 4'))
    with pytest.raises(ValueError, match=r"format version 4, .* up to version 3.*Upgrade"):
        tpd.load_policy(export)


def test_a_path_that_holds_no_export_says_so(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        tpd.load_policy(tmp_path / "absent")
    (tmp_path / "model.h5").touch()
    for path in (tmp_path, tmp_path / "model.h5"):
        with pytest.raises(ValueError, match=re.escape(f"holds no export: {path} is not")):
            tpd.load_policy(path)
    (tmp_path / "1").mkdir()
    with pytest.raises(ValueError, match="1 has no policy description"):
        tpd.load_policy(tmp_path)


def test_a_folder_of_several_exports_names_them():
    with pytest.raises(ValueError, match=re.escape(f"inside it: {FORMAT_1 / 'saved_model'}.")):
        tpd.load_policy(FORMAT_1)


@pytest.mark.parametrize(
    ("suffix", "extra", "modules"),
    [
        (".tflite", "litert", ["ai_edge_litert", "ai_edge_litert.interpreter"]),
        (".onnx", "onnx", ["onnxruntime"]),
    ],
)
def test_a_missing_extra_gives_the_install_command(
    agent, tmp_path, monkeypatch, suffix, extra, modules
):
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)
    command = f'`{extra}` extra. Run: pip install .*"{modules[0].replace("_", "-")}>='
    with pytest.raises(ImportError, match=command):
        tpd.load_policy(FORMAT_1 / f"policy{suffix}")
    with pytest.raises(ImportError, match=command):
        models.EXPORTERS[suffix](agent, tmp_path / f"policy{suffix}")
    assert not list(tmp_path.iterdir())
