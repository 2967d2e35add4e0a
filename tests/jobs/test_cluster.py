"""Sharing out a node's GPUs, and installing for them."""

import importlib.metadata
import os
import shutil
import subprocess

import pytest
from conftest import ROOT, finish, free_address, spawn
from packaging.requirements import Requirement

from fixedpoint_flow.hardware import cluster
from fixedpoint_flow.support.errors import UserError


def program(folder, name, script):
    """Writes a shell script, and returns a PATH that finds it first."""
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def test_processes_share_out_the_gpus_of_their_own_host():
    views = [list("abcd"), list("efgh"), list("abcd"), ["i"], ["j"]]
    shares = [list(cluster.share_of(process, views)) for process in range(5)]
    assert shares == [[0, 1], [0, 1, 2, 3], [2, 3], [0], [0]]
    with pytest.raises(UserError, match="2 processes share 1 GPU"):
        cluster.share_of(0, [["a"], ["a"]])


def test_a_coordinator_binds_to_its_name_on_loopback_alone():
    assert cluster.bind_address("localhost:1234") == "localhost:1234"
    assert cluster.bind_address("node7:1234") is None
    with pytest.raises(UserError, match="HOST:PORT"):
        cluster.bind_address("node7")


@pytest.mark.slow
@pytest.mark.parametrize("tasks, taken", [(1, ["0,1,2,3"]), (2, ["0,1", "2,3"])])
def test_slurm_tasks_take_all_of_their_nodes_gpus(tasks, taken, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    address = free_address()
    code = (
        "import jax; from fixedpoint_flow.hardware import cluster;"
        "cluster.join(True, '', None, None);"
        "print(jax.config.values['jax_cuda_visible_devices'])"
    )
    job = {
        "PATH": program(tmp_path, "nvidia-smi", "printf 'GPU-%s\\n' a b c d"),
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_NTASKS": str(tasks),
    }
    ranks = [{"SLURM_PROCID": str(n), "SLURM_LOCALID": str(n)} for n in range(tasks)]
    processes = [spawn(program=("-c", code), **job, **rank) for rank in ranks]
    assert [finish(process).out.strip() for process in processes] == taken


@pytest.mark.parametrize(
    "answer, extra",
    [("echo 580.65.06, 9.0", "[cuda]"), ("echo 535.104.05, 7.5", "[cuda12]"), ("exit 9", "")],
)
def test_run_sh_installs_the_extra_that_the_driver_suits(answer, extra, tmp_path):
    (folder := tmp_path / "bin").mkdir()
    for name, script in {"pip": 'echo "$@"', "python": "", "nvidia-smi": answer}.items():
        path = program(folder, name, script)
    environment = {"PATH": path, "VENV": str(tmp_path)}
    ran = subprocess.run([ROOT / "run.sh"], env=environment, capture_output=True, text=True)
    assert ran.returncode == 0 and ran.stderr.endswith(f"--editable {ROOT}{extra}\n")


@pytest.mark.parametrize(
    "flags, expected",
    [
        ((), f"--config={ROOT}/experiments/matching.py"),
        (("--workdir=a",), f"--config={ROOT}/experiments/online.py --workdir=a"),
        (("--config=teacher",), "--config=teacher"),
    ],
)
def test_run_sh_alone_runs_the_best_chain_and_with_flags_the_papers(flags, expected, tmp_path):
    (folder := tmp_path / "bin").mkdir()
    for name, script in {"pip": "", "python": 'echo "$@"'}.items():
        path = program(folder, name, script)
    environment = {"PATH": path, "VENV": str(tmp_path), "EXTRAS": ""}
    ran = subprocess.run([ROOT / "run.sh", *flags], env=environment, capture_output=True, text=True)
    assert ran.stdout == f"-m fixedpoint_flow.main {expected}\n"


def run_sh(folder, scripts, **environment):
    (tools := folder / "bin").mkdir(exist_ok=True)
    for name, script in scripts.items():
        environment["PATH"] = program(tools, name, script)
    for name in ("run.sh", "setup.py"):
        shutil.copy(ROOT / name, folder)
    return subprocess.run([folder / "run.sh"], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "extras, installed", [("hf", "[hf,cuda]"), ("hf,cpu", "[hf]"), ("tpu", "[tpu]")]
)
def test_run_sh_adds_cuda_to_other_extras(extras, installed, tmp_path):
    scripts = {"pip": 'echo "$@"', "python": "", "nvidia-smi": "echo 580.65.06, 9.0"}
    assert run_sh(tmp_path, scripts, VENV=str(tmp_path), EXTRAS=extras).stderr.endswith(
        installed + "\n"
    )


def test_run_sh_takes_the_build_of_torch_without_cuda(tmp_path):
    scripts = {"pip": 'echo "$@"', "python": "", "uname": "echo Linux"}
    _, first, last = run_sh(
        tmp_path, scripts, VENV=str(tmp_path), EXTRAS="torch"
    ).stderr.splitlines()
    assert "torch" in first and first.endswith("/cpu") and "--editable" in last


def test_run_sh_gets_over_a_python_that_is_too_old(tmp_path):
    makes = 'mkdir -p "$3/bin"; for name in pip python; do cp "$0" "$3/bin/$name"; done'
    scripts = {"old": "exit 1", "new": f'if [ "$2" = venv ]; then {makes}; fi'}
    refused = run_sh(tmp_path, scripts, PYTHON="old")
    assert "3.11 or later" in refused.stderr and not (tmp_path / ".venv").exists()
    (stuck := tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("pip", "python"):
        program(stuck, name, "exit 1")
    assert run_sh(tmp_path, scripts, PYTHON="new").returncode == 0


def test_gpus_are_found_without_nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(cluster, "_DEVICES", tmp_path, raising=False)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    assert len(set(cluster.visible_gpus())) == 8
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        (tmp_path / name).touch()
    assert len(set(cluster.visible_gpus())) == 2


def test_a_mac_gets_array_record():
    mac = {"sys_platform": "darwin", "platform_machine": "arm64", "extra": ""}
    needs = map(Requirement, importlib.metadata.requires("fixedpoint_flow"))
    assert any(need.name == "array-record" and need.marker.evaluate(mac) for need in needs)
