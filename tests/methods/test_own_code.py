"""A user's method on tokens, with a critic and rounds: trained, resumed, and sampled alone."""

import json
import runpy
import shutil
import sys

import jax
import numpy as np
import pytest
from conftest import ROOT, cli, unfinish
from train_only import pipeline, train

import fixedpoint_flow as fpf
from fixedpoint_flow.methods import sources
from fixedpoint_flow.training.progress import read_metrics

TOY, KEY = ROOT / "tests" / "methods" / "toy.py", jax.random.key(0)


@pytest.fixture(scope="module")
def folder(once):
    return once("toy", lambda path: cli(f"--config={TOY}", f"--workdir={path}").folder)


@pytest.fixture(scope="module")
def runs(folder):
    stages = pipeline(str(TOY), folder.parent)
    return stages.run("counts"), stages.run("climbs"), stages.corpus


def test_a_model_of_tokens_learns_their_frequencies_and_samples_them(runs):
    counts, _, corpus = runs
    frequencies = corpus.train_counts[counts.constants["vocabulary"]].astype(float)
    frequencies /= frequencies.sum()
    np.testing.assert_allclose(jax.nn.softmax(counts.model.params["bias"]), frequencies, atol=0.01)
    drawn = counts.ids(fpf.generate(KEY, counts, 512)).ravel()
    found = np.bincount(drawn, minlength=len(frequencies)) / drawn.size
    np.testing.assert_allclose(found, frequencies, atol=0.02)


def test_each_round_takes_the_student_as_its_teacher(runs, folder):
    counts, climbs, _ = runs
    rise = climbs.model.params["bias"] - counts.model.params["bias"]
    np.testing.assert_allclose(rise, 3.0, atol=0.15)
    log = {line["step"]: line for line in read_metrics(folder)}
    assert [log[step]["round"] for step in (100, 110, 300)] == [0, 1, 2]
    assert log[10]["progress"] == pytest.approx(4.5 / 300)


def test_the_critic_has_a_head_start_and_a_loss_of_its_own(folder):
    log = read_metrics(folder)
    assert [line["rise"] for line in log[:2]] == [0, 0] and log[2]["rise"] > 0
    assert 0 < log[0]["gap"] < log[1]["gap"] and log[-1]["gap"] == pytest.approx(2.0, abs=0.05)
    assert log[-1]["critic_loss"] < log[0]["critic_loss"] / 100


@pytest.mark.cpu
def test_the_critic_and_the_rounds_teacher_resume_to_the_same_bits(folder, runs, tmp_path):
    copy = unfinish(shutil.copytree(folder, tmp_path / folder.name))
    shutil.rmtree(copy / "checkpoints" / "300")
    resumed = train(str(TOY), tmp_path, f"counts.run={runs[0].path}")
    assert resumed.path == copy and resumed.metadata.digest == runs[1].metadata.digest
    assert read_metrics(copy) == read_metrics(folder)


def test_the_stored_copy_gives_the_same_tokens_and_runs_only_if_trusted(folder, runs, monkeypatch):
    monkeypatch.delitem(sys.modules, "experiment_toy")
    alone = fpf.load_run(folder)
    assert "experiment_toy" not in sys.modules
    with pytest.raises(ValueError, match="pass toy.py"):
        alone.model.logits(np.zeros((1, 2), int), 0.0)
    trusted = fpf.load_run(folder, trust_code=True)
    for options in ({}, {"num_steps": 3, "heat": 0.5, "length": 8}):
        found, expected = (fpf.generate(KEY, run, 5, **options) for run in (trusted, runs[1]))
        np.testing.assert_array_equal(found, expected)


def test_the_samplers_options_are_flags(folder):
    sample = "--mode=sample", f"--run={folder}", "--trust_code"
    assert "--heat: Must be at least 0.001" in cli(*sample, "--help").out
    lines = cli(*sample, "--heat", "0.001").out.splitlines()
    assert len({token for line in lines for token in json.loads(line)["tokens"]}) <= 2
    assert cli(*sample, "--heat=0").is_refusal("heat must be at least 0.001")
    assert cli(*sample, "--churn=1").is_refusal("--churn does not apply", "heat")
    assert json.loads((folder / "results.json").read_text())[-1]["sampler"]["heat"] == 1


def test_evaluate_repeats_the_scores_without_the_file(folder, tmp_path):
    for name in (folder.name, "data"):
        shutil.copytree(folder.parent / name, tmp_path / name)
    assert cli("--mode=evaluate", f"--run={tmp_path / folder.name}", "--trust_code").status == 0
    before, after = (
        json.loads((run / "results.json").read_text())[-1]
        for run in (folder, tmp_path / folder.name)
    )
    assert before == after


def test_sampling_needs_the_file_or_its_copy(folder, tmp_path):
    sample = "--mode=sample", f"--run={folder}"
    assert cli(*sample).is_refusal("pass toy.py", "--trust_code")
    assert cli(*sample, "--config=online").is_refusal("was in toy.py")
    line = cli(*sample, "--num_steps=3", "--length=8", f"--config={TOY}").out.splitlines()[0]
    assert len(json.loads(line)["tokens"]) == 8
    bare = shutil.copytree(folder, tmp_path / "run", ignore=shutil.ignore_patterns("source"))
    assert cli("--mode=sample", f"--run={bare}", "--trust_code").is_refusal("pass toy.py")


def test_a_copy_of_the_file_finds_its_runs_and_an_edit_does_not(folder, tmp_path):
    copy = shutil.copy(TOY, tmp_path / "elsewhere.py")
    assert pipeline(str(copy), folder.parent).finished("climbs").path == folder
    copy.write_text(TOY.read_text().replace("100 *", "10 *"))
    edited = pipeline(str(copy), folder.parent)
    assert edited.finished("counts") and edited.finished("climbs") is None


def test_an_edited_sampler_is_scored_and_stored_again_without_training(folder, runs, tmp_path):
    for name in (runs[0].path.name, folder.name, "scores"):
        shutil.copytree(folder.parent / name, tmp_path / name)
    (file := tmp_path / "toy.py").write_text(
        TOY.read_text().replace("(ids, num_s", "(0 * ids, num_s")
    )
    outcome = cli(f"--config={file}", f"--workdir={tmp_path}")
    assert outcome.folder == tmp_path / folder.name and "training" not in outcome.err
    assert json.loads((outcome.folder / "results.json").read_text())[-1]["distinct"] == 1
    assert not fpf.generate(KEY, fpf.load_run(outcome.folder, trust_code=True), 2).any()


def test_a_functions_source_is_what_it_uses_of_its_file(tmp_path):
    used = [
        "import math",
        "A = 1",
        "B, C = A, 2",
        "D = {}",
        "D[0] = 3",
        "def f():\n    return B * math.e",
    ]
    unused = ["import os", "E = 4", "def g():\n    return E"]
    (file := tmp_path / "a.py").write_text(
        "\n".join(['"""About."""', *unused, *used, "h = lambda: 1"])
    )
    found = runpy.run_path(str(file))
    assert sources.source_of(found["f"]) == used
    assert sources.source_of(found["h"]) == [file.read_text()]


def test_a_dry_run_learns_the_options_from_the_method(folder):
    job = f"--config={TOY}", f"--workdir={folder.parent}", "--dry_run"
    plan = cli(*job, "--config.climbs.loss.kl_scale=0").out
    assert "climb(kl_scale=0, shift=1.0); and it trains a critic" in plan
    assert "heat=1.0" in plan and "at least" in plan
