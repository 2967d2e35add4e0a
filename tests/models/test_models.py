"""The options of a network that the paper does not have, and so no reference value covers."""

import os

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fixedpoint_flow.core.schedule import Flow
from fixedpoint_flow.models.elf import ELF, ElfModel
from fixedpoint_flow.networks import elf, gpt2, langflow, pretrained
from fixedpoint_flow.spaces.contextual import HiddenStates

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(1, 3, 4)
SMALL = {**elf.SIZES["XXS"], "latent_dim": 4, "vocab_size": 2, "bottleneck": 4}
two_time = jax.jit(ElfModel.two_time)


def random_model(flow=Flow(), **options):
    model = ELF.build(SMALL | options, {}).replace(flow=flow)
    random = np.random.RandomState(0)
    draw = lambda leaf: random.normal(0, 0.3, leaf.shape).astype(np.float32)  # noqa: E731
    return model.replace(params=jax.tree.map(draw, model.abstract_params()))


def test_broadcast_tells_the_two_times_apart_by_its_span_alone():
    model = random_model(broadcast=True)
    assert np.abs(two_time(model, X, 0.2, 0.7) - two_time(model, X, 0.7, 0.2)).max() > 0.01
    blind = model.replace(params={**model.params, "span": {"kernel": np.zeros((32, 32), "f4")}})
    np.testing.assert_allclose(
        two_time(blind, X, 0.2, 0.7), two_time(blind, X, 0.7, 0.2), atol=1e-5
    )


def test_warp_gives_the_network_each_times_quantile_level():
    plain, warped = random_model(), random_model(Flow(warp=True))
    s, t = warped.flow.quantile(jnp.array([0.25, 1.0]))
    np.testing.assert_allclose(two_time(warped, X, s, t), two_time(plain, X, 0.25, 1.0), atol=1e-4)


def test_the_nearest_row_with_a_prior_is_bayes_rule():
    table, prior, variance = np.stack([np.ones(4), -np.ones(4)]), np.array([0.9, 0.1]), 2.0
    network = elf.ELF(**SMALL, decoder="nearest", prior_weight=variance)
    model = ElfModel({"unembed_bias": np.log(prior)}, table, network, Flow(), ELF)
    joint = prior * np.exp(-((X[..., None, :] - table) ** 2).sum(-1) / (2 * variance))
    posterior = jax.nn.softmax(model.decode(jnp.asarray(X)) / variance)
    np.testing.assert_allclose(posterior, joint / joint.sum(-1, keepdims=True), atol=1e-5)


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("name", ["elf", "langflow"])
def test_remat_keeps_the_gradient_and_saves_memory(name):
    random, t = np.random.RandomState(0), np.full(8, 0.5, np.float32)
    x = random.normal(size=(8, 64, 8)).astype(np.float32)
    sizes = {"vocab_size": 2, "depth": 4, "width": 8, "heads": 2}
    network, inputs = {
        "elf": (elf.ELF(latent_dim=8, bottleneck=4, **sizes), (x, x, t, t, t, t)),
        "langflow": (langflow.LangFlow(**sizes), (x, x, t, t)),
    }[name]
    head = {"head": lambda *_: None} if name == "elf" else {}
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), *inputs, **head))
    weights = jax.tree.map(lambda a: random.normal(0, 0.3, a.shape).astype(np.float32), shapes)

    option = "xla_cpu_use_fusion_emitters"  # conftest.py turns it off where XLA has it.
    as_users_compile = {option: True} if option in os.environ.get("XLA_FLAGS", "") else {}

    def gradient(remat):
        def loss(weights):
            return jnp.mean(
                jax.tree.leaves(network.clone(remat=remat).apply(weights, *inputs, **head))[0] ** 2
            )

        program = jax.jit(jax.grad(loss)).lower(weights).compile(as_users_compile)
        return program(weights), program.memory_analysis().temp_size_in_bytes

    (plain, large), (recomputed, small) = gradient(False), gradient(True)
    chex.assert_trees_all_close(plain, recomputed, rtol=1e-4, atol=1e-6)
    assert small < 0.7 * large


def test_contextual_latents_count_through_the_runs_vocabulary():
    network, tokens = gpt2.GPT2(9, 4, depth=1, width=4, heads=1), np.array([[7, 2, 7]])
    model = pretrained.Pretrained(
        jax.jit(network.init)(jax.random.key(0), tokens)["params"], network
    )
    latents = HiddenStates(model, 1.0, 2.0, np.array([2, 7]))(np.array([[1, 0, 1]]))
    np.testing.assert_allclose(latents, (model.hidden(tokens) - 1) / 2, atol=1e-6)
