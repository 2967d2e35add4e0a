"""Working from Python, and the notebook."""

import dataclasses
import json

import jax
import nbclient
import nbformat
import numpy as np
import pytest
from conftest import ROOT, cli

import fixedpoint_flow as fpf
from fixedpoint_flow import presets
from fixedpoint_flow.data import markov

STORED = ROOT / "tests/stored/release_1"


def test_score_gives_what_the_command_prints(tmp_path):
    texts, real = ["<|endoftext|>ba be bi do", "la le la"], ["ka ke ki", "ma mo me"]
    for name, lines in dict(a=texts, b=real).items():
        (tmp_path / f"{name}.txt").write_text("\n".join(lines))
    flags = f"--samples={tmp_path / 'a.txt'}", f"--reference={tmp_path / 'b.txt'}"
    printed = json.loads(cli("--mode=score", "--judge=markov", *flags).out)
    assert fpf.score(texts, judge="markov", reference=real) == printed


@pytest.mark.parametrize(
    "texts, options, cause",
    [
        ("ba be", {}, "list of texts"),
        ([[1, 2]], {}, "list of texts"),
        ([], {}, "nothing to score"),
        (["ba be"], {"protocol": "Paper"}, "protocol"),
    ],
)
def test_score_refuses(texts, options, cause):
    with pytest.raises(ValueError, match=cause):
        fpf.score(texts, judge="markov", **options)


def test_texts_come_back_from_their_latents(online):
    run, even, uneven = fpf.load_run(online), ["ba be bi", "do ka ro"], ["ba", "do ka ro", "mi"]
    np.testing.assert_array_equal(run.encode(even)[0], run.constants["table"][:3])
    assert run.encode(even).shape == (2, 3, 8) and run.decode(run.encode(even)) == even
    assert run.decode(run.encode(uneven)) == uneven
    for call, cause in [
        (lambda: run.encode("ba"), "list of texts"),
        (lambda: run.encode(["ba xx"]), "outside this run's vocabulary"),
        (lambda: run.decode(np.zeros((3, 8))), r"\[B, L, 8\]"),
        (lambda: run.decode(np.full((1, 3, 8), np.nan)), "finite"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


@pytest.mark.slow
def test_a_contextual_text_has_the_same_latents_beside_a_longer_one(monkeypatch):
    monkeypatch.chdir(STORED)
    run = fpf.load_run(json.loads((STORED / "runs.json").read_text())["contextual"]["folder"])
    np.testing.assert_allclose(
        run.encode(["ba be", "do ka ro mi"])[0], run.encode(["ba be"])[0], atol=1e-5
    )
    with pytest.raises(ValueError, match="at most 16"):
        run.encode(["ba " * 17])


def test_train_finds_the_command_lines_run(online, teacher):
    run = fpf.train("online:smoke", workdir=online.parent)
    assert run.path == online and len(repr(run).splitlines()) == 4 and teacher.name in repr(run)
    config = presets.experiment("smoke", presets.teacher)
    config.teacher.steps = 7
    assert fpf.train(config, {"teacher.steps": 500}, workdir=online.parent).path == teacher
    assert config.teacher.steps == 7
    with pytest.raises(ValueError, match="did you mean teacher.steps"):
        fpf.train(config, {"teacher.step": 5}, workdir=online.parent)


def entropies(run, option, values):
    samples = (fpf.generate(jax.random.key(0), run, 64, **{option: value}) for value in values)
    return [fpf.score(run.texts(rows), judge="markov")["entropy"] for rows in samples]


def test_the_noise_factor_moves_a_flows_entropy_both_ways(teacher):
    low, usual, high = entropies(fpf.load_run(teacher), "noise_factor", (0.4, 1, 2.5))
    assert low + 0.05 < usual < high - 0.05


def test_rarity_moves_a_flow_maps_entropy_both_ways(online):
    run = fpf.load_run(online)
    counts = np.bincount(run.ids(np.array(run.tokenizer.encode([next(markov.documents())])))[0])
    params = run.model.params | run.model.resized(decoder="nearest").params_from_counts(counts)
    model = run.model.resized(decoder="nearest", prior_weight=4.0).replace(params=params)
    low, usual, high = entropies(dataclasses.replace(run, model=model), "rarity", (0.1, 1, 16))
    assert low + 0.05 < usual < high - 0.05


@pytest.mark.slow
def test_the_notebook_goes_from_text_to_a_verdict(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples/compare.ipynb", as_version=4)
    settings, *_ = code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    settings.source += '\nPRESET, TEXT, JUDGE, STEPS = "smoke", "markov", "markov", 4'
    brief = 'settings = {"compute.watch.times": 0, "online.eval_steps": (1,), '
    code[1].source = code[1].source.replace("settings = {", brief).replace("(0, 1, 2)", "(0,)")
    nbclient.execute(notebook, cwd=str(tmp_path), kernel_name="python3")
    shown = json.dumps([cell.outputs for cell in code])
    assert "Against online (online.loss.max_evals=8), online (online.loss.max_evals=1) is" in shown
    assert len(list(tmp_path.glob("runs/compare-*/tables/table1.tex"))) == 1
