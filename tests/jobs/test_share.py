"""Sharing a run, and scoring the authors' weights."""

import json
import os
import shutil
import types

import chex
import jax
import pytest
from conftest import ROOT, cli, finish, spawn

import fixedpoint_flow as fpf
from fixedpoint_flow.reports import published, sharing
from fixedpoint_flow.runs import workdir
from fixedpoint_flow.scores.judge import DEFAULT
from fixedpoint_flow.spaces.base import PAPER_ENCODER
from fixedpoint_flow.studies import reproduce

REFERENCE = ROOT / "tests/reference"


def tokens(run):
    return fpf.generate(jax.random.key(0), fpf.load_run(run), 2).tolist()


@pytest.fixture
def shared(online, tmp_path):
    return cli("--mode=share", f"--run={online}", f"--output={tmp_path / 'shared'}").folder


def test_a_shared_run_is_small_and_writes_the_same(shared, online):
    kept = {
        "README.md",
        "constants.npz",
        "manifest.json",
        "results.json",
        "tokenizer.json",
        "weights",
    }
    assert {file.name for file in shared.iterdir()} == kept and tokens(shared) == tokens(online)
    card, run = (shared / "README.md").read_text(), fpf.load_run(online)
    assert (
        run.texts(tokens(online))[1] in card and "| bigram |" in card and "| online | 4 |" in card
    )
    assert "--config=online:smoke" in card and "| teacher |" not in card
    assert cli("--mode=share", f"--run={online}", f"--output={shared}").is_refusal("exists")


def test_a_rounded_run_is_smaller_and_near_and_claims_no_scores(shared, online, tmp_path):
    small = cli("--mode=share", f"--run={online}", f"--output={tmp_path / 's'}", "--rounded").folder
    exact, rounded = fpf.load_run(shared), fpf.load_run(small)
    chex.assert_trees_all_close(rounded.model.params, exact.model.params, rtol=2**-8)
    assert workdir.size_of(small / "weights") < 0.7 * workdir.size_of(shared / "weights")
    assert rounded.metadata.id != exact.metadata.id and not (small / "results.json").exists()


def test_a_shared_run_does_not_say_where_it_was_written(shared):
    stored = (file for file in (shared / "weights").rglob("*") if file.is_file())
    assert not [file for file in stored if str(shared.parent).encode() in file.read_bytes()]


def test_a_cards_values_stay_text():
    assert sharing._code("a`b\n<img src=x>") == "`` a`b <img src=x> ``"


@pytest.mark.slow
def test_a_run_opens_from_the_hubs_cache(shared, online, tmp_path):
    """As the client lays it out: a snapshot of links to blobs."""
    model, revision = tmp_path / "hub/models--someone--model", "1" * 40
    blobs = shutil.copytree(shared, model / "blobs")
    shutil.copytree(blobs, model / "snapshots" / revision, copy_function=os.symlink)
    (model / "refs").mkdir()
    (model / "refs/main").write_text(revision)
    before, offline = (
        sorted(model.rglob("*")),
        dict(HF_HUB_CACHE=str(model.parent), HF_HUB_OFFLINE="1"),
    )

    def job(*flags):
        return finish(spawn(*flags, **offline))

    lines = job("--mode=sample", "--run=hf:someone/model", "--num_samples=2").out.splitlines()
    assert [json.loads(line)["tokens"] for line in lines] == tokens(online)
    flags = "--mode=evaluate", f"--workdir={tmp_path}", "--source=markov", "--num_steps=1"
    assert "online" in job(*flags, f"--run=hf:someone/model@{revision}").out
    assert sorted(model.rglob("*")) == before
    assert job("--mode=sample", "--run=hf:someone/absent").is_refusal("cannot download", "absent")


@pytest.mark.slow
def test_small_checkpoints_are_scored_and_not_set_beside_table_1(tmp_path):
    files = dict(teacher="", elf_star="", offline=REFERENCE / "offline.ckpt")
    settings = {f"study.checkpoints.{kind}": file for kind, file in files.items()}
    settings |= {"study.length": 8, "eval.judge": DEFAULT, "eval.num_samples": 4}
    flags = (
        "--config=reproduce",
        f"--workdir={tmp_path}",
        *(f"--config.{k}={v}" for k, v in settings.items()),
    )
    pytest.importorskip("torch")
    outcome = cli(*flags)
    rows = json.loads((outcome.folder / "results.json").read_text())
    assert [(row["steps"], row["renoise"], row["protocol"]) for row in rows] == [
        (1, 1, "paper"),
        (2, 0.75, "paper"),
        (4, 1, "paper"),
    ]
    assert "differs from the paper in latents, length and judge" in outcome.out
    assert not any("published_gppl" in row for row in rows) and not (tmp_path / "data").exists()
    assert fpf.load_run(tmp_path / rows[0]["run"]).kind == "offline"
    assert cli(*flags, "--dry_run").out == "nothing to train\n"


def test_a_run_like_the_papers_is_set_beside_table_1(tmp_path, monkeypatch):
    run = fpf.import_checkpoint(REFERENCE / "offline.safetensors", kind="offline")
    run = run.amended(latents={"kind": "contextual", "encoder": PAPER_ENCODER})
    monkeypatch.setattr(reproduce, "_imported", lambda *_: run)
    evaluator = types.SimpleNamespace(
        scorer=types.SimpleNamespace(judge=types.SimpleNamespace(name=PAPER_ENCODER)),
        settings=types.SimpleNamespace(protocol="paper"),
        controls=[],
        judge_name=PAPER_ENCODER,
        measure=lambda name, run, num_steps: dict(
            model=name, steps=num_steps, gppl=100.0, entropy=5.0
        ),
    )
    files = {"offline": str(REFERENCE / "offline.safetensors")}
    settings = reproduce.Reproduce(name="reproduce", checkpoints=files, length=published.LENGTH)
    findings = reproduce.study(types.SimpleNamespace(workdir=tmp_path), evaluator, settings)
    assert [row["published_gppl"] for row in findings.rows] == [113.91, 93.66, 73.86]
    assert findings.summary[-1].endswith("100.0 / 5.00 here, and 73.9 / 5.35 in Table 1.")


@pytest.mark.slow
def test_the_smoke_preset_scores_a_toy_of_its_own(smoke):
    assert "our_online cannot be compared with Table 1" in smoke("reproduce").out


def test_the_version_is_the_citations():
    assert cli("--version").out == f"fixedpoint_flow {fpf.__version__}\n"
    assert f"version: {fpf.__version__}\n" in (ROOT / "CITATION.cff").read_text()
