"""The losses with their own random draws, on networks whose answers are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fixedpoint_flow as fpf
from fixedpoint_flow.objectives import flow_map, rows
from fixedpoint_flow.objectives.cross_entropy import cross_entropy_loss

KEY = jax.random.key(0)
BATCH = {"x1": jnp.full((16, 4, 3), 2.0), "tokens": jnp.zeros((16, 4), int)}


def halving(x, t, z, cond):
    """Its iterates are 1, 1.5, 1.75, and its fixed point is 2."""
    return 1 + z / 2


def constant(value):
    return lambda x, a, b, cond: jnp.full_like(x, value)


def test_plain_teacher_loss_is_the_mean_of_two_errors():
    loss, _ = fpf.self_conditioned_loss(KEY, halving, BATCH, plain=True)
    assert loss == pytest.approx((1**2 + 0.5**2) / 2)


def test_guidance_pushes_the_target_along_the_correction():
    options = {"guidance": (2.0, 2.0), "quantile": lambda p: jnp.full_like(p, 0.5)}
    loss, _ = fpf.self_conditioned_loss(KEY, halving, BATCH, **options)
    conditioned, cold = (1.5 - (2 + 0.5 * 0.5)) ** 2, (1 - 2) ** 2
    assert loss == pytest.approx((conditioned + cold) / 2 / 0.5**2)


def test_uniform_logits_cost_the_log_of_the_vocabulary():
    def uniform(x, *rest):
        return jnp.zeros((*x.shape[:2], 7))

    assert fpf.decoder_loss(KEY, uniform, BATCH)[0] == pytest.approx(np.log(7))
    options = {"noise_scale": 1.0, "quantile": fpf.logit_normal()}
    loss, _ = cross_entropy_loss(KEY, uniform, halving, BATCH, **options)
    assert loss == pytest.approx(np.log(7))


def test_regression_aims_at_the_fixed_point():
    assert fpf.regression_loss(KEY, constant(0.5), halving, BATCH)[0] == pytest.approx(1.5**2)


def test_cdeq_from_a_cold_start_is_regression():
    loss, _ = fpf.cdeq_loss(KEY, constant(0.5), halving, BATCH, cold_share=1.0)
    assert loss == pytest.approx(0.8 * 1.5**2)


@pytest.mark.parametrize("calls, target", [(1, 1.0), (3, 1.75)])
def test_flow_map_diagonal_aims_at_the_last_teacher_call(calls, target):
    loss, metrics = fpf.flow_map_loss(KEY, constant(0.0), halving, BATCH, max_evals=calls)
    assert (loss, metrics["semigroup"]) == (pytest.approx(target**2), 0)


def test_a_teacher_started_from_the_student_gives_it_no_gradient_through_the_start():
    def loss(value):
        options = {"max_evals": 2, "student_start": True}
        return fpf.flow_map_loss(KEY, constant(value), halving, BATCH, **options)[0]

    target = 1 + (1 + 6 / 2) / 2
    assert jax.value_and_grad(loss)(6.0) == pytest.approx(((6 - target) ** 2, 2 * (6 - target)))


def test_no_gradient_reaches_the_teacher():
    def loss(a):
        return fpf.flow_map_loss(KEY, constant(0.0), lambda x, t, z, cond: a + z / 2, BATCH)[0]

    assert jax.grad(loss)(1.0) == 0


def test_jump_times_are_drawn_as_the_paper_says():
    s, u, t = np.asarray(flow_map.draw_levels(KEY, 40_000, 8_000, 1 / 32))
    np.testing.assert_array_equal(s[:8_000], t[:8_000])
    np.testing.assert_allclose(u, (s + t) / 2, atol=1e-6)
    width = (t - s)[8_000:]
    assert np.mean(width == 1) == pytest.approx(1 / 32, abs=0.004)
    assert [s[:8_000].mean(), width[width < 1].mean()] == pytest.approx([0.5, 0.5], abs=0.01)


def test_guidance_is_log_uniform():
    w = np.asarray(rows.draw_cond(KEY, 20_000, (0.5, 5.0))["guidance"])
    expected = 0.5 * 10 ** np.array([0, 0.25, 0.5, 1])
    np.testing.assert_allclose(np.quantile(w, [0, 0.25, 0.5, 1]), expected, rtol=0.03)


def test_edge_jumps_start_at_zero_or_end_at_one_and_keep_their_width():
    plain = np.asarray(flow_map.draw_levels(KEY, 20_000, 0, 0.0))
    s, _, t = np.asarray(flow_map.draw_levels(KEY, 20_000, 0, 0.0, 0.3))
    assert [np.mean(s == 0), np.mean(t == 1)] == pytest.approx([0.15, 0.15], abs=0.01)
    np.testing.assert_allclose(t - s, plain[2] - plain[0], atol=1e-6)
