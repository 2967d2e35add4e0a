"""The baselines' losses and samplers against closed forms, for independent tokens of law π."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from fixedpoint_flow.core import discrete, gaussian_view, readout
from fixedpoint_flow.core.flow import per_row
from fixedpoint_flow.core.one_hot import sample_one_hot
from fixedpoint_flow.core.readout import Readout, categorical
from fixedpoint_flow.objectives import di4c, masked, one_hot, uniform

PI = np.array([0.5, 0.3, 0.15, 0.05], np.float32)
ENTROPY, V, KEY = float(special.entr(PI).sum()), len(PI), jax.random.key(0)
EYE = jnp.eye(V)
TOKENS = jax.random.choice(KEY, V, (4000, 64), p=PI)


def logits_of(values):
    return Readout(values, jnp.eye(values.shape[-1]))


def always(p):
    logits = jnp.log(jnp.maximum(jnp.asarray(p), 1e-30))
    return lambda y, *_: logits_of(jnp.broadcast_to(logits, (*y.shape[:2], len(p))))


def shares(tokens, size=V):
    return np.bincount(np.ravel(tokens), minlength=size) / np.size(tokens)


@pytest.mark.parametrize("p, expected", [(PI, ENTROPY), (np.full(V, 1 / V), np.log(V))])
def test_mdlms_expected_loss(p, expected):
    loss = jax.jit(
        lambda: masked.mdlm_loss(KEY, always([*p, 0]), discrete.Masking(V + 1), {"tokens": TOKENS})
    )
    assert loss()[0] == pytest.approx(0.999 * expected, rel=0.02)


def duo_terms(p, k, y, a):
    noisy = uniform.Noisy(y, y, a, -jnp.ones_like(a))
    return jax.jit(lambda: uniform.duo_terms(always(p), k, noisy))()


@pytest.mark.parametrize("p, expected", [(PI, ENTROPY), (np.full(V, 1 / V), np.log(V))])
def test_duos_loss_integrates_to_the_cross_entropy(p, expected):
    a = (jnp.arange(4000) + 0.5) / 4000
    k, y = (jnp.tile(ids.ravel(), (len(a), 1)) for ids in np.indices((V, V)))
    chance = PI[k] * (a[:, None] * (k == y) + (1 - a[:, None]) / V)
    terms = duo_terms(p, k, y, a)
    assert terms.min() >= 0 and (chance * terms).sum(1).mean() == pytest.approx(expected, rel=2e-3)


def test_duos_loss_is_zero_at_the_clean_token_and_its_step_is_then_bayes_rule():
    y, (n, m) = jnp.arange(V)[None], (0.7, 0.4)
    a, b = discrete.keep(n), discrete.keep(m)
    np.testing.assert_allclose(duo_terms(EYE[1], jnp.ones_like(y), y, a[None]), 0, atol=1e-6)
    joint = (a / b * EYE + (1 - a / b) / V) * (b * EYE[1] + (1 - b) / V)
    law = discrete.Uniform(V).transition(always(EYE[1])(y), y, n, m).probs()[0]
    np.testing.assert_allclose(law, joint / joint.sum(1, keepdims=True), atol=1e-6)


class TestSteps(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_step_sums_to_one_and_its_draws_follow_it(self):
        y = jnp.full((200, 200), V - 1)
        for process in (discrete.Masking(V), discrete.Uniform(V)):
            law = process.transition(always(PI)(y), y, 0.9, 0.5)
            np.testing.assert_allclose(law.probs().sum(-1), 1, atol=1e-6)
            drawn = self.variant(discrete.Transition.draw)(law, KEY)
            np.testing.assert_allclose(shares(drawn), law.probs()[0, 0], atol=0.01)


@pytest.mark.parametrize("process", [discrete.Masking(V + 1), discrete.Uniform(V + 1)])
def test_the_samplers_keep_the_law_of_independent_tokens(process):
    start = process.noise(jax.random.key(1), (200, 200))
    sample = discrete.sample_discrete(KEY, lambda _, y, c: always([*PI, 0])(y), process, start, 3)
    np.testing.assert_allclose(shares(sample.x, V + 1), [*PI, 0], atol=0.01)


@pytest.mark.slow
def test_a_draw_reaches_the_tail_that_float32_noise_cuts_off():
    size, gap, draws = 2**22, 19.5, 5000
    # With float32 noise, the tail could win only where the likeliest token's is below this.
    needed = -np.log(-np.log1p(-(2.0**-23))) - gap
    assert draws * np.exp(-np.exp(-needed)) < 1e-9
    logits = Readout(jnp.zeros((1, 1, 1)), jnp.zeros((1, size)), jnp.full(size, -gap).at[7].set(0))
    keys = jax.random.split(KEY, draws)
    drawn = jax.lax.map(lambda key: categorical(key, logits), keys, batch_size=500)
    expected = draws * size * np.exp(-gap)
    assert expected > 60 and abs((drawn != 7).sum() - expected) < 3.5 * np.sqrt(expected)


def test_the_keep_probability():
    keep, mu = gaussian_view.keep_probability, np.linspace(0, 4, 9)
    np.testing.assert_allclose(keep(mu, 2), 2 * special.ndtr(mu / 2**0.5) - 1, atol=1e-9)
    assert abs(keep(0.0, 50258)) < 1e-6
    assert gaussian_view.time_at(jnp.array(0.5), 50258) == pytest.approx(0.8087, abs=1e-4)
    for size in (50258, 25):
        level = gaussian_view.level(jnp.array([0.0, 1.0]), uniform.CURRICULUM_ENDS, size)
        np.testing.assert_allclose(
            [level.a, keep(level.mu, size)], [[0.9455, 0.0493]] * 2, atol=1e-4
        )


@pytest.mark.parametrize("size, mu", [(V, 1.0), (50258, 4.0)])
def test_a_race_has_the_law_of_the_argmax(size, mu):
    tokens = jnp.ones((400, 400), jnp.int32)
    won = gaussian_view.Race.draw(KEY, tokens, size).winner(tokens, jnp.array(mu))
    a = gaussian_view.keep_probability(mu, size)
    np.testing.assert_allclose(shares(won)[:V], (1 - a) / size + a * EYE[1], atol=0.005)


def test_with_no_step_a_student_that_is_its_teacher_has_no_loss():
    table, batch = jax.random.normal(KEY, (V + 1, V + 1)), {"tokens": TOKENS[:8]}

    def classify(y, c):
        return logits_of(table[jnp.roll(y, 1, axis=1)] * (1 + c[:, None, None]))

    for loss, process in [
        (masked.sdtt_loss, discrete.Masking),
        (uniform.dcd_loss, discrete.Uniform),
    ]:
        at = jax.jit(
            lambda d, f=loss, p=process: f(KEY, classify, classify, p(V + 1), batch, step=d)
        )
        assert abs(at(0.0)[0]) < 1e-6 < 0.01 < at(0.25)[0]


def test_the_correlation_is_zero_unless_latents_tie_positions_together():
    log_probs = -jax.random.exponential(KEY, (5, 3))
    for plain in (log_probs[:1], log_probs[:, :1], log_probs[:, :1].repeat(3, axis=1)):
        assert abs(di4c.correlation(plain)) < 1e-5
    both_or_neither = jnp.log(jnp.array([[1.0, 1e-30]] * 2))
    assert di4c.correlation(both_or_neither) == pytest.approx(-np.log(2))


def best_denoiser(x, s, t):
    s = per_row(s, x)
    return logits_of(jnp.log(PI) + s * x / (1 - s) ** 2)


def exact_jump(x, s, t, steps=32):
    """δ of the exact flow, by Runge-Kutta steps. It is the mean of D under the weight (1 - r)⁻²."""
    h = (t - s) / steps

    def rates(r, state):
        p, left = jax.nn.softmax(best_denoiser(state[0], r, r).logits()), per_row(1 - r, x)
        return jnp.stack([(p - state[0]) / left, p / left**2])

    def step(i, state):
        r, wide = s + i * h, per_row(h, x)
        k1 = rates(r, state)
        k2 = rates(r + h / 2, state + wide * k1 / 2)
        k3 = rates(r + h / 2, state + wide * k2 / 2)
        mean = (k1 + 2 * k2 + 2 * k3 + rates(r + h, state + wide * k3)) / 6
        return state + jnp.stack([wide * mean[0], mean[1]])

    return logits_of(jnp.log(jax.lax.fori_loop(0, steps, step, jnp.stack([x, 0 * x]))[1]))


def test_flms_best_denoiser_has_the_least_loss_and_flows_to_pi():
    def loss(gain):
        network = one_hot.Network(lambda x, s, t: best_denoiser(gain * x, s, t), EYE)
        return one_hot.flm_loss(KEY, network, {"tokens": TOKENS[:500]}, quantile=lambda p: 0.8 * p)[
            0
        ]

    assert np.argmin(jax.jit(jax.vmap(loss))(jnp.array([0.9, 1.0, 1.1]))) == 1
    noise = jax.random.split(KEY, (128, 100, 100))
    last = sample_one_hot(best_denoiser, EYE, noise, jnp.linspace(0, 1, 129))
    np.testing.assert_allclose(shares(readout.argmax(last)), PI, atol=0.015)


@pytest.mark.parametrize("target", [one_hot.semigroup, one_hot.eulerian])
def test_the_exact_flow_map_is_its_own_target(target):
    x, times = jax.random.normal(KEY, (2, 8, V)), jnp.array([[0.1, 0.3], [0.3, 0.4], [0.6, 0.5]])
    found = jax.jit(
        lambda: (t := target(one_hot.Network(exact_jump, EYE), x, *times)).probs(*t.inputs)
    )()
    exact = jax.nn.softmax(exact_jump(x, times[0], times[2]).logits())
    assert jnp.abs(exact - jax.nn.softmax(best_denoiser(x, times[0], None).logits())).max() > 0.05
    np.testing.assert_allclose(found, exact, atol=1e-4)


def test_a_steep_tail_cannot_take_over_the_eulerian_target():
    """The rare token's log-probability has a slope of 100 in s, so its bracket is negative."""

    def steep(x, s, t):
        return logits_of(jnp.log(jnp.array([1.0, 1e-4])) + per_row(100 * s, x) * jnp.arange(2.0))

    s, t = jnp.zeros(1), jnp.full(1, 0.5)
    target = one_hot.eulerian(one_hot.Network(steep, jnp.eye(2)), jnp.zeros((1, 1, 2)), s, s, t)
    assert target.probs(*target.inputs)[0, 0, 1] == pytest.approx(4e-4, rel=0.02)


