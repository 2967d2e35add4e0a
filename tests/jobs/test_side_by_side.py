"""The points of a sweep, in processes of their own."""

import json
import os
import signal

import pytest
from conftest import BIGRAM, UNWATCHED, cli, finish, spawn, wait_for

from fixedpoint_flow.hardware import memory
from fixedpoint_flow.jobs import side_by_side
from fixedpoint_flow.runs import checkpoints
from fixedpoint_flow.training.progress import read_metrics

pytestmark = [
    pytest.mark.slow,
    pytest.mark.cpu,
    pytest.mark.skipif(
        not hasattr(os, "sched_setaffinity") or memory.count_cores() < 2,
        reason="it needs two cores that can be pinned",
    ),
]
JOB = f"--config={BIGRAM}", UNWATCHED, "--sweep=seed=0,1"


@pytest.fixture(autouse=True)
def _little_memory_is_enough(monkeypatch):
    monkeypatch.setattr(side_by_side, "_BYTES_BESIDE_TRAINING", 1e8)


def manifests(workdir):
    return {
        f.parent.name: json.loads(f.read_text()) for f in workdir.glob("teacher-*/manifest.json")
    }


def test_points_get_their_own_cores_and_the_results_of_points_in_turn(tmp_path):
    together = cli(*JOB, f"--workdir={tmp_path}/together")
    in_turn = cli(*JOB, f"--workdir={tmp_path}/in_turn", "--side_by_side=1")
    assert "training teacher" not in together.err and "beside" not in in_turn.err
    apart, alone = manifests(together.folder.parent), manifests(in_turn.folder.parent)
    assert len(apart) == 2 and apart.keys() == alone.keys()
    assert sum(run["hardware"]["cores"] for run in apart.values()) == memory.count_cores()
    for name in apart:
        found, expected = (read_metrics(o.folder.parent / name) for o in (together, in_turn))
        assert found[-1]["loss"] == pytest.approx(expected[-1]["loss"], rel=1e-3)


def test_points_go_in_turn_where_two_would_not_fit_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(side_by_side, "_BYTES_BESIDE_TRAINING", 0.6 * memory.most_bytes(swap=False))
    outcome = cli(*JOB, "--config.teacher.steps=2", f"--workdir={tmp_path}")
    assert outcome.err.count("training teacher") == 2 and "beside" not in outcome.err


def test_a_point_that_fails_is_named_and_the_other_is_kept(tmp_path):
    rates = "--sweep=teacher.adam_rate=0.1,1e9"
    outcome = cli(f"--config={BIGRAM}", UNWATCHED, rates, f"--workdir={tmp_path}")
    assert outcome.status == 1 and "failed at teacher.adam_rate=1e9, for" in outcome.err
    assert sorted(bool(run["digest"]) for run in manifests(tmp_path).values()) == [False, True]


def test_a_signal_makes_every_point_save_and_stop(tmp_path):
    process = spawn(*JOB, "--config.teacher.steps=1000000", f"--workdir={tmp_path}")
    wait_for(lambda: sum(bool(read_metrics(f)) for f in tmp_path.glob("teacher-*")) == 2, process)
    process.send_signal(signal.SIGTERM)
    outcome = finish(process)
    assert outcome.status == 128 + signal.SIGTERM and outcome.err.count("saved at step") == 2
    assert all(checkpoints.saved_steps(folder) for folder in tmp_path.glob("teacher-*"))


def test_the_flag_needs_a_sweep():
    assert cli(f"--config={BIGRAM}", "--side_by_side=2").is_refusal("--sweep")
