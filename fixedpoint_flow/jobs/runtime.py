"""Setting up JAX for a job: CPU devices, the compilation cache, and other hosts."""

import contextlib
import os
from pathlib import Path

import jax

from fixedpoint_flow import memory
from fixedpoint_flow.errors import UserError

_MOST_CPU_DEVICES = 4


def start(cpu_devices: int = 1, fast_compile: bool = False) -> None:
    """Call before any array is made. What the environment already sets is left alone.

    XLA spreads a small network badly over cores, and one device a core does better.
    `cpu_devices=0` asks for that, up to four. `fast_compile` gives slower programs sooner.
    """
    memory.keep_freed()
    if fast_compile:
        jax.config.update("jax_disable_most_optimizations", True)
    if not jax.config.values["jax_compilation_cache_dir"]:
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        jax.config.update("jax_compilation_cache_dir", str(cache / "fixedpoint_flow"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    unset = jax.config.values["jax_num_cpu_devices"] < 0
    if unset and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        count = cpu_devices or min(_MOST_CPU_DEVICES, 2 ** (memory.count_cores().bit_length() - 1))
        with contextlib.suppress(RuntimeError):  # A caller in Python has JAX running already.
            jax.config.update("jax_num_cpu_devices", count)


def join(detect: bool, coordinator: str, num_processes: int | None, process_id: int | None) -> None:
    """Joins the job's other processes, if it has any."""
    if not coordinator and num_processes is None and process_id is None:
        if detect:
            try:
                jax.distributed.initialize()
            except ValueError as error:
                raise UserError("--distributed found no cluster; use --coordinator") from error
        return
    if not coordinator or num_processes is None or process_id is None:
        raise UserError("give --coordinator, --num_processes and --process_id together")
    if process_id >= num_processes:
        raise UserError(f"--process_id must be below {num_processes}")
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )
