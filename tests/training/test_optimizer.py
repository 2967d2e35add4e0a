"""Muon, Adam, the learning rate and the average of the parameters."""

import dataclasses

import chex
import jax
import numpy as np
import optax
import pytest
from conftest import BIGRAM

import fixedpoint_flow as fpf
from fixedpoint_flow import configs, presets
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.runs import checkpoints
from fixedpoint_flow.training import optimizer


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_muon_orthogonalises_and_scales_each_matrix(dtype):
    changes = {"warmup_share": 0.0, "muon_rate": 1.0}
    stage = Stage.parse("teacher", presets.teacher("paper").to_dict() | changes)
    random = np.random.RandomState(0)
    gradients = {
        "wide": {"kernel": random.normal(size=(8, 32)), "bias": random.normal(size=32)},
        "decoder": {"kernel": random.normal(size=(8, 32))},
    }
    gradients = optax.tree.cast(jax.tree.map(jax.numpy.asarray, gradients), "float32")
    rule = optimizer.make_optimizer(stage, devices.make_mesh(), dtype)
    update, _ = jax.jit(rule.update)(gradients, rule.init(gradients), gradients)
    for name, scale in [("wide", 2), ("decoder", 1)]:
        singular = np.linalg.svd(update[name]["kernel"], compute_uv=False) / scale
        assert singular.min() > 0.65 and singular.max() < 1.2
    adam = -stage.adam_rate * np.sign(gradients["wide"]["bias"])
    np.testing.assert_allclose(update["wide"]["bias"], adam, rtol=1e-3)


@pytest.mark.cpu
@pytest.mark.parametrize("smallest", [1.0, 1e-3, 1e-8])
def test_newton_schulz_on_gram_matrices_is_optax_s(smallest):
    matrices = []
    for shape in [(32, 160), (160, 32), (32, 32)]:
        u, _, v = np.linalg.svd(np.random.RandomState(0).normal(size=shape), full_matrices=False)
        matrices.append((u * np.geomspace(1, smallest, 32) @ v).astype(np.float32))
    muon = optax.contrib.scale_by_muon(beta=0.0, nesterov=False)
    expected = [jax.jit(muon.update)(matrix, muon.init(matrix))[0] for matrix in matrices]
    mesh = devices.make_mesh()
    together = devices.on_each(
        lambda given: optimizer.by_gram(given, mesh), mesh, devices.WHOLE, results=devices.WHOLE
    )
    for found, wanted in zip(jax.jit(together)(matrices), expected, strict=True):
        assert np.linalg.norm(found - wanted) < 1e-3 * np.linalg.norm(wanted)


def test_the_rate_rises_holds_and_falls():
    changes = {"steps": 100, "warmup_share": 0.1, "decay_share": 0.5}
    stage = Stage.parse("teacher", presets.teacher("smoke").to_dict() | changes)
    steps = np.array([0, 5, 10, 50, 75, 100])
    for updates in (1, 3):
        rates = optimizer.schedule(stage, 2.0, updates)(steps * updates)
        np.testing.assert_allclose(rates, [0, 1, 2, 2, 1, 0], atol=1e-6)


def test_ema_warmup_holds_the_decay_down_until_it_reaches_ema():
    stage = Stage.parse("mdlm", presets.mdlm("paper").to_dict() | {"ema": 0.9})
    steps = np.array([0, 2, 8, 79, 80, 1000])
    expected = [1 / 10, 3 / 12, 9 / 18, 80 / 89, 0.9, 0.9]
    np.testing.assert_allclose(optimizer.ema_decay(stage, steps), expected, rtol=1e-6)
    assert optimizer.ema_decay(dataclasses.replace(stage, ema_warmup=False), 0) == 0.9


@pytest.mark.slow
@pytest.mark.parametrize("warmup, decay", [(True, 3 / 12), (False, 0.9)])
def test_the_third_update_averages_with_its_own_decay(warmup, decay, tmp_path):
    config = configs.read(str(BIGRAM))
    config.teacher.update(steps=3, ema=0.9, ema_warmup=warmup, decay_share=0.0)
    saved = (
        fpf.train(config, {"compute.checkpoint_every": 1}, workdir=tmp_path).path / "checkpoints"
    )
    before, after, state = (
        checkpoints.load_weights(saved / part, None) for part in ("2/ema", "3/ema", "3/state")
    )
    expected = jax.tree.map(lambda a, b: decay * a + (1 - decay) * b, before, state["params"])
    chex.assert_trees_all_close(after, expected, atol=1e-6)
    assert optax.tree.norm(optax.tree.sub(after, before)) > 0.01
