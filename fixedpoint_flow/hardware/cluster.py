"""Joining the other processes of a job, and sharing out each host's GPUs among them."""

import contextlib
import json
import logging
import os
import shutil
import socket
import subprocess
from pathlib import Path

import jax

from fixedpoint_flow.support.errors import UserError

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_PATIENCE_MS = 300_000
_DEVICES = Path("/dev")
_log = logging.getLogger(__name__)


def _listed_by_driver() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False)
    return listed.stdout.split() if listed.returncode == 0 else []


def _device_files() -> list[str]:
    """Those that can be opened. A control group leaves the others in sight."""
    names = []
    for file in sorted(_DEVICES.glob("nvidia[0-9]*")):
        with contextlib.suppress(OSError):
            os.close(os.open(file, os.O_RDONLY))
            names.append(f"{socket.gethostname()}/{file.name}")
    return names


def visible_gpus() -> list[str]:
    """A name for each NVIDIA GPU that this process may use, the same in every process.

    It cannot ask JAX, which would take them all. Many containers lack `nvidia-smi`.
    """
    names = _listed_by_driver() or _device_files()
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return names
    if not names and "SLURM_JOB_ID" in os.environ:
        names = [f"{socket.gethostname()}/{os.environ.get('SLURM_STEP_GPUS', '')}"]
    entries = (entry.strip() for entry in chosen.split(","))
    return [f"{names[0]}/{e}" for e in entries if names and e not in ("", "-1", "NoDevFiles")]


def share_of(process: int, views: list[list[str]]) -> range:
    """A process's part of the GPUs that it sees, given what every process sees."""
    gpus = views[process]
    sharers = [number for number, view in enumerate(views) if view == gpus]
    each, idle = divmod(len(gpus), len(sharers))
    if not each:
        raise UserError(f"{len(sharers)} processes share {len(gpus)} GPU(s); start fewer a host")
    if idle:
        _log.warning(
            "%d processes share %d GPUs, which leaves %d idle", len(sharers), len(gpus), idle
        )
    return range(sharers.index(process) * each, (sharers.index(process) + 1) * each)


def _take_gpus() -> None:
    """Under Slurm JAX would take one GPU whatever the count of tasks, and by hand all of them."""
    from jax._src.distributed import global_state as job  # The only channel before devices start.

    assert job.client is not None
    job.client.key_value_set(f"fixedpoint_flow/gpus/{job.process_id}", json.dumps(visible_gpus()))
    views = [
        json.loads(job.client.blocking_key_value_get(f"fixedpoint_flow/gpus/{n}", _PATIENCE_MS))
        for n in range(job.num_processes)
    ]
    if views[job.process_id] and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        mine = ",".join(map(str, share_of(job.process_id, views)))
        jax.config.update("jax_cuda_visible_devices", mine)
        _log.info("process %d takes GPU(s) %s", job.process_id, mine)


def bind_address(coordinator: str) -> str | None:
    """None is JAX's choice, every interface: behind NAT, HOST is no address of this machine."""
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"--coordinator={coordinator}: write HOST:PORT")
    return coordinator if host.lower() in _LOOPBACK else None


def join(detect: bool, coordinator: str, num_processes: int | None, process_id: int | None) -> None:
    """Joins the job's other processes, if it has any."""
    by_hand = coordinator or num_processes is not None or process_id is not None
    if not (detect or by_hand):
        return
    # That service would swallow SIGTERM, on which the training loop saves and stops.
    jax.config.update("jax_enable_preemption_service", False)
    if not by_hand:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise UserError("--distributed found no cluster; use --coordinator") from error
    elif not coordinator or num_processes is None or process_id is None:
        raise UserError("give --coordinator, --num_processes and --process_id together")
    elif process_id >= num_processes:
        raise UserError(f"--process_id must be below {num_processes}")
    else:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=bind_address(coordinator),
        )
    _take_gpus()
