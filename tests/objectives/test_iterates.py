"""Training on later iterates, and on pure noise."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from fixedpoint_flow.core.readout import Readout
from fixedpoint_flow.core.times import logit_normal
from fixedpoint_flow.objectives import iterates
from fixedpoint_flow.objectives.cross_entropy import unrolled_cross_entropy_loss
from fixedpoint_flow.objectives.regression import fixed_point_cross_entropy
from fixedpoint_flow.objectives.self_conditioned import self_conditioned_loss

KEY, ROWS = jax.random.key(0), 16
BATCH = {"x1": jnp.zeros((ROWS, 1, 1)), "tokens": jnp.zeros((ROWS, 1), int)}


def count_calls(x, t, z, cond=None):
    return z + 1


class Unrolled(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_every_call_is_trained_and_no_gradient_passes_between_them(self):
        def loss(w):
            return iterates.unrolled_loss(lambda z: (w * z, w * z), jnp.ones(()), 3)

        (value, metrics), slope = self.variant(jax.value_and_grad(loss, has_aux=True))(2.0)
        assert metrics == {"first": 2, "second": 4, "last": 8}
        assert (value, slope) == pytest.approx(((2 + 4 + 8) / 3, (1 + 2 + 4) / 3))


def test_the_regression_loss_averages_the_iterates():
    loss, _ = self_conditioned_loss(KEY, count_calls, BATCH, plain=True, calls=4)
    assert loss == pytest.approx(np.mean([1, 4, 9, 16]))


def test_the_cross_entropy_averages_the_iterates():
    def classify(x, t, z, cond):
        return Readout(z + 1, jnp.array([[0.0, 1.0]]))

    options = dict(noise_scale=1.0, quantile=logit_normal(), calls=3)
    loss, _ = unrolled_cross_entropy_loss(KEY, classify, lambda r: r.features, BATCH, **options)
    assert loss == pytest.approx(np.mean(np.logaddexp(0, [1, 2, 3])))


def test_a_student_is_scored_against_its_teachers_last_call():
    """With the latents 0 and 1, the iteration is `z ← sigmoid(z + 1)`."""

    def teacher(x, t, z, cond):
        return Readout(z + 1, jnp.array([[0.0, 1.0]]))

    z, target = BATCH["x1"], expit(expit(expit(1) + 1) + 1)
    given = teacher(z, 0, z + 1, None), teacher, jnp.array([[0.0], [1.0]]), z, z[:, 0, 0], z, None
    loss = fixed_point_cross_entropy(*given, max_evals=3, solver="picard", tol=None)
    assert loss == pytest.approx(np.logaddexp(0, 2) - 2 * target, rel=1e-5)


def test_a_share_of_the_times_is_zero_and_the_rest_keep_their_distribution():
    times = iterates.with_start(logit_normal(), 0.5)(jnp.array([0.1, 0.5, 0.75, 1.0]))
    np.testing.assert_allclose(times, [0, 0, logit_normal()(0.5), 1], atol=1e-6)