def test_jumps_that_agree_get_no_more_than_their_first_weight():
    network = one_hot.Network(lambda x, s, t: always(PI)(x), EYE)

    def loss(omega):
        given = network, network, one_hot.semigroup, lambda s, t: omega, {"tokens": TOKENS[:4]}
        return one_hot.dfm_jump_loss(KEY, *given, quantile=lambda p: p)[0]

    assert jax.grad(loss)(0.0) == pytest.approx(0, abs=1e-4) and jax.grad(loss)(-1.0) < -1


def test_dfms_weight_scales_the_gradient_and_takes_none():
    q, values = jnp.asarray(PI)[None, None], jnp.zeros((1, 1, V))

    def loss(values):
        return one_hot.weighted_divergence(
            logits_of(values), one_hot.Target(lambda q: q, (q,)), 0.01
        ).sum()

    weight = (((1 / V - PI) ** 2).sum() + 0.01) ** -0.5
    assert loss(values) == pytest.approx(weight * (np.log(V) - ENTROPY), rel=1e-5)
    np.testing.assert_allclose(jax.grad(loss)(values), weight * (1 / V - q), rtol=1e-5)


def test_a_gradient_loses_only_the_part_that_opposes_the_first():
    first = {"a": jnp.array([2.0]), "b": jnp.array([0.0])}
    for along, total in [(-5.0, 2.0), (5.0, 7.0)]:
        found = one_hot.without_conflict(first, {"a": jnp.array([along]), "b": jnp.array([3.0])})
        chex.assert_trees_all_close(found, {"a": jnp.array([total]), "b": jnp.array([3.0])})
