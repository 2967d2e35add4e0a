"""Known positions: what a network is given, and what a loss scores."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fixedpoint_flow as fpf
from fixedpoint_flow.core import pinning
from fixedpoint_flow.tasks.masks import Prompter
from fixedpoint_flow.tasks.pairs import Pairs

KEY = jax.random.key(0)
X1, OTHER = np.random.RandomState(0).normal(size=(2, 4, 6, 2)).astype(np.float32)
KNOWN = np.arange(6) < np.array([[0], [1], [3], [5]])
IDS = np.arange(1, 9) + np.zeros((2000, 1), int)


def network(x, z, cond):
    """Every position reads every other."""
    return jnp.tanh(x + z / 2 + (x - z).mean(axis=1, keepdims=True))


def denoise(x, t, z, cond, scale=1.0):
    return pinning.pin(scale * pinning.pinned(network, x, z, cond), cond)


def two_time(x, s, t, cond):
    return denoise(x, s, jnp.zeros_like(x), cond, 0.5)


STUDENT = functools.partial(denoise, scale=0.5)
LOSSES = {
    "teacher": lambda batch: fpf.self_conditioned_loss(KEY, denoise, batch),
    "regression": lambda batch: fpf.regression_loss(KEY, STUDENT, denoise, batch, max_evals=3),
    "cdeq": lambda batch: fpf.cdeq_loss(KEY, STUDENT, denoise, batch, max_evals=3),
    "flow_map": lambda batch: fpf.flow_map_loss(KEY, two_time, denoise, batch, max_evals=3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_an_empty_mask_changes_no_loss_and_a_full_one_leaves_none(name):
    loss = jax.jit(lambda known: LOSSES[name]({"x1": X1, **pinning.prompt_of(X1, known)}))
    plain = jax.jit(LOSSES[name])({"x1": X1})
    chex.assert_trees_all_close(loss(np.zeros_like(KNOWN)), plain, rtol=1e-5)
    assert loss(np.ones_like(KNOWN))[0] == 0 < loss(KNOWN)[0] != plain[0]


def test_the_network_gets_the_prompt_in_x_and_z_and_nothing_that_is_hidden():
    cond = pinning.prompt_of(X1, KNOWN)
    chex.assert_trees_all_equal(cond, pinning.prompt_of(np.where(KNOWN[..., None], X1, 7), KNOWN))
    x, z, rest = pinning.pinned(lambda *given: given, OTHER, None, cond | {"guidance": 2})
    np.testing.assert_array_equal(x, np.where(KNOWN[..., None], X1, OTHER))
    np.testing.assert_array_equal(z, np.where(KNOWN[..., None], X1, 0))
    assert rest == {"guidance": 2}


def test_prompt_guidance_goes_on_from_the_blind_estimate():
    seeing, blind = (pinning.prompt_of(p, KNOWN) for p in (X1, 0 * X1))
    with_p, without = (pinning.pinned(network, OTHER, None, cond) for cond in (seeing, blind))
    guided = pinning.pinned(network, OTHER, None, seeing | {"prompt_guidance": jnp.full(1, 3.0)})
    np.testing.assert_allclose(guided, without + 3 * (with_p - without), atol=1e-6)


def test_means_and_residuals_leave_out_known_positions():
    cond = pinning.prompt_of(100 * X1, KNOWN)
    expected = [row[~known].mean() for row, known in zip(X1, KNOWN, strict=True)]
    np.testing.assert_allclose(pinning.row_mean(X1, cond), expected, rtol=1e-5)
    solve = functools.partial(fpf.fixed_point, lambda z: pinning.pin(z / 2 + 1, cond), known=KNOWN)
    np.testing.assert_allclose(solve(0 * X1, max_evals=2).residual, 0.5 / 1.5, rtol=1e-6)


def drawn(ids=IDS, *, masks, share=0.5, drop=0.0):
    prompter = Prompter(tuple(Pairs.masks[name] for name in masks), share, drop)
    batch = {"tokens": ids, "x1": ids[..., None] * 1.0}
    return jax.device_get(jax.jit(prompter.draw)(KEY, batch, ids))


def test_half_of_the_rows_get_a_prefix_or_all_but_one_span():
    known = drawn(masks=("prefix", "gap"))["known"]
    assert known.any(axis=1).mean() == pytest.approx(0.5, abs=0.04)
    assert (np.diff(known, prepend=True, append=True).sum(axis=1) == 2).all()
    assert known[:, -1].mean() == pytest.approx(0.25, abs=0.04)
    assert set(known[~known[:, -1]].sum(axis=1)) == set(range(8))


def test_a_source_is_known_with_its_end_and_is_sometimes_dropped():
    found = drawn(np.tile([4, 5, 9, 6, 9, 9], (2000, 1)), masks=("source",), share=1.0, drop=0.1)
    assert (found["known"] == [1, 1, 1, 0, 0, 0]).all()
    assert {tuple(row) for row in found["prompt"][..., 0]} == {(4, 5, 9, 0, 0, 0), (0,) * 6}
    assert (found["prompt"][:, 0] == 0).mean() == pytest.approx(0.1, abs=0.03)
