"""The same update on any devices, and the plan that `--dry_run` prints."""

import json
import re
import shutil
import signal

import chex
import jax
import numpy as np
import pytest
from conftest import cli, finish, free_address, spawn, unfinish, wait_for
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

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def settings(teacher):
    return (f"teacher.run={teacher}", *SETTINGS)


@pytest.fixture(scope="module")
def on_two(settings, tmp_path_factory):
    return train("online:smoke", tmp_path_factory.mktemp("two"), *settings)


def on_devices(count, workdir, *settings):
    options = {"program": ["tests/train_only.py"], "JAX_NUM_CPU_DEVICES": str(count)}
    return finish(spawn("online:smoke", workdir, *settings, **options)).folder


def assert_same(folder, expected):
    assert folder.name == expected.path.name
    losses = [[line["loss"] for line in read_metrics(run)] for run in (folder, expected.path)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    chex.assert_trees_all_close(fpf.load_run(folder).model.params, expected.model.params, atol=1e-5)


@pytest.mark.slow
def test_one_device_with_accumulation_and_rematerialisation(settings, on_two, tmp_path):
    folder = on_devices(1, tmp_path, *settings, "compute.accumulate=4", "compute.remat=True")
    assert_same(folder, on_two)


@pytest.mark.slow
def test_eight_devices_with_fsdp_then_resumed_on_two(settings, on_two, tmp_path):
    folder = on_devices(8, tmp_path, *settings, "compute.fsdp=True", "compute.accumulate=2")
    assert_same(folder, on_two)
    shutil.rmtree(unfinish(folder) / "checkpoints" / "2")
    flags = (f"--config.{setting}" for setting in settings)
    outcome = cli("--config=online:smoke", f"--workdir={tmp_path}", *flags)
    assert "on 2 cpu device(s)" in outcome.err and "at step 1" in outcome.err
    assert_same(outcome.folder, on_two)


def two_processes(workdir, *settings):
    flags = ["--config=online:smoke", f"--workdir={workdir}", f"--coordinator={free_address()}"]
    flags += ["--num_processes=2", *(f"--config.{setting}" for setting in settings)]
    return [spawn(*flags, f"--process_id={number}") for number in range(2)]


@pytest.mark.slow
def test_a_sigterm_to_one_process_saves_and_stops_both(settings, tmp_path):
    long = "online.steps=100000", "compute.checkpoint_every=100000"
    others = (s for s in settings if not s.startswith(("online.steps", "compute.checkpoint")))
    processes = two_processes(tmp_path, *others, *long)
    wait_for(lambda: any(map(read_metrics, tmp_path.glob("online-*"))), processes[0])
    processes[1].send_signal(signal.SIGTERM)
    outcomes, (folder,) = list(map(finish, processes)), tmp_path.glob("online-*")
    step = fpf.load_run(folder).manifest["step"]
    for outcome in outcomes:
        assert outcome.status == 128 + signal.SIGTERM and f"saved at step {step};" in outcome.err


@pytest.mark.slow
def test_two_processes_over_loopback(settings, on_two, tmp_path):
    first, second = map(finish, two_processes(tmp_path, *settings, "compute.fsdp=True"))
    assert first.folder == second.folder and "on 2 cpu device(s)" in first.err
    assert_same(first.folder, on_two)
    assert json.loads((first.folder / "results.json").read_text())[-1]["num_samples"] == 32


@pytest.mark.slow
def test_reuse_gives_the_loss_of_a_batch_that_repeats_its_texts(teacher):
    model, keys = fpf.load_run(teacher).model, jax.random.split(jax.random.key(0), 8)
    ids = np.random.RandomState(0).randint(len(model.table), size=(8, 2, 16))

    def loss(reuse, ids):
        stage = Stage.parse("teacher", presets.teacher("smoke").to_dict() | {"reuse": reuse})
        networks = Networks(model, None, None, {})
        step = TrainStep(stage, networks, 16, devices.make_mesh())
        assert step.batch_shape == ids.shape[:2]
        return jax.jit(lambda: step._loss("loss", model.params, "", networks, 0, keys, ids)[0])()

    chex.assert_trees_all_close(loss(2, ids), loss(1, np.tile(ids, (1, 2, 1))), rtol=1e-5)


@pytest.mark.slow
def test_a_dry_run_plans_what_is_left_and_the_accumulation_that_fits(smoke, teacher):
    flags = "--dry_run", "--config.online.batch_size=256"
    plan = smoke("online", *flags).out
    assert f"teacher: done, {teacher}" in plan and "online: to train" in plan and "FLOPs" in plan
    needed = float(re.search(r"memory +([\d.]+) GB", plan)[1])
    tight = smoke("online", *flags, f"--device_memory={needed / 2}").out
    assert re.search(r"fits .* use --config.compute.accumulate=\d", tight)
    assert float(re.search(r"memory +([\d.]+) GB", tight)[1]) < needed / 2


@pytest.mark.slow
def test_a_job_accumulates_and_recomputes_unasked_to_fit(settings, on_two, tmp_path, monkeypatch):
    sizes = {False: 1000, True: 10}
    monkeypatch.setattr(fitting, "free_bytes", lambda: 100.0)
    monkeypatch.setattr(fitting.cost, "held_bytes", lambda *_: 0)
    compile_update, compiled = TrainStep.compile, []

    def remember(update, *arguments):
        compiled.append(update)
        return compile_update(update, *arguments)

    monkeypatch.setattr(TrainStep, "compile", remember)
    monkeypatch.setattr(
        fitting.Memory, "of", lambda _: fitting.Memory(1, sizes[compiled[-1].remat])
    )
    run = train("online:smoke", tmp_path, *settings)
    assert [(update.accumulate, update.remat) for update in compiled] == [(8, False), (8, True)]
    assert_same(run.path, on_two)


def test_devices_that_a_batch_cannot_fill_are_named(caplog):
    stage = Stage.parse("teacher", presets.teacher("smoke").to_dict() | {"batch_size": 12})
    mesh = share_devices(stage, jax.devices())
    assert mesh.size == 1 and "using 1 of 2 devices" in caplog.text
