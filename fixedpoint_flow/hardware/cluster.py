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
    """Names the GPUs whose device files open. A control group leaves forbidden ones visible."""
    names = []
    for file in sorted(_DEVICES.glob("nvidia[0-9]*")):
        with contextlib.suppress(OSError):
            os.close(os.open(file, os.O_RDONLY))
            names.append(f"{socket.gethostname()}/{file.name}")
    return names


def visible_gpus() -> list[str]:
    """Returns a name for each NVIDIA GPU that this process may use, the same in every process.

    JAX cannot be asked, because it would take all the GPUs. Device files are the fallback, because
    many containers lack `nvidia-smi`.
    """
    names = _listed_by_driver() or _device_files()
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return names
    if not names and "SLURM_JOB_ID" in os.environ:
        names = [f"{socket.gethostname()}/{os.environ.get('SLURM_STEP_GPUS', '')}"]
    entries = (entry.strip() for entry in chosen.split(","))
    return [f"{names[0]}/{e}" for e in entries if names and e not in ("", "-1", "NoDevFiles")]


def share_of(process: int, views: list[list[str]]) -> range:
    """Divides GPUs evenly among the processes that see the same ones.

    Args:
      process: the index of a process.
      views: for every process, the result of `visible_gpus`.

    Returns:
      The indices, within `views[process]`, of the GPUs that the process takes.

    Raises:
      UserError: if there are more such processes than GPUs.
    """
    gpus = views[process]
    sharers = [number for number, view in enumerate(views) if view == gpus]
    each, idle = divmod(len(gpus), len(sharers))
    if not each:
        raise UserError(
            f"{len(sharers)} processes share {len(gpus)} GPU(s); start fewer processes on each host"
        )
    if idle:
        _log.warning(
            "%d processes share %d GPUs, which leaves %d idle", len(sharers), len(gpus), idle
        )
    return range(sharers.index(process) * each, (sharers.index(process) + 1) * each)


def _take_gpus() -> None:
    """Restricts JAX to this process's share of the GPUs.

    JAX would otherwise take one GPU under Slurm, whatever the number of tasks, and all the GPUs
    when the processes are joined by hand.
    """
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
    """Chooses the address on which the coordinator listens.

    Args:
      coordinator: `HOST:PORT` of process 0.

    Returns:
      `coordinator` for a loopback host. Otherwise None, for JAX's default of every interface,
      because behind NAT the host is not an address of this machine.

    Raises:
      UserError: if `coordinator` is malformed.
    """
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"--coordinator={coordinator}: write HOST:PORT")
    return coordinator if host.lower() in _LOOPBACK else None


def join(detect: bool, coordinator: str, num_processes: int | None, process_id: int | None) -> None:
    """Joins the job's other processes, if there are any, and takes a share of the host's GPUs.

    Args:
      detect: whether JAX should detect the cluster, as under Slurm or on a TPU pod.
      coordinator: `HOST:PORT` of process 0 to join by hand, or empty.
      num_processes: the number of processes, when joining by hand.
      process_id: the index of this process, when joining by hand.

    Raises:
      UserError: if no cluster is detected, or the last three arguments are incomplete or invalid.
    """
    by_hand = coordinator or num_processes is not None or process_id is not None
    if not (detect or by_hand):
        return
    # JAX's preemption service would swallow SIGTERM, on which the training loop saves and stops.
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
