"""Release 1's runs, settings and run ids, as `pins.py` stored them. Never rewrite them."""

import inspect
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
from fixedpoint_flow import configs, presets
from fixedpoint_flow.config import overrides
from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.studies import catalogue
from fixedpoint_flow.training.progress import read_metrics

STORED = ROOT / "tests" / "stored" / "release_1"
PROGRAMS = STORED / "programs"
RUNS, EXPERIMENTS, SOURCES = (
    json.loads((STORED / f"{name}.json").read_text()) for name in ("runs", "experiments", "sources")
)
RETUNED = {"paper": {"compute.accumulate": 1, "compute.remat": False}}
"""For a preset, the settings that differ from release 1 on purpose, with today's values."""

ADDED = {"data.separator": "", "data.end_token": "", "eval.match_entropy": True}
ADDED |= {f"compute.watch.{k}": v for k, v in dict(times=10, samples=4, scored=0, wandb="").items()}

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
    return train(f"{RUNS[name]['experiment']}:smoke", ".", *RUNS[name]["settings"])


@pytest.mark.parametrize("name", RUNS)
def test_a_run_generates_the_same_tokens(name):
    assert_computes(fpf.load_run(STORED / RUNS[name]["folder"]), RUNS[name], 1e-5)


def test_the_same_commands_find_the_finished_runs(workdir):
    for name in set(pins.TRAINED) - {"unfinished"}:
        stages = pipeline(f"{RUNS[name]['experiment']}:smoke", ".", *RUNS[name]["settings"])
        assert (
            stages.obtain(stages.experiment.order[-1], train=False).path.name
            == RUNS[name]["folder"]
        )


@pytest.mark.slow
def test_an_unfinished_run_resumes_to_the_same_end(workdir):
    assert_computes(again("unfinished"), RUNS["unfinished"]["finished"], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(pins.TRAINED) - {"unfinished"}))
def test_training_again_gives_the_same_run(name, workdir):
    folder = RUNS[name]["folder"]
    shutil.rmtree(workdir / folder)
    run = again(name)
    assert run.path.name == folder
    for now, then in zip(read_metrics(run.path), read_metrics(STORED / folder), strict=True):
        # On another CPU, release 1 itself is 1% off in this norm and 2e-3 in the values below.
        assert now.pop("grad_norm") == pytest.approx(then.pop("grad_norm"), rel=0.03)
        assert {key: now[key] for key in then} == pytest.approx(then, rel=1e-3, abs=1e-7)
    assert_computes(run, RUNS[name], 1e-2)


@pytest.mark.parametrize("folder", [ROOT, PROGRAMS], ids=["today", "unedited"])
@pytest.mark.parametrize("config", EXPERIMENTS)
def test_settings_and_run_ids(config, folder):
    name, preset = config.split(":")
    file = f"{folder}/experiments/{name}.py:{preset}"
    then = dict(configs.flatten(EXPERIMENTS[config]["settings"]))
    flags = pins.CHANGED.get(config, ())
    now = dict(configs.flatten(as_json(overrides.load(file, [f"--config.{f}" for f in flags]))))
    then |= {key: 1.0 for key in now if key.endswith(".sample.noise_factor")}
    then |= {key: 0 for key in now if key.endswith((".network.window", ".network.shortlist"))}
    now = {key: value for key, value in now.items() if ".epoch" not in key}
    then |= {key: None for key, v in then.items() if key.endswith("_two_steps") and v == 0}
    assert now == then | ADDED | RETUNED.get(preset, {})
    assert pins.run_ids(file, *flags) == EXPERIMENTS[config]["ids"]
    assert catalogue.needs(pipeline(file, "unused").experiment)


def test_every_name_and_argument_is_still_there():
    run = fpf.load_run(STORED / RUNS["langflow"]["folder"])
    owners = {"fpf": fpf, "presets": presets, "run": run, "model": run.model}
    for name, arguments in json.loads((STORED / "names.json").read_text()).items():
        owner, attribute = name.split(".")
        found = getattr(owners[owner], attribute)
        if arguments:
            today = [[p.name, p.kind.name] for p in inspect.signature(found).parameters.values()]
            assert [argument for argument in today if argument in arguments] == arguments, name


def test_the_examples_run_unedited(teacher, monkeypatch):
    assert runpy.run_path(str(PROGRAMS / "examples/own_denoiser.py"))["solver_error"] < 1e-5
    monkeypatch.setattr(sys, "argv", ["own_solver.py", str(teacher)])
    assert runpy.run_path(str(PROGRAMS / "examples/own_solver.py"))["tokens"].shape == (2, 16)
    assert (PROGRAMS / "examples/own_loss.py").read_text() == (
        ROOT / "examples/own_loss.py"
    ).read_text()


@pytest.mark.slow
def test_the_named_sources_give_the_same_tokens(tmp_path):
    assert pins.pin_sources(tmp_path / "runs") == SOURCES
