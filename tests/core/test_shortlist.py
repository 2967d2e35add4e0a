"""The softmax over a sample of the vocabulary, against the whole one."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fixedpoint_flow.core.readout import Readout, cross_entropy
from fixedpoint_flow.core.shortlist import draw_shortlist

SIZE, LISTED = 200, 40
PRIOR = jax.nn.log_softmax(-jnp.log(jnp.arange(1.0, SIZE + 1)))
KEYS = jax.random.split(jax.random.key(0), 4000)


class TestColumns(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_each_token_of_the_rows_is_listed_once(self):
        tokens = jnp.array([[0, 199, 199], [150, 0, 7]])
        columns = self.variant(lambda key: draw_shortlist(key, PRIOR, LISTED).including(tokens))(
            KEYS[0]
        )
        live = np.asarray(columns.ids[columns.bias > -1])
        np.testing.assert_array_equal(columns.ids[columns.places], tokens)
        assert len(live) == len(set(live)) >= LISTED and (columns.bias[columns.places] > -1).all()


@pytest.mark.parametrize("size", [0, SIZE, SIZE + 1])
def test_no_list_is_drawn_where_it_would_be_the_whole_vocabulary(size):
    assert draw_shortlist(KEYS[0], PRIOR, size) is None


def test_a_sum_over_the_list_is_unbiased():
    values = jax.random.uniform(KEYS[1], (SIZE,))

    def estimate(key):
        columns = draw_shortlist(key, PRIOR, LISTED).beside(jnp.array([[3, 150, 199]]))
        return jnp.sum(values[columns.ids] * jnp.exp(columns.bias))

    np.testing.assert_allclose(jax.jit(jax.vmap(estimate))(KEYS).mean(), values.sum(), rtol=0.01)


@pytest.mark.slow
def test_the_cross_entropy_is_stationary_at_the_true_law_only_with_the_correction():
    def gradient(key, corrected):
        tokens = jax.random.categorical(key, PRIOR, shape=(1, 16))
        columns = draw_shortlist(key, PRIOR, LISTED).including(tokens)
        bias = jnp.where(corrected, columns.bias, jnp.minimum(columns.bias, 0))

        def loss(logits):
            listed = columns._replace(bias=bias).of(Readout(jnp.ones((1, 16, 1)), logits[None]))
            return cross_entropy(listed, columns.places).mean()

        return jax.grad(loss)(PRIOR)[LISTED:].sum()

    on_rare_tokens = jax.jit(jax.vmap(gradient, (0, None)))
    assert abs(on_rare_tokens(KEYS, True).mean()) < 0.01 < 0.1 < -on_rare_tokens(KEYS, False).mean()
