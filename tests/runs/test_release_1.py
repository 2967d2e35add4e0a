"""Release 1's runs, settings and programs, as `pins.py` stored them. Never rewrite them."""

import json
import runpy
import shutil
import sys

import numpy as np
import pins
import pytest
from conftest import ROOT
from train_only import pipeline, train

import fixedpoint_flow as fpf
from fixedpoint_flow.config import overrides
from fixedpoint_flow.training.progress import read_metrics

STORED = ROOT / "tests" / "stored" / "release_1"
PROGRAMS = STORED / "programs"
RUNS, EXPERIMENTS, SOURCES = (
    json.loads((STORED / f"{name}.json").read_text()) for name in ("runs", "experiments", "sources")
)

UNWATCHED = "compute.watch.times=0"

pytestmark = pytest.mark.cpu


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "runs"))
    return tmp_path / "runs"


def assert_computes(run, expected, tolerance):
    found = pins.outputs(run)
    assert found["tokens"] == expected["tokens"]
    np.testing.assert_allclose(found["values"], expected["values"], atol=tolerance)


def again(name):
    return train(f"{RUNS[name]['experiment']}:smoke", ".", *RUNS[name]["settings"], UNWATCHED)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_generates_the_same_tokens(name):
    assert_computes(fpf.load_run(STORED / RUNS[name]["folder"]), RUNS[name], 1e-5)


def test_the_same_commands_find_the_finished_runs(workdir):
    for name in set(pins.TRAINED) - {"unfinished"}:
        stages = pipeline(f"{RUNS[name]['experiment']}:smoke", ".", *RUNS[name]["settings"])
        assert stages.finished(stages.experiment.order[-1]).path.name == RUNS[name]["folder"]


@pytest.mark.slow
def test_an_unfinished_run_resumes_to_the_same_end(workdir):
    assert_computes(again("unfinished"), RUNS["unfinished"]["finished"], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(pins.TRAINED) - {"unfinished"}))
def test_training_again_gives_the_same_run(name, workdir):
    folder = RUNS[name]["folder"]
    shutil.rmtree(workdir / folder)
    run = again(name)
    for now, then in zip(read_metrics(run.path), read_metrics(STORED / folder), strict=True):
        # On another CPU, release 1 itself is 1% off in this norm and 2e-3 in the values below.
        assert now.pop("grad_norm") == pytest.approx(then.pop("grad_norm"), rel=0.03)
        assert {key: now[key] for key in then} == pytest.approx(then, rel=1e-3, abs=1e-7)
    assert_computes(run, RUNS[name], 1e-2)


def test_its_experiment_files_still_give_todays_settings():
    for config in EXPERIMENTS:
        name, preset = config.split(":")
        if config != "online_fast:quick":  # CHANGELOG.md says how this preset has changed.
            then = overrides.load(f"{PROGRAMS}/experiments/{name}.py:{preset}")
            now = overrides.load(config)
            for stage in then["stages"]:
                then[stage].pop("epoch_limit", None), now[stage].pop("epoch_limit", None)
            assert then == now, config


def test_the_examples_run_unedited(teacher, monkeypatch):
    assert runpy.run_path(str(PROGRAMS / "examples/own_denoiser.py"))["solver_error"] < 1e-5
    monkeypatch.setattr(sys, "argv", ["own_solver.py", str(teacher)])
    assert runpy.run_path(str(PROGRAMS / "examples/own_solver.py"))["tokens"].shape == (2, 16)


@pytest.mark.slow
def test_the_example_of_a_loss_trains_unedited(workdir):
    settings = [setting.replace("online.", "mine.") for setting in RUNS["online"]["settings"]]
    run = train(f"{PROGRAMS}/examples/own_loss.py:smoke", ".", *settings, UNWATCHED)
    line = read_metrics(run.path)[0]
    assert run.metadata.teacher["id"] == RUNS["teacher"]["folder"]
    own = line["diagonal"] + line["semigroup"] + 0.1 * line["scale"]
    assert line["loss"] == pytest.approx(0.9 * own + 0.1 * line["decoder"], rel=1e-5)


@pytest.mark.slow
def test_the_named_sources_give_the_same_tokens(tmp_path):
    assert pins.pin_sources(tmp_path / "runs") == SOURCES
