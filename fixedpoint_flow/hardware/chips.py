"""The chip that programs are compiled for, and the precision and XLA options that suit it."""

import contextlib
import functools
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

STAND_IN = "fused_attention"
"""The name of the custom call that stands for cuDNN's attention on an absent chip."""

_XLA_OPTIONS: dict[str, dict[str, str | int | bool]] = {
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


class Chip(NamedTuple):
    """Describes the kind of processor that programs are compiled for.

    Attributes:
      platform: cpu, cuda, rocm or tpu.
      capability: the CUDA compute capability, or 0 on other platforms.
      is_absent: whether this machine lacks the chip. Programs for an absent chip are compiled to be
        measured, and cannot be run.
    """

    platform: str
    capability: float = 0.0
    is_absent: bool = False

    @property
    def has_bfloat16(self) -> bool:
        """Returns whether the chip multiplies bfloat16 faster than float32."""
        return self.platform != "cpu" and (self.platform != "cuda" or self.capability >= 8)


_assumed = jax.make_user_context(None)


def assume(chip: Chip) -> contextlib.AbstractContextManager[None]:
    """Makes `current` return another chip than this machine's.

    Args:
      chip: the chip to trace programs for.

    Returns:
      A context manager, within which the assumption holds.
    """
    context: contextlib.AbstractContextManager[None] = _assumed(chip)
    return context


def current() -> Chip:
    """Returns the chip set by `assume`, or else this machine's chip."""
    if _assumed.value is not None:
        return Chip(*_assumed.value)
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return Chip(device.platform)
    if "cuda" not in device.client.platform_version:
        return Chip("rocm")
    return Chip("cuda", float(device.compute_capability))


def on_cpu() -> bool:
    """Returns whether programs are being traced for a CPU."""
    return current().platform == "cpu"


def compute_dtype(precision: str = "auto") -> np.dtype:
    """Resolves a precision setting for the current chip.

    Args:
      precision: a dtype's name, or "auto" for bfloat16 where that is faster and else float32.

    Returns:
      The dtype to compute in.
    """
    if precision == "auto":
        precision = "bfloat16" if current().has_bfloat16 else "float32"
    return jnp.dtype(precision)


@functools.cache
def _is_known(name: str, value: str | int | bool) -> bool:
    """Returns whether XLA accepts an option. XLA may drop an option, and then refuses it."""
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def xla_options(seldom_run: bool = False) -> dict[str, str | int | bool]:
    """Chooses the XLA options for the current chip.

    Args:
      seldom_run: whether the program runs so rarely that a CPU should optimise it less.

    Returns:
      `compiler_options` for `jax.jit`, without any that `XLA_FLAGS` sets or this XLA lacks.
    """
    theirs = {
        flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()
    }
    ours = _XLA_OPTIONS.get(current().platform, {})
    if seldom_run and on_cpu() and not jax.config.values["jax_disable_most_optimizations"]:
        ours = ours | {"xla_backend_optimization_level": 1}
    if current().is_absent:
        ours = ours | {"xla_gpu_mock_custom_calls": True}  # For `attention.stand_in`.
    return {k: v for k, v in ours.items() if k not in theirs and _is_known(k, v)}
