"""The flow's identities and times, against closed forms."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import finish, spawn
from hypothesis import given
from hypothesis import strategies as st

import fixedpoint_flow as fpf
from fixedpoint_flow.core import readout, times
from fixedpoint_flow.core.schedule import Flow

MEAN, STD, NOISE = 1.5, 0.5, 2.0
X = jax.random.normal(jax.random.key(0), (4, 3, 2))
TIMES = st.integers(0, 95).map(lambda n: n / 100)


def deviation(t):
    return jnp.hypot((1 - t) * NOISE, t * STD)


def gaussian_denoiser(x, t, z, cond):
    """E[x1 | I_t] for x1 ~ N(MEAN, STD²)."""
    t = t[:, None, None]
    return MEAN + t * STD**2 / deviation(t) ** 2 * (x - t * MEAN)


def gaussian_two_time(x, s, t, cond):
    """Its exact flow map carries a quantile at time s to the same quantile at time t."""
    s, t = s[:, None, None], t[:, None, None]
    moved = t * MEAN + deviation(t) / deviation(s) * (x - s * MEAN)
    return ((1 - s) * moved - (1 - t) * x) / (t - s)


class IdentityTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_the_weight_of_the_slides_is_a_third(self):
        chex.assert_trees_all_close(self.variant(fpf.semigroup_weight)(0.0, 0.5, 0.75), 1 / 3)

    @chex.variants(with_jit=True, without_jit=True)
    def test_velocity_of_the_interpolant_is_its_slope(self):
        t = jnp.array([0.0, 0.2, 0.5, 0.9])
        found = self.variant(lambda x0, x1: fpf.velocity(x1, fpf.interpolate(x0, x1, t), t))
        chex.assert_trees_all_close(found(X, X[::-1]), X[::-1] - X, atol=1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    def test_exact_flow_map_is_its_own_semigroup_target(self):
        s, u, t = jnp.array([[0.0, 0.1, 0.3, 0.0], [0.5, 0.2, 0.8, 0.1], [1.0, 0.6, 0.9, 0.4]])
        target = self.variant(lambda x: fpf.semigroup_target(gaussian_two_time, x, s, u, t))(X)
        chex.assert_trees_all_close(target, gaussian_two_time(X, s, t, None), atol=1e-5)


@given(TIMES, TIMES, TIMES)
def test_two_jumps_equal_one_jump_to_the_target(a, b, c):
    s, u, t = sorted([a, b, c])

    def two_time(x, s, t, cond):
        return jnp.tanh(x) * (1 + s - t)[:, None, None]

    rows = jnp.ones(len(X))
    middle = fpf.jump(two_time(X, s * rows, u * rows, None), X, s, u)
    end = fpf.jump(two_time(middle, u * rows, t * rows, None), middle, u, t)
    target = fpf.semigroup_target(two_time, X, s, u, t)
    np.testing.assert_allclose(fpf.jump(target, X, s, t), end, atol=1e-5)


@pytest.mark.parametrize("s, u, t", [(0.3, 0.3, 0.3), (1.0, 1.0, 1.0), (0.2, 1.0, 1.0)])
def test_weight_and_its_gradient_are_finite_where_the_ratio_is_not(s, u, t):
    chex.assert_tree_all_finite(jax.value_and_grad(fpf.semigroup_weight, (0, 1, 2))(s, u, t))


def test_velocity_has_a_floor_under_its_gap():
    np.testing.assert_allclose(fpf.velocity(X + 1, X, 1.0, min_gap=0.05), 20, rtol=1e-5)


def test_mismatched_shapes_are_refused():
    with pytest.raises(AssertionError, match="shape"):
        fpf.interpolate(X, X[:, :1], 0.5)


def test_quantile_grid_is_the_logit_normal():
    inner = 1 / (1 + np.exp(1.5 - 0.8 * np.array([-0.67449, 0, 0.67449])))
    np.testing.assert_allclose(fpf.time_grid(4, fpf.logit_normal()), [0, *inner, 1], atol=1e-6)


@pytest.mark.parametrize("quantile", [None, fpf.logit_normal(), times.gumbel(4.7, 0.85)])
@pytest.mark.parametrize("num_steps", [1, 7])
def test_random_grid_rises_from_zero_to_one(quantile, num_steps):
    grid = np.asarray(fpf.time_grid(num_steps, quantile, key=jax.random.key(1)))
    assert (len(grid), grid[0], grid[-1]) == (num_steps + 1, 0, 1)
    assert (np.diff(grid) > 0).all()


def test_exact_flow_map_samples_in_one_jump_or_in_several():
    for steps in (1, 4):
        sample = fpf.sample_flow_map(
            jax.random.key(0), gaussian_two_time, NOISE * X, fpf.time_grid(steps), noise_scale=NOISE
        )
        np.testing.assert_allclose(sample.x, MEAN + STD * X, atol=1e-5)
        assert sample.num_evals.tolist() == [steps] * len(X)


def test_renoising_an_exact_flow_map_keeps_the_distribution():
    start, steps = jax.random.split(jax.random.key(0))
    x0 = NOISE * jax.random.normal(start, (4, 100, 100))
    options = {"noise_scale": NOISE, "renoise": 1.0}
    x = fpf.sample_flow_map(steps, gaussian_two_time, x0, fpf.time_grid(4), **options).x
    np.testing.assert_allclose([x.mean(), x.std()], [MEAN, STD], atol=0.01)


def test_euler_sampler_converges_at_first_order():
    def error(steps):
        options = {"noise_scale": NOISE, "min_gap": 0.0}
        grid = fpf.time_grid(steps)
        x = fpf.sample_flow(jax.random.key(0), gaussian_denoiser, NOISE * X, grid, **options).x
        return jnp.abs(x - (MEAN + STD * X)).max()

    assert np.log2(error(64) / error(128)) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("warm_start, last", [(True, 6), (False, 2)])
def test_warm_start_carries_the_estimate_across_steps(warm_start, last):
    options = {"noise_scale": 1.0, "max_evals": 2, "warm_start": warm_start, "record": lambda x: x}
    sample = fpf.sample_flow(
        jax.random.key(0), lambda x, t, z, cond: z + 1, X, fpf.time_grid(3), **options
    )
    np.testing.assert_allclose(sample.x, last, rtol=1e-5)
    assert sample.num_evals.tolist() == [6] * len(X)
    chex.assert_trees_all_equal((sample.trace[0], sample.trace[3]), (X, sample.x))


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
def test_the_maths_maps_over_a_leading_axis(transform):
    def everything(key, x):
        def denoise(x, t, z, cond):
            return gaussian_denoiser(x, t, z, cond) + z / 4

        grid, batch = fpf.time_grid(3, fpf.logit_normal(), key=key), {"x1": x}
        options = {"max_evals": 5, "solver": fpf.anderson(), "tol": 1e-2, "churn": 0.5}
        tokens = {"tokens": jnp.zeros(x.shape[:2], int)}
        return (
            fpf.sample_flow(key, denoise, x, grid, noise_scale=NOISE, **options),
            fpf.sample_flow_map(key, gaussian_two_time, x, grid, noise_scale=NOISE, renoise=0.5),
            fpf.self_conditioned_loss(key, denoise, batch),
            fpf.decoder_loss(key, lambda x, cond: x, batch | tokens),
            fpf.regression_loss(key, gaussian_denoiser, denoise, batch),
            fpf.cdeq_loss(key, gaussian_denoiser, denoise, batch, max_evals=4),
            fpf.flow_map_loss(key, lambda x, s, t, cond: jnp.sin(x), denoise, batch),
        )

    count = min(2, jax.local_device_count())
    keys, xs = jax.random.split(jax.random.key(0), count), jnp.stack([X, -X])[:count]
    mapped = jax.device_get(transform(jax.jit(everything))(keys, xs))
    alone = jax.jit(everything)(keys[-1], xs[-1])
    chex.assert_trees_all_close(jax.tree.map(lambda a: a[-1], mapped), alone, atol=1e-4, rtol=1e-3)


def test_chunked_readout_equals_the_whole_and_never_holds_it(monkeypatch):
    kernel = jax.random.normal(jax.random.key(1), (2, 50))
    tokens = jnp.arange(12).reshape(4, 3)

    def loss(x, chunked):
        logits = readout.Readout(x, kernel)
        return readout.cross_entropy(logits if chunked else logits.logits(), tokens).mean()

    monkeypatch.setattr(readout, "CHUNK_LOGITS", 200)
    both = [jax.value_and_grad(loss)(X, chunked) for chunked in (True, False)]
    chex.assert_trees_all_close(*both, atol=1e-5)
    program = str(jax.make_jaxpr(jax.grad(lambda x: loss(x, True)))(X))
    assert "[4,3,50]" not in program and "[3,4,50]" not in program
    chosen = readout.argmax(readout.Readout(X, kernel))
    np.testing.assert_array_equal(chosen, (X @ kernel).argmax(-1))


def test_importing_the_maths_loads_no_heavy_library():
    code = (
        "import sys, fixedpoint_flow as fpf; fpf.sample_flow, fpf.flow_map_loss, fpf.cdeq_loss;"
        "print([name for name in ('flax', 'orbax', 'transformers') if name in sys.modules])"
    )
    assert finish(spawn(program=("-c", code))).out.strip() == "[]"


@pytest.mark.parametrize("renoise", [0.0, 0.6, 1.0])
def test_renoising_a_flow_keeps_the_law_of_the_state_and_forgets_that_much_noise(renoise):
    """The data is the one point 3, so at t = 1/2 the state is 1.5 plus noise of deviation 1."""
    x0 = 2 * jax.random.normal(jax.random.key(1), (1, 20_000))
    flow = jax.random.key(0), lambda x, t, z, cond: jnp.full_like(x, 3.0), x0, fpf.time_grid(2)
    _, middle, end = fpf.sample_flow(*flow, noise_scale=2, renoise=renoise, record=jnp.ravel).trace
    found = middle.mean(), middle.std(), np.corrcoef(middle, x0[0])[0, 1]
    np.testing.assert_allclose(found, (1.5, 1, (1 - renoise**2) ** 0.5), atol=0.03)
    np.testing.assert_allclose(end, 3, atol=1e-5)


@pytest.mark.parametrize("size, dim, noise", [(31, 32, 1.0), (4000, 16, 1.0), (50257, 1280, 2.0)])
def test_unset_times_are_centred_where_a_state_carries_half_of_a_token(size, dim, noise):
    t = Flow(noise_scale=noise, time_loc=None).for_latents(size, dim).quantile(0.5)
    capacity = dim / 2 * np.log1p((t / (noise * (1 - t))) ** 2)
    assert capacity == pytest.approx(np.log(size) / 2, rel=0.02)
    assert Flow(time_loc=0.3).for_latents(size, dim).time_loc == 0.3
