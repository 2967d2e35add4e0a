"""The chip that programs are compiled for, and the precision that suits it."""

import contextlib
import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

STAND_IN = "fused_attention"
"""The name of the custom call that stands for cuDNN's attention on an absent chip."""

_NARROWEST_FOR_CPU_BFLOAT16 = 256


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
        """Returns whether the chip is an accelerator that is fastest in bfloat16."""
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


@functools.cache
def _cpu_has_bfloat16() -> bool:
    """Finds AMD's bfloat16 instructions on Linux. Those of other makers have not been timed."""
    description = Path("/proc/cpuinfo")
    words = description.read_text().split() if description.is_file() else ()
    return "AuthenticAMD" in words and "avx512_bf16" in words


def compute_dtype(precision: str = "auto", width: int = 0) -> np.dtype:
    """Resolves a precision setting for the current chip.

    Args:
      precision: a dtype's name, or "auto" for bfloat16 where that is faster and else float32.
      width: the width of a network that is to be trained. A CPU trains a wide one in bfloat16, if
        it has such instructions. It still samples in float32.

    Returns:
      The dtype to compute in.
    """
    if precision == "auto":
        suits_cpu = on_cpu() and width >= _NARROWEST_FOR_CPU_BFLOAT16 and _cpu_has_bfloat16()
        precision = "bfloat16" if current().has_bfloat16 or suits_cpu else "float32"
    return jnp.dtype(precision)
