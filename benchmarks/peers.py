"""The other libraries, in an environment of their own."""

import subprocess
import sys
from pathlib import Path

ENVIRONMENT = Path(__file__).parent.parent / ".venv-peers"
# The versions behind docs/performance.md and the stored results.
PACKAGES = [
    "distrax==0.1.9",
    "gymnax==0.0.9",
    "jax==0.10.2",
    "rejax==0.1.3",
    "sb3-contrib==2.9.2",
    "sbx-rl==0.28.0",
    "stable-baselines3==2.9.2",
    "torch==2.13.0",
]


def add_peer_option(parser):
    parser.add_argument(
        "--peer-python",
        help=f"a Python that has the peers (default: install them in {ENVIRONMENT.name})",
    )


def peer_python(chosen):
    """The interpreter `chosen`, or else one that has just been given the peers."""
    if chosen:
        return chosen
    python = ENVIRONMENT / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
    return str(python)
