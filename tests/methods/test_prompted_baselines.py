"""Every baseline reads a prompt, and learns nothing from the positions that it gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ROOT

import fixedpoint_flow as fpf
from fixedpoint_flow.core import pinning
from fixedpoint_flow.methods.registry import METHODS

FOLDER, KEY = ROOT / "tests/reference/baselines", jax.random.key(0)
TOKENS = np.random.RandomState(0).randint(9, size=(4, 6))
KNOWN = np.tile([True, False, True, False, False, False], (4, 1))
FILES = {"di4c": ("mdlm_di4c", "duo_di4c"), "fmlm": ("flm", "fmlm", "dfm", "dfm_psd", "dfm_esd")}
OPTIONS = {"duo": {"progress": 0.9}, "sdtt": {"round_index": 8}, "dcd": {"round_index": 7}}
KINDS = ("autoregressive", "mdlm", "sdtt", "duo", "dcd", *FILES["di4c"], *FILES["fmlm"])


def model_for(kind):
    file = next((file for file, kinds in FILES.items() if kind in kinds), "teacher")
    read_as = {"teacher": "mdlm", "di4c": kind, "fmlm": "fmlm"}[file]
    model = fpf.import_checkpoint(FOLDER / f"{file}.safetensors", kind=read_as, length=6).model
    if kind in ("dfm_psd", "dfm_esd"):
        adapted = model.resized(weighted=True, plain_time=True)
        return adapted.replace(params=jax.jit(adapted.fresh_params)(KEY) | model.params)
    return model.resized(causal=kind == "autoregressive")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_reads_its_prompt_and_scores_only_the_rest(kind):
    model, options = model_for(kind), OPTIONS.get(kind, {"latents": 2} if "di4c" in kind else {})

    @jax.jit
    def loss(tokens, known):
        batch = {"tokens": tokens} | pinning.prompt_of(tokens, known)
        return METHODS[kind].loss(KEY, model, model, batch, **options)[0]

    other = np.where(KNOWN, (TOKENS + 1) % 9, TOKENS)
    assert METHODS[kind].pins and loss(TOKENS, KNOWN) != loss(other, KNOWN)
    assert loss(TOKENS, KNOWN) > 0 and loss(TOKENS, np.ones_like(KNOWN)) == pytest.approx(
        0, abs=1e-6
    )


def test_a_known_token_is_told_from_the_same_token_in_the_state():
    model, prompt = model_for("duo"), pinning.prompt_of(jnp.asarray(TOKENS), KNOWN)
    features = jax.jit(lambda y, prompt: model.classify(y, 0.5, prompt=prompt).features)
    np.testing.assert_array_equal(
        features(np.where(KNOWN, 0, TOKENS), prompt), features(TOKENS, prompt)
    )
    assert jnp.abs(features(TOKENS, prompt) - features(TOKENS, None)).max() > 0.01
    nothing = pinning.prompt_of(jnp.asarray(TOKENS), np.zeros_like(KNOWN))
    np.testing.assert_allclose(features(TOKENS, nothing), features(TOKENS, None), atol=1e-6)
