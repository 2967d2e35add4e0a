"""Blocks that mix positions by learned matrices."""

import jax
import numpy as np
import pytest
from conftest import cli

from fixedpoint_flow.networks.layers import PositionMixer


def test_each_head_applies_its_own_matrix_to_the_positions():
    values = jax.random.normal(jax.random.key(0), (3, 5, 2, 4))
    shifts = np.concatenate([np.roll(np.eye(5), shift, axis=0) for shift in (1, -2)])
    mixed = PositionMixer().apply({"params": {"kernel": shifts.astype("f")}}, values)
    expected = [np.roll(values[:, :, head], shift, axis=1) for head, shift in enumerate((1, -2))]
    np.testing.assert_allclose(mixed, np.concatenate(expected, axis=-1), atol=1e-6)


@pytest.mark.slow
def test_the_sudoku_experiment_trains_and_keeps_the_clues(tmp_path):
    run = cli("--config=sudoku:smoke", f"--workdir={tmp_path}").folder
    job = "--mode=sample", f"--run={run}", "--num_samples=1", "--text_only"
    outcome = cli(*job, "--prompt=5" + "0" * 40 + "." * 39 + "7")
    assert outcome.status == 0, outcome.err
    assert len(grid := outcome.out.split()[-1]) == 81 and (grid[0], grid[-1]) == ("5", "7")


@pytest.mark.parametrize(
    "setting, cause",
    [
        ("network.mixing=80", "rows must have that length"),
        ("network.broadcast=False", "broadcast=True"),
        ("latents.dim=8", "latents.dim"),
    ],
)
def test_settings_that_cannot_work_are_refused(setting, cause, tmp_path):
    outcome = cli("--config=sudoku:smoke", f"--workdir={tmp_path}", f"--config.teacher.{setting}")
    assert outcome.status == 1 and cause in outcome.err.splitlines()[-1]
