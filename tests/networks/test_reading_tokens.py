"""A trunk that reads tokens through their embeddings."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fixedpoint_flow.core.readout import leading_token
from fixedpoint_flow.models.elf import ELF
from fixedpoint_flow.spaces.table import random_table

TABLE = random_table(12, 16)


def model_with(**fields):
    sizes = dict(latent_dim=16, vocab_size=12, depth=2, width=16, heads=2, bottleneck=8)
    network = sizes | dict(decoder="posterior", reads_evidence=True, positions=True) | fields
    model = ELF.build(network, {}, TABLE)
    fresh = jax.jit(model.fresh_params, static_argnums=1)(jax.random.key(0), 7)
    noise = optax.tree.random_like(jax.random.key(1), fresh)
    return model.replace(params=optax.tree.add_scale(fresh, 0.2, noise))


def test_the_leading_token_of_a_mixture_comes_with_its_share():
    table = 2 * np.eye(4, dtype="f")
    mixtures = np.array([[[0.1, 0.7, 0.2, 0], [0, 0, 0, 1], [0, 0, 0, 0]]], "f") @ table
    ids, shares = leading_token(mixtures, table)
    assert ids[0, :2].tolist() == [1, 3]
    np.testing.assert_allclose(shares[0, :, 0], [0.7, 1, 0], atol=1e-6)


@pytest.mark.parametrize("reads_tokens", [True, False])
def test_the_trunk_reads_the_embeddings_of_just_the_tokens_that_it_is_given(reads_tokens):
    model, ids = model_with(reads_tokens=reads_tokens), jnp.array([[3, 3, 5, 5, 5, 9, 9]])

    def output(params):
        return model.replace(params=params).trunk(model.embed(ids), None, 0.3, 0.3, None)[0].sum()

    gradient = jax.jit(jax.grad(output))(model.params)["embedding"]
    assert np.flatnonzero(np.abs(gradient).sum(axis=1)).tolist() == [3, 5, 9] * reads_tokens
