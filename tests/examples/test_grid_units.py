"""PPO learns the grid game, which raises at any illegal action."""

import re
import runpy

import numpy as np
import pytest

from examples.grid_units import GEMS, Gems
from tests.checks import ROOT


def test_the_game_refuses_an_illegal_action():
    game = Gems()
    game.reset(seed=0)
    game.mask[:] = False
    with pytest.raises(ValueError, match="illegal"):
        game.step(np.zeros(game.action_space.shape, int))


@pytest.mark.slow
def test_the_workers_learn_to_gather_most_gems(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "grid_units.py"), run_name="__main__")
    before, after = map(float, re.findall(r"a mean return of ([\d.]+)", capsys.readouterr().out))
    assert before < 0.5 * GEMS < 0.75 * GEMS < after
