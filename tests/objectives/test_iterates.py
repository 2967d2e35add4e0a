"""Training on later iterates, and on pure noise."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fixedpoint_flow.core.times import logit_normal
from fixedpoint_flow.objectives import iterates
from fixedpoint_flow.objectives.cross_entropy import cross_entropy_loss
from fixedpoint_flow.objectives.self_conditioned import self_conditioned_loss

KEY, ROWS = jax.random.key(0), 16
BATCH = {"x1": jnp.zeros((ROWS, 1, 1)), "tokens": jnp.zeros((ROWS, 1), int)}
READ = [4] * 2 + [3] * 2 + [2] * 2 + [1] * 2 + [0] * 8
"""The iterate that each row's trained call reads, with half of them self-conditioned."""


def count_calls(x, t, z, cond=None):
    return z + 1


class Advanced(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_equal_parts_get_each_number_of_calls(self):
        advance = self.variant(lambda z: iterates.advanced(count_calls, z, z[:, 0, 0], z, None, 4))
        assert advance(jnp.zeros((8, 1, 1))).ravel().tolist() == [3, 3, 2, 2, 1, 1, 0, 0]


def test_the_regression_loss_reads_each_iterate():
    options = dict(guidance=None, max_iterate=4, start_share=1.0)
    loss, _ = self_conditioned_loss(KEY, count_calls, BATCH, **options)
    assert loss == pytest.approx(np.mean(np.add(READ, 1) ** 2))


def test_the_cross_entropy_reads_each_iterate():
    def classify(x, t, z, cond):
        return jnp.concatenate([jnp.zeros_like(z), z], axis=-1)

    loss, _ = cross_entropy_loss(KEY, classify, count_calls, BATCH, max_iterate=4)
    assert loss == pytest.approx(np.mean(np.logaddexp(0, READ)))


def test_a_share_of_the_times_is_zero_and_the_rest_keep_their_distribution():
    times = iterates.with_start(logit_normal(), 0.5)(jnp.array([0.1, 0.5, 0.75, 1.0]))
    np.testing.assert_allclose(times, [0, 0, logit_normal()(0.5), 1], atol=1e-6)
