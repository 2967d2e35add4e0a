"""The files in `examples/`, run as a user would."""

import json
import runpy
import shutil
import sys

import jax
import pytest
from conftest import ROOT, UNMATCHED, as_flags, finish, spawn

import fixedpoint_flow as fpf
from fixedpoint_flow.training.progress import read_metrics

EXAMPLES = ROOT / "examples"


def test_own_denoiser():
    results = runpy.run_path(str(EXAMPLES / "own_denoiser.py"))
    assert results["solver_error"] < 1e-5
    assert results["flow_error"] < 0.02


def test_own_solver(teacher, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["own_solver.py", str(teacher)])
    results = runpy.run_path(str(EXAMPLES / "own_solver.py"))
    assert 1 < results["calls"]["heavy ball"] < 100
    assert results["tokens"].shape == (2, 16)


@pytest.mark.draws
@pytest.mark.slow
def test_forming(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["forming.py", str(tmp_path / "forming.png")])
    noise, *_, before, last = runpy.run_path(str(EXAMPLES / "forming.py"))["rows"]
    assert sum(map(str.__eq__, before, last)) > sum(map(str.__eq__, noise, last))
    assert (tmp_path / "forming.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, stages, options",
    [
        ("own_network", ("teacher", "student"), {"renoise": 0.5}),
        ("own_method", ("consistency",), {"noise": 0.8}),
    ],
)
def test_a_copy_learns_and_its_run_samples_without_it(name, stages, options, smoke, tmp_path):
    copy = shutil.copy(EXAMPLES / f"{name}.py", tmp_path / f"{name}.py")
    folder = smoke(
        copy, UNMATCHED, *as_flags(*(f"{stage}.eval_steps=(4,)" for stage in stages))
    ).folder
    best = {row["model"]: row["gppl"] for row in json.loads((folder / "results.json").read_text())}
    assert list(best.values())[-1] < best["unigram"] / 2
    key, options = jax.random.key(0), {"num_steps": 3, "guidance": 2.0, **options}
    expected = fpf.generate(key, fpf.load_run(folder, config=copy), 8, **options)
    copy.unlink()
    flags = (f"--{flag}={value}" for flag, value in options.items())
    lines = finish(
        spawn("--mode=sample", f"--run={folder}", "--trust_code", *flags)
    ).out.splitlines()
    assert [json.loads(line)["tokens"] for line in lines] == expected.tolist()


@pytest.mark.slow
def test_own_loss(smoke, teacher):
    outcome = smoke(EXAMPLES / "own_loss.py", UNMATCHED, "--config.mine.eval_steps=(1,)")
    assert f"{teacher.name} is already trained" in outcome.err
    log = read_metrics(outcome.folder)
    assert log[-1]["scale"] < log[0]["scale"]
