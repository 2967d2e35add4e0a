"""What a run shows while it trains."""

import dataclasses
import json

import numpy as np
import pytest
from conftest import BIGRAM, ROOT, UNMATCHED, cli, finish, spawn
from train_only import pipeline, train

import fixedpoint_flow as fpf
from fixedpoint_flow.data import markov
from fixedpoint_flow.training import watching
from fixedpoint_flow.training.dashboards import Dashboards
from fixedpoint_flow.training.progress import read_metrics

TOY, COUNTS = ROOT / "tests/methods/toy.py", "stages=('counts',)"


def test_a_run_logs_its_held_out_loss_and_samples(teacher, online):
    lines = [line for line in read_metrics(teacher) if "held_out_loss" in line]
    assert [line["step"] for line in lines] == list(range(50, 501, 50))
    assert lines[-1]["held_out_loss"] < lines[0]["held_out_loss"]
    assert len(lines[-1]["samples"]) == 4 and set(lines[-1]["samples"][0].split()) <= {
        *markov.WORDS
    }
    (events,) = (file.read_bytes() for file in (teacher / "events").iterdir())
    assert b"held_out_loss" in events and lines[-1]["samples"][0].encode() in events
    assert not any(watching.overfitting(read_metrics(run)) for run in (teacher, online))


@pytest.mark.slow
def test_watching_changes_no_weight_and_no_id_and_reads_the_held_out_text(tmp_path):
    plain = train(str(TOY), tmp_path / "a", COUNTS, "compute.watch.times=0")
    stages = pipeline(
        str(TOY), tmp_path / "b", COUNTS, "compute.watch.times=1", "compute.watch.scored=8"
    )
    watched = stages.run("counts")
    assert (plain.path.name, plain.metadata.digest) == (watched.path.name, watched.metadata.digest)
    for before, after in zip(*map(read_metrics, (plain.path, watched.path)), strict=True):
        assert before.items() <= after.items() and "held_out_loss" not in before
    logits, rows = np.asarray(watched.model.params["bias"]), stages.corpus.held_out["validation"]
    held_out = rows.read(np.linspace(0, rows.count - 1, 2 * 32).astype(int))
    exact = np.log(np.exp(logits).sum()) - logits[held_out].mean()
    assert after["held_out_loss"] == pytest.approx(exact, rel=1e-5)
    assert after["gppl"] > 20 and after["entropy"] > 2


@pytest.mark.parametrize(
    "held_out, trained, sign",
    [
        ([2.0, 1.0, 0.9], [2.0, 1.0, 0.85], ""),
        ([2.0, 1.0, 1.1], [2.0, 1.0, 0.95], "risen from 1 at step 1 to 1.1"),
        ([2.0, 1.0, 0.9], [2.0, 0.9, 0.5], "is 0.9, while"),
        ([2.0, 1.0, 1.04], [2.0, 1.0, 0.99], ""),
        ([1.0, 2.0, 3.0], [1.0, 2.0, 3.0], ""),
        ([4.0, 2.0, 1.8], [2.0, 1.0, 0.9], ""),
    ],
)
def test_the_signs_of_overfitting(held_out, trained, sign):
    pairs = enumerate(zip(held_out, trained, strict=True))
    found = watching.overfitting(
        [dict(step=i, held_out_loss=a, train_loss=b, gap_error=0.02) for i, (a, b) in pairs]
    )
    assert sign in found and bool(found) == bool(sign)


@pytest.mark.slow
def test_a_run_on_too_little_text_says_that_it_overfits(tmp_path):
    markov.tokenizer().save(tmp_path / "words")
    (text := tmp_path / "a.txt").write_text(" ".join(next(markov.documents()).split()[:160]))
    data = f"--config.data.source={text}", f"--config.data.tokenizer={tmp_path / 'words'}"
    watched = "--config.compute.watch.times=10"
    outcome = cli(f"--config={BIGRAM}", f"--workdir={tmp_path}", *data, watched, UNMATCHED)
    assert "is overfitting" in outcome.err and "is overfitting" in outcome.out
    assert "is overfitting" in (outcome.folder / "report.html").read_text()
    assert "overfits" in cli("--mode=list", f"--workdir={tmp_path}").out


@pytest.mark.slow
def test_weights_and_biases_offline(tmp_path):
    pytest.importorskip("wandb")
    folders = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    offline = dict(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", **folders)
    settings = TOY, tmp_path, COUNTS, "compute.watch.wandb=mine"
    folder = finish(spawn(*settings, program=["tests/train_only.py"], **offline)).folder
    (logged,) = folder.glob(f"wandb/offline-run-*/run-{folder.name}-*.wandb")
    last = read_metrics(folder)[-1]
    assert b"held_out_loss" in logged.read_bytes()
    assert str(last["held_out_loss"])[:8].encode() in logged.read_bytes()
    tables = [json.loads(file.read_text())["data"] for file in logged.parent.rglob("*.table.json")]
    assert [[text] for text in last["samples"]] in tables


def test_a_resumed_run_keeps_its_wandb_id_and_a_retrained_one_does_not(tmp_path, monkeypatch):
    wandb, ids = pytest.importorskip("wandb"), []
    monkeypatch.setattr(wandb, "init", lambda id, **_: ids.append(id))
    run = dataclasses.replace(fpf.load_run("sotu"), path=tmp_path)
    for step in (0, 50, 0):
        Dashboards(run, step, "mine").close()
    assert ids[0] == ids[1] != ids[2]
