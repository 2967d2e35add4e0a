"""Distribution matching on Gaussians, where every gradient has a closed form."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fixedpoint_flow as fpf

KEY, SIGMA, T = jax.random.key(0), 2.0, 0.6
NOISE = jax.random.normal(jax.random.key(1), (200_000, 1))
AT_T = dict(noise_scale=SIGMA, quantile=lambda p: jnp.full_like(p, T))


def variance_at_t(std):
    return (T * std) ** 2 + (SIGMA * (1 - T)) ** 2


def bayes(mean, std):
    return lambda x, t, z, cond: mean + T * std**2 / variance_at_t(std) * (x - T * mean)


def kl_at_t(mean, std):
    """From N(mean, std²) to N(1, 0.5²), both noised to T."""
    ratio = variance_at_t(std) / variance_at_t(0.5)
    return (ratio - 1 - jnp.log(ratio) + (T * (mean - 1)) ** 2 / variance_at_t(0.5)) / 2


class TestGradients(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_dmd_descends_the_reverse_kl(self):
        def loss(mean, std):
            batch, networks = {"x1": mean + std * NOISE}, (bayes(1.0, 0.5), bayes(mean, std))
            return fpf.dmd_loss(KEY, *networks, batch, min_scale=100.0, **AT_T)[0]

        gradient = self.variant(jax.grad(loss, (0, 1)))
        weight = 100 * T**2 / (SIGMA * (1 - T)) ** 2
        expected = jax.grad(kl_at_t, (0, 1))(-0.5, 1.5)
        np.testing.assert_allclose(weight * np.array(gradient(-0.5, 1.5)), expected, rtol=0.02)
        np.testing.assert_allclose(gradient(1.0, 0.5), 0, atol=1e-7)

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_mmd_of_two_gaussians(self):
        def kernel_mean(gap, variance):
            return jnp.exp(-(gap**2) / (2 * (4 + variance))) * jnp.sqrt(4 / (4 + variance))

        def exact(mean, std):
            within = kernel_mean(0, 2 * std**2) + kernel_mean(0, 2.0)
            return within - 2 * kernel_mean(mean, std**2 + 1)

        normal = jax.scipy.special.ndtri((jnp.arange(2000) + 0.5) / 2000)[:, None]

        def loss(mean, std):
            return fpf.mmd_loss(mean + std * normal, normal, bandwidth=2.0)[0]

        found = self.variant(jax.value_and_grad(loss, (0, 1)))(1.0, 2.0)
        chex.assert_trees_all_close(found, jax.value_and_grad(exact, (0, 1))(1.0, 2.0), atol=1e-3)


def test_dmd_scales_each_row_by_its_distance_from_the_teachers_last_iterate():
    def loss(y):
        teacher, critic = lambda x, t, z, cond: z + 1, lambda x, t, z, cond: z + 5
        return fpf.dmd_loss(KEY, teacher, critic, {"x1": y}, max_evals=3)[0]

    gradient = jax.grad(loss)(jnp.array([[4.0, 0.0], [3.0, 3.0]]))
    np.testing.assert_allclose(gradient, np.array([[2 / 2] * 2, [2 / 0.1] * 2]) / 4, rtol=1e-5)


def test_the_critics_loss_is_least_at_the_bayes_denoiser_and_moves_no_sample():
    def loss(shift, y):
        return fpf.critic_loss(KEY, lambda *a: bayes(1.0, 0.5)(*a) + shift, {"x1": y}, **AT_T)[0]

    value, (of_critic, of_samples) = jax.value_and_grad(loss, (0, 1))(0.0, 1 + 0.5 * NOISE)
    assert value == pytest.approx(0.25 * (SIGMA * (1 - T)) ** 2 / variance_at_t(0.5), rel=0.02)
    assert abs(of_critic) < 0.01 and not of_samples.any()


def test_the_mmd_is_unbiased_and_its_default_bandwidth_follows_the_scale():
    a, b = NOISE[:60_000].reshape(2, 10_000, 3, 1)
    assert abs(jax.vmap(lambda a, b: fpf.mmd_loss(a, b, bandwidth=1.0)[0])(a, b).mean()) < 0.01
    small, large = (float(fpf.mmd_loss(s * (a[:50] + 1), s * b[:50])[0]) for s in (1, 100))
    assert small == pytest.approx(large, rel=1e-3) and small > 0.1
    with pytest.raises(ValueError, match="at least 2"):
        fpf.mmd_loss(a[0, :1], b[0])
