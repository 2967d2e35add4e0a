"""Every benchmark runs at a tiny size. No test judges a time."""

import importlib
import json
import math
from pathlib import Path

import numpy as np
import pytest
from conftest import BIGRAM, finish, spawn

pytestmark = pytest.mark.slow


def lines(benchmark, *flags, patch="", **environment):
    """The JSON that a benchmark prints. `patch` is Python that runs before its `main`."""
    code = f"import sys; sys.path.insert(0, 'benchmarks'); import {benchmark}; {patch}; "
    code += f"{benchmark}.app.run({benchmark}.main)"
    program = ["-c", code] if patch else [f"benchmarks/{benchmark}.py"]
    outcome = finish(spawn(*flags, program=program, **environment))
    assert outcome.status == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


def test_speed_with_no_download():
    """The cases left out differ from these in a stage's name or a count of steps."""
    cases = "pass,update_online_reuse,generate_1,score"
    flags = "--size=tiny", f"--case={cases}", "--rounds=1", "--seconds=0"
    found = lines("speed", *flags, HF_HUB_OFFLINE="1")
    assert len(found) == 4 and all(line["flops"] > 0 for line in found)
    losses = [line["loss"] for line in found if line["case"].startswith("update")]
    assert len(losses) == 1 and all(map(math.isfinite, losses))


def test_speed_against_itself():
    flags = "--size=tiny", "--case=pass", "--peer=self", "--rounds=6", "--seconds=0", "--cores=1"
    (line,) = lines("speed", *flags)
    assert 0 < line["speedup_low"] <= line["speedup"] <= line["speedup_high"]
    assert line["flops"] == line["peer_flops"] and line["share_of_multiply_rate"] > 0


def test_a_speedup_ignores_spells_that_slow_both_sides(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    turns = importlib.import_module("turns")
    spells = np.random.RandomState(0).uniform(1, 3, 9)
    ratios = np.array([1.0, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.7, 9.0])
    ours, theirs = ([{"seconds": s} for s in side] for side in (spells, spells * ratios))
    # Of nine values, the second and the eighth hold the median with a probability of 96%.
    expected = {"speedup": 1.4, "speedup_low": 1.1, "speedup_high": 1.7}
    assert turns.speedup(ours, theirs) == pytest.approx(expected)


def test_latency():
    (line,) = lines("latency", "--size=tiny", "--length=8", "--texts=2", "--rounds=1")
    ratio = line["left_to_right_seconds"] / line["flow_map_seconds"]
    assert line["speedup"] == pytest.approx(ratio, rel=0.01)


@pytest.mark.cpu
def test_kernels():
    found = lines(
        "by_kernel", "--config=teacher:smoke", "--config.teacher.batch_size=4", "--calls=1"
    )
    assert {"products", "products of Muon", "reductions"} <= {line["kind"] for line in found}
    assert sum(line["share"] for line in found) == pytest.approx(1, abs=0.01)


def test_speed_names_the_cases_that_it_had_no_time_for():
    found = lines("speed", "--size=tiny", "--case=pass,score", "--minutes=0")
    assert found == [{"size": "tiny", "out_of_time": ["pass", "score"]}]


def test_prepare():
    (line,) = lines("prepare", "--megabytes=1")
    assert line["megabytes"] == 1 and line["tokens_per_second"] > 0


def test_calibration(tmp_path):
    flags = f"--workdir={tmp_path}", "--comparisons=3", "--steps=20", "--num_steps=32", "--trials=2"
    bigrams = "train = calibration.train; "
    bigrams += f"calibration.train = lambda _, *a, **k: train({str(BIGRAM)!r}, *a, **k)"
    spread, *alike, brief = lines("calibration", *flags, patch=bigrams)
    assert [(line["seeds"], line["comparisons"]) for line in alike] == [(1, 3), (2, 3), (3, 3)]
    assert spread["spread_of_log_sol"] > 0 and "32" in brief["a_tenth_of_the_updates"]


def test_latents(tmp_path):
    flags = "--config=teacher:smoke", f"--workdir={tmp_path}", "--tokens=4096"
    scale, rank, token, *by_time = lines("latents", *flags)
    assert scale["rms_later"] == rank["variance_within_rank"]["32"] == 1
    assert token["variance_from_the_token"] == 1
    read = [line["read"] for line in by_time]
    assert read == sorted(read) and read[0] < 0.5 and read[-1] == 1
