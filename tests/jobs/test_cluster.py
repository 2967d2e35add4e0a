"""Sharing out a node's GPUs, and installing for them."""

import os
import subprocess

import pytest
from conftest import ROOT, finish, free_address, spawn

from fixedpoint_flow.errors import UserError
from fixedpoint_flow.jobs import cluster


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
        "import jax; from fixedpoint_flow.jobs import cluster; cluster.join(True, '', None, None);"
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
