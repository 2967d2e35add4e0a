"""The cards that `--target` can name, as devices that can be compiled for and not run."""

import dataclasses
import os
import re

import jax
from jax.experimental import topologies

from fixedpoint_flow.support.errors import UserError

MOST_DEVICES, _DEVICES_A_HOST = 256, 8
_JAX_MEMORY_SHARE = 0.75


@dataclasses.dataclass(frozen=True, kw_only=True)
class Card:
    """Holds a GPU's specifications, and the rates that good kernels sustain on that GPU.

    Attributes:
      name: the name that `--target` takes.
      capability: the CUDA compute capability.
      memory_gb: the device memory, in GB.
      cores: the number of multiprocessors.
      lanes: the float32 units of each multiprocessor.
      threads: the most threads on each multiprocessor.
      shared_kib: the shared memory of each multiprocessor, in KiB.
      cache_mib: the L2 cache, in MiB.
      clock_ghz: the clock rate.
      peak_tflops: the maker's dense rate in bfloat16, or in float32 for a card without bfloat16.
      bfloat16_tflops: the sustained rate of matrix products in bfloat16.
      tf32_tflops: the sustained rate of matrix products in TF32.
      float32_tflops: the sustained rate of matrix products in full float32.
      attention_tflops: the sustained rate of cuDNN's attention.
      memory_tbps: the sustained rate of reading and writing memory, in TB a second.
    """

    name: str
    capability: float
    memory_gb: float
    cores: int
    lanes: int
    threads: int
    shared_kib: int
    cache_mib: int
    clock_ghz: float
    peak_tflops: float
    bfloat16_tflops: float
    tf32_tflops: float
    float32_tflops: float
    attention_tflops: float
    memory_tbps: float

    @property
    def usable_bytes(self) -> float:
        """Returns the bytes of the card's memory that JAX would take in this environment."""
        names = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
        share = next(filter(None, map(os.environ.get, names)), _JAX_MEMORY_SHARE)
        return float(share) * self.memory_gb * 1e9


# fmt: off
CARDS = {card.name: card for card in (
    Card(name="t4", capability=7.5, memory_gb=15.6, cores=40, lanes=64, threads=1024,
         shared_kib=64, cache_mib=4, clock_ghz=1.59, peak_tflops=8.1, bfloat16_tflops=5.7,
         tf32_tflops=5.7, float32_tflops=5.7, attention_tflops=5.7, memory_tbps=0.27),
    Card(name="a100", capability=8.0, memory_gb=42.4, cores=108, lanes=64, threads=2048,
         shared_kib=164, cache_mib=40, clock_ghz=1.41, peak_tflops=312, bfloat16_tflops=220,
         tf32_tflops=110, float32_tflops=14, attention_tflops=125, memory_tbps=1.3),
    Card(name="h100", capability=9.0, memory_gb=84.9, cores=132, lanes=128, threads=2048,
         shared_kib=228, cache_mib=50, clock_ghz=1.98, peak_tflops=989, bfloat16_tflops=700,
         tf32_tflops=350, float32_tflops=47, attention_tflops=400, memory_tbps=2.8),
    Card(name="b200", capability=10.0, memory_gb=191.5, cores=148, lanes=128, threads=2048,
         shared_kib=228, cache_mib=126, clock_ghz=1.965, peak_tflops=2250, bfloat16_tflops=1590,
         tf32_tflops=795, float32_tflops=52, attention_tflops=910, memory_tbps=6.4),
)}
# fmt: on


def parse(target: str) -> tuple[Card, int]:
    """Parses the value of `--target`.

    Args:
      target: `CARD:COUNT`, or `CARD` for a single device.

    Returns:
      The card and the number of devices.

    Raises:
      UserError: if the card is unknown, or the count is not supported.
    """
    found = re.fullmatch(r"([^:]*)(?::(\d{1,6}))?", target.strip().lower())
    if not found or found[1] not in CARDS:
        raise UserError(
            f"--target={target}: write CARD:COUNT, where CARD is one of {', '.join(CARDS)}"
        )
    count = int(found[2] or 1)
    if not 1 <= count <= MOST_DEVICES or (count > _DEVICES_A_HOST and count % _DEVICES_A_HOST):
        raise UserError(
            f"--target={target}: COUNT must be from 1 to {_DEVICES_A_HOST}, or a multiple of "
            f"{_DEVICES_A_HOST} up to {MOST_DEVICES}"
        )
    return CARDS[found[1]], count


def _description(card: Card) -> str:
    """Returns the card as XLA's `GpuTargetConfigProto`, in text form."""
    major, minor = divmod(round(10 * card.capability), 10)
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    facts = {
        "cuda_compute_capability": f"{{major: {major} minor: {minor} "
        f"feature_extension: {features}}}",
        "core_count": card.cores,
        "fpus_per_core": card.lanes,
        "clock_rate_ghz": card.clock_ghz,
        "device_memory_size": int(card.memory_gb * 1e9),
        "memory_bandwidth": int(card.memory_tbps * 1e12),
        "l2_cache_size": card.cache_mib * 2**20,
        "shared_memory_per_core": card.shared_kib * 2**10,
        "shared_memory_per_block_optin": (card.shared_kib - (major >= 8)) * 2**10,
        "shared_memory_per_block": 48 * 2**10,
        "threads_per_core_limit": card.threads,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    listed = " ".join(f"{name}: {value}" for name, value in facts.items())
    return (
        f'gpu_device_info {{{listed}}} platform_name: "CUDA" '
        f'dnn_version_info {{major: 9 minor: 12}} device_description_str: "{card.name}"'
    )


def devices(card: Card, count: int) -> list[jax.Device]:
    """Makes devices that programs can be compiled for, but not run on.

    Args:
      card: the kind of GPU.
      count: the number of devices, which are grouped in hosts of eight.

    Returns:
      The devices.

    Raises:
      UserError: if JAX's CUDA plugin is not installed.
    """
    topology = f"1x{-(-count // _DEVICES_A_HOST)}x{min(count, _DEVICES_A_HOST)}"
    try:
        found = topologies.get_topology_desc(
            platform="cuda", target_config=_description(card), topology=topology
        )
    except NotImplementedError as error:
        raise UserError(
            "--target needs XLA's GPU compiler, and no GPU: pip install '.[cuda]' (3 GB, on Linux)"
        ) from error
    return list(found.devices)
