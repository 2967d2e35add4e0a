"""The stage after FMLM*."""

import json
import shutil

import chex
import pytest
from conftest import STORED_ONLINE, cli, unfinish
from train_only import pipeline, train

import fixedpoint_flow as fpf
from fixedpoint_flow.training import inputs, trainer
from fixedpoint_flow.training.progress import read_metrics

SETTINGS = "compute.checkpoint_every=190", "compute.watch.times=0"


@pytest.mark.slow
def test_the_chain_writes_far_better_than_a_unigram_at_the_datas_entropy(prompted):
    rows = {
        (r["model"], r["steps"]): r for r in json.loads((prompted / "results.json").read_text())
    }
    for steps in (1, 2, 4):
        row = rows["prompted", steps]
        assert row["matched"] and row["passes"] == steps
        assert row["matched_gppl"] < rows["unigram", None]["matched_gppl"] / 4


@pytest.mark.slow
def test_resuming_restores_the_critic_and_changes_no_bit(prompted, tmp_path):
    workdir = shutil.copytree(prompted.parent, tmp_path / "runs")
    shutil.rmtree(unfinish(workdir / prompted.name) / "checkpoints/200")
    resumed = train("prompted:smoke", workdir, *SETTINGS)
    assert resumed.path.name == prompted.name
    assert resumed.metadata.digest == fpf.load_run(prompted).metadata.digest


@pytest.mark.slow
def test_it_starts_as_the_flow_map_and_learns_from_the_teacher(prompted, monkeypatch):
    def stop(job, *_):
        raise StopIteration(job)

    monkeypatch.setattr(trainer, "train", stop)
    stages = pipeline("prompted:smoke", prompted.parent, "prompted.steps=99")
    with pytest.raises(StopIteration) as stopped:
        stages.run("prompted")
    job = stopped.value.value
    assert job.teacher.path == stages.run("teacher").path
    chex.assert_trees_all_equal(
        inputs.first_params(job.stage, job.run, job.parent, job.init, None),
        stages.run("online").model.params,
    )


@pytest.mark.slow
def test_it_follows_the_papers_networks_too(online, teacher, tmp_path):
    given = f"teacher.run={teacher}", f"online.run={online}"
    run = train("matching:smoke", tmp_path, *given, "compute.watch.times=0")
    first, *_, last = read_metrics(run.path)
    assert last["dmd"] < first["dmd"]
    assert run.metadata.teacher["id"] == online.name and run.model.head.decoder_passes == 1


def test_a_parent_without_its_teacher_is_refused(tmp_path):
    job = "--config=matching:smoke", f"--workdir={tmp_path}"
    assert cli(*job, "--config.matching.parent=teacher").is_refusal("must be a student")
    outcome = cli(*job, f"--config.online.run={STORED_ONLINE}")
    assert outcome.status == 1 and "give it as teacher.run" in outcome.err
    assert not list(tmp_path.glob("teacher-*"))
