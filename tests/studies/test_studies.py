"""Every study in the smoke preset, sweeps, and the report."""

import functools
import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import STORED_RUNS, UNMATCHED, as_flags

from fixedpoint_flow.reports import report
from fixedpoint_flow.reports.findings import Findings, Passage, score_table
from fixedpoint_flow.studies import convergence

pytestmark = pytest.mark.draws


@pytest.fixture
def on_both_flows(smoke, trained):
    """Runs a study of the shared teacher and the shared LangFlow."""
    return functools.partial(smoke, reusing=[trained("langflow")])


def results(outcome):
    page = (outcome.folder / "report.html").read_text()
    assert len(list((outcome.folder / "figures").glob("*.png"))) == page.count("<img") > 1
    assert re.search(r'class="found">\w', page) and (outcome.folder / "tables/table1.tex").is_file()
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    return json.loads((outcome.folder / "results.json").read_text())


def where(rows, **wanted):
    return [row for row in rows if wanted.items() <= row.items()]


@pytest.mark.slow
def test_convergence(on_both_flows):
    rows = results(on_both_flows("convergence", "--config.study.times=(0.0,0.5)"))
    for model in ("teacher", "langflow"):
        damped = where(rows, model=model, solver="damped")
        assert len(damped) == 200 and damped[-1]["median_residual"] < damped[0]["residual"] / 100
        assert where(rows, model=model, t=0.5)[0]["contraction"] > 0


def test_the_contraction_factor_of_a_linear_map():
    matrix = jnp.array([[0.5, 2.0], [0.0, 0.1]])
    found = convergence.contraction(lambda z: z @ matrix, jnp.zeros((1, 2)))
    np.testing.assert_allclose(found["contraction"], np.linalg.norm(matrix, 2), rtol=1e-3)
    np.testing.assert_allclose(found["spectral_radius"], 0.5, rtol=1e-2)


@pytest.mark.slow
def test_refinement(on_both_flows):
    rows = results(on_both_flows("refinement", UNMATCHED, "--config.study.iterations=(1,3)"))
    assert [row["passes"] for row in where(rows, model="teacher")] == [33, 97]
    assert [row["passes"] for row in where(rows, model="langflow")] == [8, 24]


@pytest.mark.slow
def test_with_many_iterations_the_start_matters_less(on_both_flows):
    outcome = on_both_flows("warm_start", UNMATCHED)
    rows = [row | {"row": i} for i, row in enumerate(results(outcome))]
    lines = (outcome.folder / "samples.jsonl").read_text().splitlines()
    samples = [json.loads(line) for line in lines]

    def differing(iterations):
        warm, cold = (
            " ".join(sample["text"] for sample in where(samples, row=row["row"])).split()
            for row in where(rows, model="teacher", guidance=1.0, iterations=iterations)
        )
        return sum(a != b for a, b in zip(warm, cold, strict=True))

    assert differing(100) < differing(1) / 2


@pytest.mark.slow
def test_trajectory(on_both_flows):
    outcome = on_both_flows("trajectory")
    changed = [row["changed"] for row in where(results(outcome), model="teacher")]
    assert changed[0] is None and changed[1] > changed[-1]
    assert "<mark>" in (outcome.folder / "report.html").read_text()


@pytest.mark.slow
def test_frontier(on_stored):
    rows = results(on_stored("frontier", ["offline", "online"], "--config.study.map_steps=(1,)"))[
        4:
    ]
    assert {row["model"] for row in rows} == {"teacher", "elf_star", "offline", "online"}
    assert all(row["seconds"] > 0 and row["entropy"] > 0 for row in rows)


@pytest.mark.slow
def test_teacher_iterations(on_stored):
    flags = as_flags("study.iterations=(8,)", "online.eval_steps=(1,)", "offline.eval_steps=(1,)")
    outcome = on_stored("teacher_iterations", ["offline", "online"], *flags)
    rows = results(outcome)
    assert where(rows, model="online", teacher_calls=8)[0]["run"] == STORED_RUNS["online"]["folder"]
    assert where(rows, model="offline")[0]["train_seconds"] > 0

    def manifest(run):
        return json.loads((outcome.folder.parent / run / "manifest.json").read_text())

    ablation = manifest(where(rows, model="our_ablation")[0]["run"])
    assert ablation["config"]["online"]["loss"]["max_evals"] == 1
    assert manifest(ablation["teacher"]["id"])["config"]["teacher"]["loss"]["self_cond_share"] == 0


@pytest.mark.slow
def test_claims(smoke, teacher):
    pairs = '--config.study.pairs=(("elf_32","elf_4"),)', "--config.study.seeds=(0,1)"
    *scores, pair = results(smoke("claims", f"--config.teacher.run={teacher}", *pairs))[4:]
    assert scores[0]["seeds"] == 1, "a given run is the same under every seed"
    assert pair["ratio"] == pytest.approx(scores[0]["sol"] / scores[1]["sol"])
    assert pair["ratio_interval"][0] < pair["ratio"] < pair["ratio_interval"][1]
    assert smoke("claims", '--config.study.pairs=(("elf_32","gpt"),)').is_refusal("name two of")


@pytest.mark.slow
def test_scaling_on_a_shortlist(smoke):
    flags = '--config.study.models=("autoregressive",)', "--config.study.shares=(0.05,0.5)"
    flags += ("--config.autoregressive.network.shortlist=8",)
    short, long = where(results(smoke("scaling", *flags)), model="autoregressive")
    assert long["petaflops"] == pytest.approx(10 * short["petaflops"])
    assert long["perplexity"] < min(short["perplexity"], 5)


@pytest.mark.slow
def test_oracle(smoke):
    rows = results(smoke("oracle", UNMATCHED))
    data, exact = where(rows, model="data")[0], where(rows, model="oracle", steps=32)[0]
    assert exact["nll"] == pytest.approx(data["nll"], abs=0.15)
    last = where(rows, measure="iterates", t=0.5)[-1]
    assert last["residual"] < 0.01 < last["to_bayes"]
    assert len(where(rows, measure="jumps")) == 6


@pytest.mark.slow
def test_a_sweep_shares_its_teacher_and_ends_in_one_table(on_stored):
    axes = "--sweep=online.loss.max_evals=1,8", "--sweep=online.sample.guidance=1,3"
    brief = as_flags("teacher.eval_steps=(1,)", "online.eval_steps=(1,2)")
    outcome = on_stored("online", ["online"], *axes, *brief)
    rows = where(results(outcome), model="online")
    assert len(rows) == 8 and len({row["run"] for row in rows}) == 2
    assert "training teacher" not in outcome.err and outcome.out.count("Judged by") == 1


def test_samples_stay_text_in_the_report(tmp_path):
    text = "<script>alert(1)</script> & <b>"
    row = {"model": text, "steps": 1, "gppl": 2.0, "entropy": 1.0, "texts": [text]}
    tables, passages = [score_table(text, [row])], [Passage(text, [(text, True)])]
    report.write(Findings(text, [row], tables, [], [], passages=passages), tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;alert(1)&lt;/script&gt; &amp;" in page
