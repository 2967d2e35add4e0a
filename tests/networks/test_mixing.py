"""Blocks that mix positions by learned matrices, and blocks that share their parameters."""

import chex
import jax
import numpy as np
import optax
import pytest
from conftest import cli

from fixedpoint_flow.networks.dit import DiT
from fixedpoint_flow.networks.elf import ELF
from fixedpoint_flow.networks.layers import PositionMixer, Positions
from fixedpoint_flow.support.errors import UserError


def test_each_head_applies_its_own_matrix_to_the_positions():
    values = jax.random.normal(jax.random.key(0), (3, 5, 2, 4))
    shifts = np.stack([np.roll(np.eye(5), shift, axis=0) for shift in (1, -2)])
    mixed = PositionMixer().apply({"params": {"kernel": shifts.astype("f")}}, values)
    expected = [np.roll(values[:, :, head], shift, axis=1) for head, shift in enumerate((1, -2))]
    np.testing.assert_allclose(mixed, np.concatenate(expected, axis=-1), atol=1e-6)


def elf(**fields):
    x, t = jax.random.normal(jax.random.key(0), (2, 5, 4)), np.zeros(2, "f")
    network = ELF(latent_dim=4, vocab_size=3, broadcast=True, **fields)
    return network, (x, x, t, t, t, t), dict(head=lambda network, h, bias: h)


def dit(**fields):
    ids = np.arange(10).reshape(2, 5) % 3
    return DiT(vocab_size=3, mixture=True, **fields), (ids, np.zeros(2, "f")), {}


@pytest.mark.parametrize("make", [elf, dit])
def test_a_tied_trunk_equals_one_whose_blocks_are_copies(make):
    sizes = dict(depth=3, width=8, heads=2, mixing=5)
    tied, inputs, keywords = make(tied=True, **sizes)
    fresh = tied.init(jax.random.key(0), *inputs, **keywords)["params"]
    params = optax.tree.add_scale(fresh, 0.3, optax.tree.random_like(jax.random.key(1), fresh))
    copies = params | {"block_1": params["block_0"], "block_2": params["block_0"]}
    assert "block_1" not in params
    chex.assert_trees_all_close(
        jax.tree.leaves(tied.apply({"params": params}, *inputs, **keywords)),
        jax.tree.leaves(make(**sizes)[0].apply({"params": copies}, *inputs, **keywords)),
    )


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
        ("network.mixing=80", "rows must have 80 tokens; got 81"),
        ("network.broadcast=False", "broadcast=True"),
        ("network.decoder=nearest", "decoder=posterior"),
        ("latents.dim=8", "latents.dim"),
    ],
)
def test_settings_that_cannot_work_are_refused(setting, cause, tmp_path):
    outcome = cli("--config=sudoku:smoke", f"--workdir={tmp_path}", f"--config.teacher.{setting}")
    assert outcome.status == 1 and cause in outcome.err.splitlines()[-1]


@pytest.mark.parametrize("positions", [False, True])
def test_only_learned_positions_tell_equal_inputs_apart(positions):
    network, (x, _, *times), keywords = elf(depth=1, width=8, heads=2, positions=positions)
    inputs = np.ones_like(x), np.ones_like(x), *times
    hidden = network.init_with_output(jax.random.key(0), *inputs, **keywords)[0][1]
    assert (np.ptp(hidden, axis=1).max() > 1e-3) == positions


def test_learned_positions_refuse_a_row_of_another_length():
    variables = Positions().init(jax.random.key(0), 5, 8)
    with pytest.raises(UserError, match="rows must have 5 tokens; got 6"):
        Positions().apply(variables, 6, 8)
