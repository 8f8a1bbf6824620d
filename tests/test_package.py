"""The public names, and what importing the package does."""

import enum
import inspect
import re
from pathlib import Path

import keras
import pytest

import tf_policy_dists as tpd
from tests.checks import ROOT, run_python

MODULES = {"": tpd, "losses.": tpd.losses, "mlagents.": tpd.mlagents, "training.": tpd.training}
PUBLIC = {
    prefix + name: getattr(module, name)
    for prefix, module in MODULES.items()
    for name in module.__all__
}


def documented_members():
    """The members that the API reference lists for a class of the trainer, if it picks any."""
    page = (ROOT / "docs/api/training.md").read_text(encoding="utf-8")
    listed = re.findall(r"::: tf_policy_dists\.(\S+)\n +options:\n +members: \[(.*)\]", page)
    return {name: members.split(", ") for name, members in listed}


def is_promised(line):
    """Leaves out what only `load_policy` and `train` call."""
    if re.match(
        r"training\.(\w+(Setup|Weights|Settings|parameters)|Batch|Trajectory)\(",
        line,
    ):
        return False
    if member := re.match(r"(training\.\w+)\.(\w+)", line):
        return member[2] in documented_members().get(member[1], [member[2]])
    return line.endswith(".close()") or not line.startswith(("Policy(", "mlagents.UnityProcess."))


def arguments(function):
    signature = inspect.signature(function)
    named = [p for p in signature.parameters.values() if p.name not in ("self", "cls")]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in named]))


def members(cls):
    """Our plain names on `cls`, each with its arguments if it is a method."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tf_policy_dists")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    if issubclass(cls, keras.Layer):
        inherited = keras.Model if issubclass(cls, keras.Model) else keras.Layer
        names -= set(dir(inherited)) - {"call", "compile"}
    found = {name: getattr(cls, name) for name in names}
    return {name + (arguments(x) if callable(x) else "") for name, x in found.items()}


def outline(name, thing):
    """One line for `thing`, and one for each member that no public base gives it."""
    if thing is tpd.HeadOutput:
        return [f"{name}[{key}]" for key in thing.__annotations__]
    if not inspect.isclass(thing):
        return [name + (arguments(thing) if callable(thing) else "")]
    if issubclass(thing, enum.Enum):
        return [f"{name}.{member.name}" for member in thing]
    bases = [base for base in thing.__mro__[1:] if base in PUBLIC.values()]
    if thing is tpd.mlagents.UnityProcess:  # Only `train` uses it as an Environment.
        bases = []
    line = name + arguments(thing) + (f" extends {bases[0].__name__}" if bases else "")
    lines = [line]
    if "**kwargs" in line:  # They reach the constructors of private bases too.
        for base in thing.__mro__[1 : thing.__mro__.index([*bases, keras.Layer][0])]:
            if not base.__module__.startswith("tf_policy_dists"):
                continue
            for each in inspect.signature(base).parameters.values():
                if each.default is not each.empty and f"{each.name}=" not in line:
                    lines.append(f"{name}(..., {each.name}={each.default!r})")
    own = members(thing) - (members(bases[0]) if bases else set())
    return lines + [f"{name}.{member}" for member in sorted(own)]


def test_public_names_and_arguments_are_pinned():
    """A line of the file is a promise: add to it, and never take from it."""
    lines = {line for name, thing in PUBLIC.items() for line in outline(name, thing)}
    found = set(filter(is_promised, lines))
    pinned = Path(__file__).with_name("public_api.txt").read_text(encoding="utf-8")
    assert found == set(pinned.splitlines())


def test_public_names_are_documented():
    assert [name for name, thing in PUBLIC.items() if not thing.__doc__] == []


def test_promised_attributes_exist():
    choice, free_sigma = tpd.MultiCategorical([0.0]), tpd.GaussianHead(1, condition_sigma=False)
    free_sigma.build((None, 1))
    owners = [
        (tpd.Gaussian([0.0], 0.0), "params mu log_sigma"),
        (tpd.ClippedGaussian([0.0], 0.0), "mu log_sigma"),
        (tpd.Beta([1.0], [1.0]), "alpha beta"),
        (tpd.Dirichlet([1.0, 1.0]), "concentration"),
        (choice, "branches"),
        (tpd.Parameterized(choice, [choice]), "choice alternatives"),
        (free_sigma, "kernel bias log_sigma"),
        (tpd.MultiCategoricalHead([2], temperature=1.0), "temperature"),
        (tpd.EpsilonGreedyHead([2]), "epsilon"),
        (tpd.DeterministicHead(1, noise_sigma=0.1), "noise_sigma"),
        (tpd, "__version__"),
    ]
    assert [name for x, names in owners for name in names.split() if not hasattr(x, name)] == []


REGISTERED = """
import sys, keras
assert keras.saving.get_registered_object("tf_policy_dists>GaussianHead")
heavy = ["gymnasium", "tensorflow_probability", "onnx"]
heavy += [f"tf_policy_dists.{name}" for name in ("training", "serving", "acting")]
print([name for name in heavy if name in sys.modules])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import tensorflow, tf_policy_dists",
        "import tf_policy_dists, tensorflow",
        "from tf_policy_dists import Gaussian",
        "import tf_policy_dists as tpd; tpd.mlagents.GaussianDistribution",
    ],
)
def test_any_import_order_registers_the_heads_and_loads_nothing_heavy(imports):
    assert run_python("-c", imports + REGISTERED).strip() == "[]"
