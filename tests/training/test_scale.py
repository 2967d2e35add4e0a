"""The same update on any devices, and the plan that `--dry_run` prints."""

import json
import re
import shutil
import signal

import chex
import jax
import numpy as np
import pytest
from conftest import (
    BIGRAM,
    STORED_TEACHER,
    UNMATCHED,
    as_flags,
    cli,
    finish,
    free_address,
    spawn,
    unfinish,
    wait_for,
)
from train_only import train

import fixedpoint_flow as fpf
from fixedpoint_flow import presets
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.training import fitting
from fixedpoint_flow.training.building import Networks
from fixedpoint_flow.training.progress import read_metrics
from fixedpoint_flow.training.step import TrainStep, share_devices

SETTINGS = (
    "online.steps=2",
    "online.batch_size=64",
    "online.eval_steps=(1,)",
    "teacher.eval_steps=(1,)",
)
SETTINGS += ("compute.log_every=1", "compute.checkpoint_every=1")
UNWATCHED = "compute.watch.times=0"
OF_BIGRAM = ("teacher.steps=4", "teacher.batch_size=64", "compute.log_every=1")

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def settings(teacher):
    return (f"teacher.run={teacher}", *SETTINGS)


@pytest.fixture(scope="module")
def on_two(settings, once):
    """Our online student after two updates on two devices."""
    folder = once("on_two", lambda path: train("online:smoke", path, *settings, UNWATCHED).path)
    return fpf.load_run(folder)


@pytest.fixture(scope="module")
def bigram_on_two(once):
    return fpf.load_run(once("bigram", lambda path: train(str(BIGRAM), path, *OF_BIGRAM).path))


def on_devices(count, *arguments):
    options = {"program": ["tests/train_only.py"], "JAX_NUM_CPU_DEVICES": str(count)}
    return finish(spawn(*arguments, **options)).folder


