"""The controls of each head: what they do, and that a sampler's settings reach them."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ROOT
from train_only import pipeline

import fixedpoint_flow as fpf
from fixedpoint_flow.heads.posterior import classify
from fixedpoint_flow.models.elf import ELF
from fixedpoint_flow.runs.generation import sample_tokens
from fixedpoint_flow.spaces.table import random_table
from fixedpoint_flow.training import building

STORED = ROOT / "tests" / "stored" / "release_2"
KEY, TABLE = jax.random.key(0), jnp.asarray(random_table(5, 4))
X = np.random.RandomState(1).normal(size=(2, 6, 4)).astype(np.float32)


def random_elf(decoder):
    sizes = dict(latent_dim=4, vocab_size=5, depth=1, width=8, heads=2, bottleneck=4)
    model, random = ELF.build(sizes | {"decoder": decoder}, {}, TABLE), np.random.RandomState(0)
    params = jax.tree.map(lambda a: random.normal(0, 0.5, a.shape), model.abstract_params())
    return model.replace(params=jax.tree.map(np.float32, params))


def test_a_temperature_divides_the_networks_part_of_the_posteriors_logits():
    model = random_elf("posterior")
    logits = jax.jit(lambda value: classify(model, X, 0.3, X, {"temperature": value}).logits())
    rest = logits(1e9)
    assert np.abs(logits(1.0) - rest).mean() > 0.1
    np.testing.assert_allclose(logits(0.5) - rest, 2 * (logits(1.0) - rest), atol=1e-4)


@pytest.mark.parametrize("decoder", ["nearest", "tied"])
def test_each_doubling_of_rarity_takes_the_prior_off_a_decoders_logits_once(decoder):
    model = random_elf(decoder)
    logits = jax.jit(lambda value: model.decode(X, {"rarity": value}))
    np.testing.assert_allclose(
        logits(1.0) - logits(4.0) - 2 * model.params["unembed_bias"], 0, atol=1e-4
    )


def spell_controls(key, model, length, cond, *, num_steps=1):
    """Writes the values of two controls as ids, with 0 for one that `cond` lacks."""
    values = [cond.get(name, jnp.zeros(1))[0] for name in ("frequency_penalty", "prompt_guidance")]
    ids = jnp.zeros(length, int).at[-2:].set(jnp.stack(values).astype(int))
    return fpf.Sample(model.embed(ids[None]), num_steps)


@pytest.mark.parametrize(
    "given, in_cond, passes",
    [({}, [0, 0], 4), ({"frequency_penalty": 3}, [3, 0], 4), ({"prompt_guidance": 2}, [0, 2], 8)],
)
def test_a_teachers_costly_controls_are_in_cond_only_when_they_are_set(given, in_cond, passes):
    student = json.loads((STORED / "runs.json").read_text())["pairs"]["folder"]
    taught_by = json.loads((STORED / student / "manifest.json").read_text())["teacher"]["id"]
    run = fpf.load_run(STORED / taught_by).with_sampler(fpf.Sampler(spell_controls))
    tokens, counted = sample_tokens(KEY, run, 1, prompt="ba", num_steps=4, **given)
    assert (run.ids(tokens)[0, -2:].tolist(), counted[0]) == (in_cond, passes)


def test_only_a_teacher_trains_without_its_prompt_and_only_a_students_teacher_is_guided():
    experiment = pipeline("pairs:smoke", "unused").experiment
    teacher, student = (building.abstract(experiment, name, 25)[1] for name in experiment.order)
    assert (teacher.prompter.drop, student.prompter.drop) == (0.1, 0.0)
    assert student.teacher.conditioned(None) == {"prompt_guidance": 2.0}
    assert student.student.conditioned(None) is None


class Scale(nn.Module):
    @nn.compact
    def __call__(self, x, z, s, t, cond):
        return self.param("factor", nn.initializers.ones, ()) * x


def test_no_gradient_flows_from_one_draft_to_the_next():
    model = fpf.Family("scale", Scale).build({}, {}, TABLE)

    def drafts(factor):
        return fpf.write_drafts(KEY, model.replace(params={"factor": factor}), {"x1": X}).x1

    found, slope = jax.jit(lambda: jax.jvp(drafts, (2.0,), (1.0,)))()
    np.testing.assert_allclose(slope, found / 2, rtol=1e-5)
