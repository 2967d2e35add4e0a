"""The posterior head, against the unigram model's exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fixedpoint_flow.core import readout
from fixedpoint_flow.core.pinning import pin, prompt_of
from fixedpoint_flow.core.times import logit_normal
from fixedpoint_flow.heads.posterior import classify
from fixedpoint_flow.models.elf import ELF
from fixedpoint_flow.objectives.flow_map import token_flow_map_loss
from fixedpoint_flow.spaces.table import random_table

TABLE, COUNTS, SIGMA = jnp.asarray(random_table(5, 4)), np.array([49, 29, 9, 5, 3]), 1.5
X = jax.random.normal(jax.random.key(1), (2, 6, 4))


@pytest.fixture(scope="module")
def model():
    sizes = dict(latent_dim=4, vocab_size=5, depth=1, width=8, heads=2, bottleneck=4)
    bare = ELF.build(sizes | dict(decoder="posterior", window=1), {"noise_scale": SIGMA}, TABLE)
    params = jax.jit(bare.fresh_params)(jax.random.key(0))
    return bare.replace(params=params | bare.params_from_counts(COUNTS))


@pytest.mark.parametrize("rarity, power", [(1.0, 1.0), (16.0, 0.5)])
def test_untrained_it_is_the_bayes_denoiser_of_the_unigram_model(rarity, power, model):
    distances = ((X[..., None, :] - 0.6 * TABLE) ** 2).sum(-1)
    exact = jax.nn.softmax(power * np.log(COUNTS + 1) - distances / (2 * (0.4 * SIGMA) ** 2))
    found = jax.jit(model.denoise)(X, 0.6, X, {"rarity": rarity, "temperature": 0.5})
    np.testing.assert_allclose(found, exact @ TABLE, atol=1e-4)


@pytest.mark.parametrize("penalty", [0.7, 500.0])
def test_a_frequency_penalty_counts_the_other_positions_but_not_a_prompt(penalty, model):
    known = jnp.arange(6) < jnp.array([[0], [2]])
    cond = prompt_of(TABLE[jnp.zeros((2, 6), int)], known)
    logits = np.asarray(classify(model, X, 0.3, X, cond).logits())
    others = (1 - np.eye(6)) * ~known[:, None, :]
    exact = jax.nn.softmax(logits - penalty * others @ jax.nn.softmax(logits)) @ TABLE
    found = jax.jit(model.with_controls(frequency_penalty=penalty).denoise)(X, 0.3, X, cond)
    np.testing.assert_allclose(found, pin(exact, cond), atol=1e-4)


def test_a_draft_is_rows_of_the_table_and_has_the_gradient_of_the_mean_row(model):
    draft, tangent = jax.jit(lambda x: jax.jvp(lambda x: model.draft(x, 0.3, X), (x,), (x,)))(X)
    np.testing.assert_array_equal(draft, TABLE[model.likeliest(draft)])

    def mean_row(x):
        """Bayes' rule at t = 0.3, with an untrained head's further pull over a span of 0.7."""
        evidence = 0.3 / (0.7 * SIGMA) ** 2 + 0.7 * 0.3 / SIGMA
        return jax.nn.softmax(np.log(COUNTS + 1) + evidence * x @ TABLE.T) @ TABLE

    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(tangent, jax.jvp(mean_row, (X,), (X,))[1], atol=1e-4)


def test_a_shortlist_changes_a_drafts_gradient_and_not_its_tokens(model):
    def drafted(size):
        listed = model.resized(shortlist=size)
        draft = listed.head.drafter(listed, jax.random.key(0))
        return jax.jvp(lambda x: draft(x, 0.3, X, None)[0], (X,), (X,))

    (whole, slope), (few, rough) = (jax.jit(drafted, static_argnums=0)(size) for size in (0, 1))
    np.testing.assert_array_equal(few, whole)
    assert 0.7 < np.corrcoef(slope.ravel(), rough.ravel())[0, 1] < 1


@pytest.mark.parametrize("chunk", [2**25, 10])
def test_the_cross_entropy_against_a_mixture(chunk, monkeypatch):
    monkeypatch.setattr(readout, "CHUNK_LOGITS", chunk)
    own, a, b = (readout.Readout(scale * X, TABLE.T) for scale in (1.0, 2.0, -1.0))
    w = jnp.array([0.25, 1.0])
    p, q = (jax.nn.softmax(part.logits()) for part in (a, b))
    target = w[:, None, None] * p + (1 - w[:, None, None]) * q
    exact = -(target * jax.nn.log_softmax(own.logits())).sum(-1)
    found = readout.mixture_cross_entropy(own, [(w, a), (1 - w, b)])
    np.testing.assert_allclose(found, exact, atol=1e-4)


def test_the_flow_map_loss_is_stationary_where_the_student_is_its_teacher():
    def constant(logits):
        return lambda x, *_: readout.Readout(0 * x[..., :1] + 1, logits[None])

    def loss(logits):
        networks = constant(logits), constant(jnp.log(COUNTS / COUNTS.sum())), TABLE
        flow = dict(noise_scale=1.0, quantile=logit_normal(), max_evals=2)
        return token_flow_map_loss(jax.random.key(0), *networks, {"x1": X}, **flow)[0]

    gradient = jax.jit(jax.grad(loss))
    np.testing.assert_allclose(gradient(jnp.log(COUNTS)), 0, atol=1e-5)
    np.testing.assert_allclose(gradient(jnp.zeros(5)), 0.2 - COUNTS / COUNTS.sum(), atol=1e-5)


def test_a_trunk_that_reads_evidence_sees_no_noise_at_the_start_and_keeps_bayes_rule(model):
    reading = model.resized(reads_evidence=True).replace(params=model.params)
    np.testing.assert_allclose(reading.denoise(X, 0.6, X), model.denoise(X, 0.6, X), atol=1e-5)
    trained = reading.replace(params=jax.tree.map(lambda a: a + 0.1, model.params))
    cond = prompt_of(TABLE[jnp.zeros((2, 6), int)], jnp.eye(2, 6, dtype=bool))
    at_start = [trained.denoise(x, 0.0, X, cond) for x in (X, -X)]
    np.testing.assert_allclose(*at_start, atol=1e-6)
    assert not np.allclose(trained.denoise(X, 0.0, X)[:, 2:], at_start[0][:, 2:], atol=1e-6)