def assert_same(folder, expected):
    assert folder.name == expected.path.name
    losses = [[line["loss"] for line in read_metrics(run)] for run in (folder, expected.path)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    chex.assert_trees_all_close(fpf.load_run(folder).model.params, expected.model.params, atol=1e-5)


def test_one_device_with_accumulation(bigram_on_two, tmp_path):
    assert_same(on_devices(1, BIGRAM, tmp_path, *OF_BIGRAM, "compute.accumulate=4"), bigram_on_two)


def test_eight_devices_that_save_memory_then_resumed_on_two(settings, on_two, tmp_path, caplog):
    job = "online:smoke", tmp_path, *settings, UNWATCHED
    folder = on_devices(8, *job, "compute.fsdp=True", "compute.accumulate=2", "compute.remat=True")
    assert_same(folder, on_two)
    shutil.rmtree(unfinish(folder) / "checkpoints" / "2")
    with caplog.at_level("INFO", "fixedpoint_flow"):
        resumed = train(*job)
    assert "on 2 cpu device(s)" in caplog.text and "at step 1" in caplog.text
    assert_same(resumed.path, on_two)


def two_processes(config, workdir, *settings):
    flags = [f"--config={config}", f"--workdir={workdir}", f"--coordinator={free_address()}"]
    flags += ["--num_processes=2", UNMATCHED, *as_flags(*settings)]
    return [spawn(*flags, f"--process_id={number}") for number in range(2)]


@pytest.mark.slow
def test_a_sigterm_to_one_process_saves_and_stops_both(tmp_path):
    long = "teacher.steps=100000", "compute.checkpoint_every=100000"
    processes = two_processes(BIGRAM, tmp_path, *long)
    wait_for(lambda: any(map(read_metrics, tmp_path.glob("teacher-*"))), processes[0])
    processes[1].send_signal(signal.SIGTERM)
    outcomes, (folder,) = list(map(finish, processes)), tmp_path.glob("teacher-*")
    step = fpf.load_run(folder).manifest["step"]
    for outcome in outcomes:
        assert outcome.status == 128 + signal.SIGTERM and f"saved at step {step};" in outcome.err


WITH_A_STUDENT = """

def distil(key, student, teacher, batch):
    ours, theirs = (model.logits(batch["tokens"], 0.0) for model in (student, teacher))
    return loss(key, student, None, batch)[0] + jnp.mean((ours - 2 * theirs) ** 2), {}


def get_config(preset="smoke"):
    method = fpf.Method(kind="distilled", loss=distil, sampler=SAMPLER)
    common = dict(steps=4, batch_size=64, eval_steps=(1,))
    student = presets.stage(preset, method, parent="teacher", **common)
    teacher = presets.stage(preset, WALKING, **common)
    return presets.experiment(preset, teacher=teacher, student=student)
"""


@pytest.mark.slow
def test_two_processes_over_loopback(bigram_on_two, tmp_path):
    (file := tmp_path / "pair.py").write_text(BIGRAM.read_text() + WITH_A_STUDENT)
    settings = f"teacher.run={bigram_on_two.path}", "compute.log_every=1", "compute.watch.times=2"
    processes = two_processes(file, tmp_path / "two", *settings, "compute.fsdp=True")
    first, second = map(finish, processes)
    assert first.folder == second.folder and "on 2 cpu device(s)" in first.err
    assert_same(first.folder, train(str(file), tmp_path / "one", *settings))
    assert json.loads((first.folder / "results.json").read_text())[-1]["num_samples"] == 32


@pytest.mark.slow
def test_reuse_gives_the_loss_of_a_batch_that_repeats_its_texts():
    model, keys = fpf.load_run(STORED_TEACHER).model, jax.random.split(jax.random.key(0), 8)
    ids = np.random.RandomState(0).randint(len(model.table), size=(8, 2, 16))

    def loss(reuse, ids):
        stage = Stage.parse("teacher", presets.teacher("smoke").to_dict() | {"reuse": reuse})
        networks = Networks(model, None, None, {})
        step = TrainStep(stage, networks, 16, devices.make_mesh())
        assert step.batch_shape == ids.shape[:2]
        return jax.jit(lambda: step._loss("loss", model.params, "", networks, 0, keys, ids)[0])()

    chex.assert_trees_all_close(loss(2, ids), loss(1, np.tile(ids, (1, 2, 1))), rtol=1e-5)


def test_a_dry_run_plans_what_is_left(smoke, teacher):
    plan = smoke("online", "--dry_run", *as_flags("online.steps=2", "online.batch_size=64")).out
    assert re.search(f"teacher: done, .*{teacher.name}", plan)
    assert "online: to train" in plan and "FLOPs" in plan


@pytest.mark.slow
def test_a_dry_run_plans_the_accumulation_that_fits(tmp_path):
    job = (
        f"--config={BIGRAM}",
        f"--workdir={tmp_path}",
        "--dry_run",
        "--config.teacher.batch_size=2048",
    )
    needed = float(re.search(r"memory +([\d.]+) GB", cli(*job).out)[1])
    tight = cli(*job, f"--device_memory={needed / 2}").out
    assert re.search(r"fits .* use --config.compute.accumulate=\d", tight)
    assert float(re.search(r"memory +([\d.]+) GB", tight)[1]) < needed / 2


@pytest.mark.slow
def test_a_job_accumulates_and_recomputes_unasked_to_fit(bigram_on_two, tmp_path, monkeypatch):
    sizes = {False: 1000, True: 10}
    monkeypatch.setattr(fitting, "free_bytes", lambda: 100.0)
    monkeypatch.setattr(fitting.cost, "held_bytes", lambda *_: 0)
    monkeypatch.setattr(fitting.cost, "working_bytes", lambda *_: 1000)
    compile_update, compiled = TrainStep.compile, []

    def remember(update, *arguments):
        compiled.append(update)
        return compile_update(update, *arguments)

    monkeypatch.setattr(TrainStep, "compile", remember)
    monkeypatch.setattr(
        fitting.Memory, "of", lambda _: fitting.Memory(1, sizes[compiled[-1].remat])
    )
    run = train(str(BIGRAM), tmp_path, *OF_BIGRAM)
    assert [(update.accumulate, update.remat) for update in compiled] == [(8, False), (8, True)]
    assert_same(run.path, bigram_on_two)


def test_devices_that_a_batch_cannot_fill_are_named(caplog):
    stage = Stage.parse("teacher", presets.teacher("smoke").to_dict() | {"batch_size": 12})
    mesh = share_devices(stage, jax.devices())
    assert mesh.size == 1 and "using 1 of 2 devices" in caplog.text
