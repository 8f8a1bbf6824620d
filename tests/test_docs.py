"""Runs or checks the samples of the README and of every docs page, and follows their links."""

import configparser
import csv
import json
import re
import shlex
import typing
from pathlib import Path

import click
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.checks import ROOT
from tests.command_line import invoke, main
from tests.serving.c_api import Session
from tests.serving.grpc_server import serving
from tf_policy_dists.extras import REQUIREMENTS, install_command
from tf_policy_dists.training.settings.behavior import TRAINER_TYPES
from tf_policy_dists.training.settings.file import load_settings
from tf_policy_dists.training.settings.schema import Settings
from tf_policy_dists.training.settings.section import Section

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
SERVING, SERVICE, TRAINER = (DOCS / f"{name}.md" for name in ("deploy", "logs", "training"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    return re.findall(r"^```(.*?)\n(.*?)^```", text(page), re.DOTALL | re.MULTILINE)


def samples(page, language):
    return [body for kind, body in blocks(page) if kind == language]


def pages_with(language, but=()):
    pages = [page for page in PAGES if samples(page, language) and page not in but]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def run(source):
    # From a file, because `tf.function` reads its function's source.
    script, names = Path("page.py").resolve(), {"__name__": "__main__"}
    script.write_text(source, encoding="utf-8")
    exec(compile(source, script, "exec"), names)
    return names


def commands(page):
    """The words of each command in a page's shell samples."""
    source = "".join(samples(page, "sh")).replace("\\\n", "")
    # A newline ends a command, unless it is within single quotes.
    for line in re.findall(r"(?:#.*|'[^']*'|[^\n])+", source):
        yield from filter(None, (shlex.split(part, comments=True) for part in line.split("&&")))


def run_commands(page):
    """Runs a page's `tf-policy-dists` commands in order, and returns what each printed."""
    ours = [words[1:] for words in commands(page) if words[0] == "tf-policy-dists"]
    results = [invoke(*words) for words in ours]
    assert [result.output for result in results if result.exit_code] == []
    return [result.output for result in results]


def answer_to_curl(page, version):
    """The export's outputs for a page's REST request, whose rows must name every input."""
    (curl,) = [words for words in commands(page) if words[0] == "curl"]
    body = json.loads(curl[curl.index("-d") + 1])
    session, signature = Session(version), body.get("signature_name", "serving_default")
    infos = session.signatures[signature].inputs
    (instance,) = body["instances"]
    assert instance.keys() == infos.keys()
    row = {
        name: tf.constant([value], tf.as_dtype(infos[name].dtype)).numpy()
        for name, value in instance.items()
    }
    return session.run(signature, row)


def extras():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", encoding="utf-8")
    return {name: tuple(value.split()) for name, value in setup["options.extras_require"].items()}


def test_no_sample_is_of_a_kind_that_goes_unchecked():
    kinds = {kind for page in PAGES for kind, _ in blocks(page)}
    assert kinds <= {"python", "yaml", "sh", "text"}


@pytest.mark.slow
@pages_with("python", but=(SERVING, SERVICE))
def test_samples_run(page):
    run("\n".join(samples(page, "python")))


@pytest.mark.slow
def test_the_serving_page_runs_and_its_grpc_and_rest_requests_agree(tmp_path, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    before, after = "\n".join(samples(SERVING, "python")).split("localhost:8500")
    with serving(tmp_path / "saved_models") as address:
        names = run(before + address + after)
    (inspected,) = run_commands(SERVING)
    assert "curl" in inspected

    over_rest = answer_to_curl(SERVING, names["version"])
    assert over_rest["valid"].tolist() == [True]
    over_grpc = {name: tf.make_ndarray(proto) for name, proto in names["reply"].outputs.items()}
    np.testing.assert_equal(over_grpc, {name: over_rest[name] for name in ("sample", "valid")})


@pytest.mark.slow
def test_the_logs_recipe_improves_and_its_rest_request_gets_the_reply_shown():
    names = run("\n".join(samples(SERVICE, "python")))
    assert names["report"].snips.low > names["report"].logged.high
    assert names["second"].name == "2"
    # Version 2 explores enough for its logs to judge version 1, which shows any offer equally
    # often. One of the four products is the visitor's favourite.
    logs = names["log_traffic"](names["second"], 10_000)
    report = tpd.evaluate_logs(tpd.load_policy(names["first"]), *logs)
    assert not report.warnings
    error = abs(report.snips.value - (0.5 + 3 * 0.1) / 4)
    assert error < report.snips.high - report.snips.low < 0.05

    reply = answer_to_curl(SERVICE, names["first"])
    (shown,) = json.loads(samples(SERVICE, "text")[0])["predictions"]
    assert {key: np.shape(x) for key, x in shown.items()} == {
        key: reply[key].shape[1:] for key in shown
    }
    assert reply["valid"].tolist() == [True]
    # The untrained policy shows each of three offers about equally often.
    propensities = [reply["log_propensity"][0], shown["log_propensity"]]
    np.testing.assert_allclose(propensities, np.log(1 / 3), atol=0.05)


@pytest.mark.slow
def test_the_trainer_page_runs_and_writes_what_it_says():
    (settings,) = samples(TRAINER, "yaml")
    Path("settings.yaml").write_text(settings, encoding="utf-8")
    run_commands(TRAINER)
    assert sorted(path.name for path in Path("saved_models/pole").iterdir()) == ["1", "2"]
    with Path("results/pole/CartPole-v1/progress.csv").open(encoding="utf-8") as table:
        assert int(list(csv.DictReader(table))[-1]["step"]) >= 10_000
    assert tpd.evaluate("tuned.onnx", "CartPole-v1", episodes=5).mean() > 100


def settings_in(sample):
    Path("sample.yaml").write_text(sample, encoding="utf-8")
    return load_settings("sample.yaml")


@pages_with("yaml")
def test_settings_samples_load(page):
    for sample in samples(page, "yaml"):
        assert settings_in(sample) != load_settings({})


def keys_of(section):
    """The keys of a block of settings and of every block that it can hold."""
    for key, field in section.model_fields.items():
        yield key
        for part in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(part, type) and issubclass(part, Section):
                yield from keys_of(part)


def test_the_manual_names_every_setting():
    sections = [Settings, *(TRAINER_TYPES[name] for name in ("ppo", "sac", "poca"))]
    code = " ".join(re.findall(r"`+[^`]+`+", " ".join(map(text, PAGES))))
    keys = {key for section in sections for key in keys_of(section)}
    assert keys - set(re.findall(r"\w+", code)) == set()


@pages_with("sh")
def test_shell_samples_name_real_options_files_and_extras(page, monkeypatch):
    monkeypatch.setattr(click.Path, "convert", lambda self, value, *_: value)  # Need not exist.
    for words in commands(page):
        match words:
            case ["tf-policy-dists", name, *arguments]:
                main.commands[name].make_context(name, arguments)
            case ["python", "-m", module, *_]:
                path = ROOT / module.replace(".", "/")
                assert path.with_suffix(".py").exists() or (path / "__main__.py").exists()
            case ["python", script, *_]:
                assert (ROOT / script).exists()
            case ["pip", "install", *_, target] if "[" in target:
                assert set(target.partition("[")[2].rstrip("]").split(",")) <= extras().keys()
            case ["export", setting] if setting.startswith("TF_CONFIG="):
                monkeypatch.setenv(*setting.split("=", 1))
                resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()  # Only parses.
                assert resolver.task_id in resolver.cluster_spec().task_indices(resolver.task_type)


def test_the_advice_for_each_extra_installs_its_packages():
    for_users = extras().keys() - {"test", "lint", "docs"}
    assert {name: extras()[name] for name in for_users} == REQUIREMENTS
    assert shlex.split(install_command("onnx")) == ["pip", "install", *extras()["onnx"]]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", text(page))
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)\s]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    # MkDocs checks the anchors of the manual's own pages, and these are the links into it.
    for target, anchor in re.findall(r"\]\((docs/\w+\.md)#([^)]+)\)", text(page)):
        headings = re.findall(r"^#+ (.+)", text(ROOT / target), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in text(PAGES[0])] == []


def test_the_api_reference_has_every_public_name():
    pages = "".join(map(text, DOCS.glob("api/*.md")))
    modules = (tpd, tpd.losses, tpd.mlagents, tpd.training)
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    public -= {module.__name__ for module in modules}
    assert sorted(re.findall(r"^::: (.+)", pages, re.MULTILINE)) == sorted(public)


def test_the_architecture_page_names_real_files():
    files = [path.as_posix() + "/" * path.is_dir() for path in ROOT.glob("t[ef]*/**/*")]
    named = re.findall(r"`([\w/]+(?:/|\.pyi?))`", text(DOCS / "architecture.md"))
    assert [x for x in named if not any(f"/{x}" in file for file in files)] == []
