"""The options with which XLA compiles this package's programs on each chip."""

import functools
import os

import jax

from fixedpoint_flow.core import chips

_OPTIONS: dict[str, dict[str, str | int | bool]] = {
    # Finish with one array before starting on the next.
    "cpu": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},
    "cuda": {
        # Triton's products can fail to compile, and tuning them is slow. cuBLAS takes their place.
        "xla_gpu_enable_triton_gemm": False,
        # Merging the products that share an input would bring back the copies that split them.
        "xla_gpu_dot_merger_threshold_mb": 0,
        # Searching for the tiles of Triton's norms takes two thirds of the time of compiling.
        "xla_disable_hlo_passes": "triton-softmax-rewriter",
    },
}


@functools.cache
def _is_known(name: str, value: str | int | bool) -> bool:
    """Returns whether XLA accepts an option. XLA may drop an option, and then refuses it."""
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def options(seldom_run: bool = False) -> dict[str, str | int | bool]:
    """Chooses the XLA options for the current chip.

    Args:
      seldom_run: whether the program runs so rarely that a CPU should optimise it less.

    Returns:
      `compiler_options` for `jax.jit`, without any that `XLA_FLAGS` sets or this XLA lacks.
    """
    theirs = {
        flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()
    }
    ours = _OPTIONS.get(chips.current().platform, {})
    if seldom_run and chips.on_cpu() and not jax.config.values["jax_disable_most_optimizations"]:
        ours = ours | {"xla_backend_optimization_level": 1}
    if chips.current().is_absent:
        ours = ours | {"xla_gpu_mock_custom_calls": True}  # For `attention.stand_in`.
    return {k: v for k, v in ours.items() if k not in theirs and _is_known(k, v)}
