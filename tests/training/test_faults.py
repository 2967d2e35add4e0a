"""Runs that are killed, damaged, starved of disk or started twice."""

import gc
import random
import shutil
import signal
import time

import bigram
import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import (
    BIGRAM,
    RELEASE_1,
    STORED_ONLINE,
    STORED_RUNS,
    STORED_TEACHER,
    as_flags,
    cli,
    finish,
    spawn,
    unfinish,
    wait_for,
)
from train_only import pipeline, train

import fixedpoint_flow as fpf
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.data import markov
from fixedpoint_flow.runs import checkpoints
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.training.pipeline import Pipeline
from fixedpoint_flow.training.progress import read_metrics

STEPS = 200
SETTINGS = (f"teacher.steps={STEPS}", "compute.checkpoint_every=25", "compute.watch.times=4")
CONFIG = str(BIGRAM)
FLAGS = (f"--config={CONFIG}", *as_flags(*SETTINGS, "eval.match_entropy=False"))

pytestmark = [pytest.mark.cpu, pytest.mark.slow]


@pytest.fixture(scope="module")
def undisturbed(once):
    return fpf.load_run(once("undisturbed", lambda path: train(CONFIG, path, *SETTINGS).path))


def unfinished(run, workdir):
    return unfinish(shutil.copytree(run.path, workdir / run.path.name))


@pytest.fixture
def damage():
    """Truncates the largest file in a folder."""

    def truncate(folder):
        files = (file for file in folder.rglob("*") if file.is_file())
        largest = max(files, key=lambda file: file.stat().st_size)
        largest.write_bytes(largest.read_bytes()[:100])

    yield truncate
    # Orbax's failed reads log a traceback when they are collected. Should that happen inside a
    # later test's `ast.parse`, Python 3.11 raises a SystemError.
    gc.collect()


def start(workdir):
    return spawn(*FLAGS, f"--workdir={workdir}", JAX_NUM_CPU_DEVICES="2")


def assert_same(folder, run):
    assert fpf.load_run(folder).manifest["digest"] == run.manifest["digest"]
    assert (folder / "metrics.jsonl").read_bytes() == (run.path / "metrics.jsonl").read_bytes()


def test_kills_change_no_bit(undisturbed, tmp_path):
    folder, moments = tmp_path / undisturbed.path.name, random.Random(0)
    for mid_save in (False, True, False):
        process, known = start(tmp_path), checkpoints.saved_steps(folder)
        wait_for(lambda known=known: checkpoints.saved_steps(folder) > known, process)
        if mid_save:
            wait_for(lambda: list(folder.glob("checkpoints/*tmp*")), process)
        else:
            time.sleep(moments.uniform(0, 0.05))
        process.kill()
        finish(process)
    outcome = cli(*FLAGS, f"--workdir={tmp_path}")
    assert "resuming" in outcome.err
    assert_same(outcome.folder, undisturbed)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(number, undisturbed, tmp_path):
    folder, process = tmp_path / undisturbed.path.name, start(tmp_path)
    wait_for(lambda: read_metrics(folder), process)
    process.send_signal(number)
    outcome, (step, *_) = finish(process), checkpoints.saved_steps(folder)
    assert outcome.status == 128 + number and f"saved at step {step};" in outcome.err
    assert fpf.load_run(folder).manifest["step"] == step < STEPS
    assert_same(train(CONFIG, tmp_path, *SETTINGS).path, undisturbed)


def test_a_signal_during_the_last_save_stops_the_job_too(undisturbed, tmp_path, monkeypatch):
    shutil.rmtree(unfinished(undisturbed, tmp_path) / "checkpoints" / str(STEPS))
    save = checkpoints.Checkpoints.save

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGTERM)
        save(*arguments)

    monkeypatch.setattr(checkpoints.Checkpoints, "save", interrupted)
    outcome = cli(*FLAGS, f"--workdir={tmp_path}")
    assert outcome.status == 128 + signal.SIGTERM and f"saved at step {STEPS};" in outcome.err
    assert_same(train(CONFIG, tmp_path, *SETTINGS).path, undisturbed)


def test_a_damaged_checkpoint_falls_back_and_says_so(undisturbed, damage, tmp_path):
    damage(unfinished(undisturbed, tmp_path) / "checkpoints" / str(STEPS))
    outcome = cli(*FLAGS, f"--workdir={tmp_path}")
    assert f"checkpoint {STEPS} is damaged" in outcome.err
    assert f"at step {STEPS - 25}" in outcome.err
    assert_same(outcome.folder, undisturbed)


