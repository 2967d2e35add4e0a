"""`--target`: the roofline of a small program, and the GPU compiler where it is installed."""

import importlib.util
import re
import shutil

import pytest
from conftest import ROOT, cli, finish, spawn

from fixedpoint_flow.hardware import cards, roofline
from fixedpoint_flow.scores.judge import DEFAULT

HAS_CUDA = any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs the cuda extra")

PROGRAM = """
%twice (p: bf16[64,32]) -> f32[64,32] {
  %p = bf16[64,32]{1,0} parameter(0)
  %sum = bf16[64,32]{1,0} add(%p, %p)
  ROOT %wide = f32[64,32]{1,0} convert(%sum)
}

%row (all: f32[64,32]) -> f32[1,32] {
  %all = f32[64,32]{1,0} parameter(0)
  ROOT %one = f32[1,32]{1,0} slice(%all), slice={[0:1], [0:32]}
}

%body (x: bf16[64,16], w: bf16[16,32]) -> f32[64,32] {
  %x = bf16[64,16]{1,0} parameter(0)
  %w = bf16[16,32]{1,0} parameter(1)
  %mm = (bf16[64,32]{1,0}, s8[4096]{0}) custom-call(%x, %w), custom_call_target="__cublas$gemm", \
backend_config={"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"]}}
  %y = bf16[64,32]{1,0} get-tuple-element(%mm), index=0
  %z = f32[64,32]{1,0} fusion(%y), kind=kLoop, calls=%twice
  ROOT %summed = f32[64,32]{1,0} all-reduce-start(%z), to_apply=%add
}

ENTRY %main (q: bf16[2,128,4,8], s: f32[64,32]) -> f32[1,32] {
  %q = bf16[2,128,4,8]{3,2,1,0} parameter(0)
  %s = f32[64,32]{1,0} parameter(1)
  %a = bf16[2,4,128,8]{3,1,2,0} custom-call(%q, %q, %q), \
custom_call_target="fused_attention_forward"
  %loop = f32[64,32]{1,0} while(%s), body=%body, backend_config={"known_trip_count":{"n":"5"}}
  ROOT %first = f32[1,32]{1,0} fusion(%loop), kind=kLoop, calls=%row
}
"""


def test_the_roofline_of_a_small_program():
    found = roofline.estimate(PROGRAM, cards.CARDS["h100"])
    assert found.products * 700e12 == pytest.approx(5 * 2 * 64 * 16 * 32)
    assert found.attention * 400e12 == pytest.approx(4 * 2 * 4 * 128 * 128 * 8)
    assert found.memory_bound * 2.8e12 == pytest.approx(5 * 64 * 32 * (2 + 4) + 2 * 32 * 4)
    assert found.exchanged == {"all-reduce": 5 * 64 * 32 * 4}


def test_a_target_as_users_type_it():
    assert cards.parse(" H100:16") == (cards.CARDS["h100"], 16)
    assert cards.parse("t4") == (cards.CARDS["t4"], 1)


@pytest.mark.parametrize("target", ["v100:1", "h100:0", "h100:12", "h100:many", "h100:4096"])
def test_an_unknown_target_is_refused(target):
    assert cli("--config=online:smoke", "--dry_run", f"--target={target}").is_refusal(target)


@pytest.mark.slow
@pytest.mark.skipif(HAS_CUDA, reason="the cuda extra is installed")
def test_without_the_extra_it_says_what_to_install():
    outcome = finish(spawn("--config=online:smoke", "--dry_run", "--target=t4:1"))
    assert outcome.is_refusal("pip install '.[cuda]'")


@needs_cuda
@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="there is a GPU")
def test_with_the_extra_and_no_gpu_a_job_says_so_in_one_line():
    (run, *_) = sorted(ROOT.glob("tests/stored/release_1/teacher-*"))
    outcome = finish(spawn("--mode=sample", f"--run={run}", JAX_PLATFORMS=""))
    assert outcome.status == 0
    assert outcome.err.splitlines() == ["there is no NVIDIA GPU here, so this job runs on the CPU"]


@needs_cuda
@pytest.mark.slow
@pytest.mark.parametrize("preset, target", [("quick", "t4:1"), ("paper", "h100:8")])
def test_two_blocks_compile_fit_and_sum_their_gradient_once(preset, target, tmp_path):
    smaller = "--config.teacher.network.depth=2", f"--config.teacher.latents.encoder={DEFAULT}"
    flags = f"--config=online:{preset}", f"--workdir={tmp_path}", "--dry_run", f"--target={target}"
    outcome = finish(spawn(*flags, *smaller, JAX_DISABLE_MOST_OPTIMIZATIONS="0"))
    assert outcome.status == 0, outcome.err
    assert outcome.out.count(": fits") == 4 and outcome.out.count("by a roofline") == 2
    sums = re.findall(r"all-reduce ([\d.]+) GB.* for ([\d.]+) GB of weights", outcome.out)
    assert len(sums) == (2 if target.endswith(":8") else 0)
    assert all(float(summed) <= 1.2 * float(weights) for summed, weights in sums)
