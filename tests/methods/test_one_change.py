"""The baseline with one change: any stage takes another loss or sampler, and inherits the rest."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ROOT, cli

import fixedpoint_flow as fpf
from fixedpoint_flow import configs, presets
from fixedpoint_flow.config.stage import Stage

STORED = ROOT / "tests" / "stored" / "release_2"
MATCHING = json.loads((STORED / "runs.json").read_text())["matching"]
SAMPLER_EXAMPLE = ROOT / "examples" / "own_sampler.py"


def loss(key, student, teacher, batch, *, weight=0.5, **options):
    return 0.0, {}


def narrow_loss(key, student, teacher, batch, *, max_evals=99, weight=0.5):
    return 0.0, {}


def one_word(key, model, length, cond, *, num_steps=7, word=3):
    return fpf.Sample(model.embed(jnp.full((1, length), word)), num_steps)


ONE_WORD = fpf.Sampler(one_word)


def differences(stage, baseline):
    ours, theirs = (dict(configs.flatten(section.to_dict())) for section in (stage, baseline))
    return {k: ours.get(k) for k in ours.keys() | theirs.keys() if ours.get(k) != theirs.get(k)}


@pytest.mark.parametrize("preset", ["smoke", "paper"])
@pytest.mark.parametrize("kind", fpf.METHODS)
def test_every_stage_takes_another_loss_or_sampler_and_nothing_else_changes(kind, preset):
    build = getattr(presets, kind)
    with_loss, with_sampler = build(preset, objective=loss), build(preset, sampler=ONE_WORD)
    assert differences(with_loss, build(preset)) == {"objective": loss, "loss.weight": 0.5}
    assert differences(with_sampler, build(preset)) == {"sampler": ONE_WORD, "sample.word": 3}
    assert Stage.parse(kind, with_loss.to_dict()).loss_function is loss
    assert Stage.parse(kind, with_sampler.to_dict()).sampler is ONE_WORD


def test_a_loss_inherits_the_options_that_it_names():
    stage = presets.online("quick", objective=narrow_loss)
    assert stage.loss.to_dict() == {"max_evals": 8, "weight": 0.5}


def test_a_changed_stage_keeps_its_tuning_and_leaves_the_original_alone():
    tuned = configs.read("matching:quick").matching
    mine = presets.changed(tuned, objective=loss, steps=7)
    assert differences(mine, tuned) == {"objective": loss, "loss.weight": 0.5, "steps": 7}
    assert mine.loss.temperature == 0.85 and (tuned.objective, tuned.steps) == ("dmd", 600)


def test_a_method_made_from_one_of_ours_keeps_its_recipe():
    mine = dataclasses.replace(fpf.METHODS["matching"], kind="mine", loss=loss)
    found = differences(presets.stage("quick", mine), presets.matching("quick"))
    assert found == {"kind": "mine", "method": mine, "objective": "loss", "loss.weight": 0.5}


def test_a_bare_function_is_refused_as_a_sampler():
    with pytest.raises(ValueError, match=r"fpf.Sampler\(function\)"):
        presets.online("smoke", sampler=one_word)


def test_a_run_samples_with_another_sampler():
    run = fpf.load_run(STORED / MATCHING["folder"])
    tokens = fpf.generate(jax.random.key(0), run.with_sampler(ONE_WORD), 2, word=5)
    np.testing.assert_array_equal(tokens, np.full((2, 8), run.constants["vocabulary"][5]))
    with pytest.raises(ValueError, match="word does not apply"):
        fpf.generate(jax.random.key(0), run, 2, word=5)


@pytest.mark.slow
def test_the_example_of_a_sampler_trains_nothing_and_leaves_the_baseline_alone(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/release_1", tmp_path / "runs"))
    record = json.loads((tmp_path / "runs/runs.json").read_text())["online"]
    before = {file: file.read_bytes() for file in tmp_path.rglob("manifest.json")}
    settings = [*record["settings"], "online.sample.power=3.0", "eval.match_entropy=False"]
    settings += ["teacher.eval_steps=(1,)", "online.eval_steps=(2,)"]
    config = f"--config={SAMPLER_EXAMPLE}:smoke"
    folder = cli(config, "--workdir=.", *(f"--config.{setting}" for setting in settings)).folder
    row = json.loads((folder / "results.json").read_text())[-1]
    assert folder.name.startswith("scores-") and (row["run"], row["power"]) == (record["folder"], 3)
    assert {file: file.read_bytes() for file in tmp_path.rglob("manifest.json")} == before

    def tokens(*flags):
        outcome = cli("--mode=sample", f"--run={record['folder']}", "--num_steps=2", *flags)
        return [json.loads(line)["tokens"] for line in outcome.out.splitlines()]

    assert len(tokens(config, "--power=3")) == 8 and not tokens("--power=3")
    shared = cli("--mode=share", f"--run={record['folder']}", config, "--output=shared")
    assert shared.is_refusal("its method's sampler")


@pytest.mark.slow
def test_the_example_of_a_matching_loss_adds_its_term_to_the_baselines():
    mine = Stage.parse("mine", configs.read(f"{ROOT}/examples/own_matching_loss.py").mine.to_dict())
    model, key = fpf.load_run(STORED / MATCHING["folder"]).model, jax.random.key(0)
    batch = model.batch(jnp.arange(32).reshape(4, 8) % 24)

    @jax.jit
    def losses(model):
        options = {name: value for name, value in mine.loss.items() if name != "weight"}
        given = dict(critic=model, **options)
        dmd = fpf.METHODS["matching"].loss
        baseline = dmd(jax.random.split(key)[0], model, model, batch, **given)
        return mine.loss_function(key, model, model, batch, weight=2.0, **given), baseline[0]

    (total, metrics), baseline = losses(model)
    assert mine.loss["temperature"] == 0.85 and metrics["gap"] > 0
    np.testing.assert_allclose(total, baseline + 2 * metrics["gap"], rtol=1e-5)
