"""Setting up JAX for a job: CPU devices and the compilation cache."""

import contextlib
import os

import jax

from fixedpoint_flow.hardware import memory
from fixedpoint_flow.support import files

_MOST_CPU_DEVICES = 4


def start(cpu_devices: int = 1, fast_compile: bool = False) -> None:
    """Sets up JAX's CPU devices and compilation cache. Call before any array is made.

    Settings that the environment already gives are left alone.

    Args:
      cpu_devices: the number of CPU devices. 0 asks for about one for each core, up to four,
        because XLA spreads a small network badly over the cores of a single device.
      fast_compile: whether to compile sooner, at the price of slower programs.
    """
    count = cpu_devices or min(_MOST_CPU_DEVICES, 2 ** (memory.count_cores().bit_length() - 1))
    memory.keep_freed(one_arena=count == 1)
    if fast_compile:
        jax.config.update("jax_disable_most_optimizations", True)
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY" not in os.environ:
        # A key that holds a pointer never matches, and cuDNN's attention can put one there.
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    unset = jax.config.values["jax_num_cpu_devices"] < 0
    if unset and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):  # A caller in Python has JAX running already.
            jax.config.update("jax_num_cpu_devices", count)