def test_with_every_checkpoint_damaged_it_does_not_start_again(undisturbed, damage, tmp_path):
    for checkpoint in (unfinished(undisturbed, tmp_path) / "checkpoints").iterdir():
        damage(checkpoint)
    with pytest.raises(UserError, match="every checkpoint .* is damaged"):
        train(CONFIG, tmp_path, *SETTINGS)


def test_a_save_that_finds_no_room_loses_no_checkpoint(undisturbed, tmp_path):
    folder = unfinished(undisturbed, tmp_path)
    shutil.rmtree(folder / "checkpoints" / str(STEPS))
    shutil.copytree(undisturbed.path.parent / "data", tmp_path / "data")
    cramped = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000));"
        "runpy.run_module('fixedpoint_flow.main', run_name='__main__')"
    )
    options = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1e9"}
    outcome = finish(spawn(*FLAGS, f"--workdir={tmp_path}", program=("-c", cramped), **options))
    assert outcome.status == 1, outcome.err
    # Orbax's threads may log tracebacks of their own around this line.
    (line,) = (line for line in outcome.err.splitlines() if "error: cannot save" in line)
    assert line.endswith("are intact): File too large")
    assert checkpoints.saved_steps(folder) == [STEPS - 25]
    assert_same(train(CONFIG, tmp_path, *SETTINGS).path, undisturbed)


def test_a_second_process_on_the_same_run_is_refused(undisturbed, tmp_path):
    with filelock.FileLock(unfinished(undisturbed, tmp_path) / ".lock"):
        assert cli(*FLAGS, f"--workdir={tmp_path}").is_refusal("another process")


def unreliable(key, student, teacher, batch, *, progress):
    """Of 60 steps, four fail: two of them in a row."""
    loss, metrics = bigram.loss(key, student, teacher, batch)
    fails = jnp.isin(jnp.round(60 * progress), jnp.array([3, 10, 11, 20]))
    return jnp.where(fails, jnp.nan, 1.0) * loss, metrics


def test_steps_that_are_not_finite_are_skipped_and_a_streak_stops(tmp_path):
    stages = pipeline(CONFIG, tmp_path, "teacher.steps=60", "compute.checkpoint_every=1")
    teacher = stages.experiment.given["teacher"] | {"objective": unreliable}
    stages = Pipeline(Experiment.parse(stages.experiment.given | {"teacher": teacher}), tmp_path)
    stages = stages.variant(compute={"max_skipped": 2})
    with pytest.raises(UserError, match="not finite for 2 steps in a row"):
        stages.run("teacher")
    (folder,) = tmp_path.glob("teacher-*")
    assert fpf.load_run(folder).manifest["unfinished"]

    run = stages.variant(compute={"max_skipped": 20, "checkpoint_every": 60}).run("teacher")
    assert run.manifest["skipped_steps"] == read_metrics(folder)[-1]["skipped"] == 4
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run.model.params))


def test_a_finished_run_is_trained_further_as_a_new_run(undisturbed, tmp_path):
    further = train(CONFIG, tmp_path, *SETTINGS, f"teacher.init={undisturbed.path}")
    assert further.path.name != undisturbed.path.name
    assert further.manifest["init"]["digest"] == undisturbed.manifest["digest"]
    assert read_metrics(further.path)[0]["loss"] < read_metrics(undisturbed.path)[0]["loss"] / 1.5


def test_a_changed_corpus_or_teacher_gets_a_new_run(undisturbed, online, teacher, tmp_path):
    assert pipeline("online:smoke", online.parent).finished("online").path == online
    copy = shutil.copytree(teacher, tmp_path / "other")
    given = "online:smoke", online.parent, f"teacher.run={copy}"
    assert pipeline(*given).finished("online").path == online
    given = "online:smoke", online.parent, f"teacher.run={STORED_TEACHER}"
    assert pipeline(*given).finished("online") is None

    markov.tokenizer().save(tmp_path)
    text, workdir = tmp_path / "walks.txt", unfinished(undisturbed, tmp_path).parent
    own = (*SETTINGS, f"data.source={text}", f"data.tokenizer={tmp_path}")
    text.write_text("\n".join(markov.documents()))
    assert train(CONFIG, workdir, *own).path.name == undisturbed.path.name
    text.write_text("\n".join(markov.documents()) + " ba")
    assert pipeline(CONFIG, workdir, *own).finished("teacher") is None


def test_weights_that_are_not_the_manifests_are_refused(tmp_path):
    ignored = shutil.ignore_patterns("weights")
    folder = shutil.copytree(STORED_ONLINE, tmp_path / "run", ignore=ignored)
    shutil.copytree(
        RELEASE_1 / STORED_RUNS["online_fast"]["folder"] / "weights", folder / "weights"
    )
    assert cli("--mode=sample", f"--run={folder}").is_refusal("not those that its manifest names")
