"""The presets that are too large to train here: their values, and their code paths."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from conftest import ROOT, cli
from jax._src.cudnn import fused_attention_stablehlo
from train_only import pipeline

from fixedpoint_flow import configs, presets
from fixedpoint_flow.config import overrides
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.core import chips
from fixedpoint_flow.core.chips import Chip
from fixedpoint_flow.evaluation import held_out
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.models.elf import ELF
from fixedpoint_flow.networks import gpt2, pretrained, untrained
from fixedpoint_flow.scores.judge import DEFAULT
from fixedpoint_flow.spaces.contextual import HiddenStates
from fixedpoint_flow.studies import catalogue
from fixedpoint_flow.training import building, cost
from fixedpoint_flow.training.progress import read_metrics
from fixedpoint_flow.training.step import TrainStep

STAGES = ("teacher", "elf_star", "offline", "online")
EVERY_STAGE = {
    "steps": 5 * (9_737_184 // 512),
    "batch_size": 512,
    "muon_rate": 2e-3,
    "adam_rate": 2e-3,
    "warmup_share": 0.5 / 5,
    "decay_share": 0,
    "clip_norm": 1,
    "ema": 0.9999,
    "decoder_noise": 5,
}
PAPER = {
    "data.length": 1024,
    "data.packing": "wrapped",
    "eval.judge": "openai-community/gpt2-large",
    "teacher.network.size": "B",
    "teacher.network.bottleneck": 128,
    "teacher.network.time_scale": 1,
    "teacher.latents.encoder": "openai-community/gpt2-large",
    "teacher.latents.mean": -0.00913376,
    "teacher.latents.std": 0.92501096,
    "teacher.flow.noise_scale": 2,
    "teacher.flow.time_loc": -1.5,
    "teacher.flow.time_scale": 0.8,
    "teacher.flow.guidance_min": 0.5,
    "teacher.flow.guidance_max": 5,
    "teacher.decoder_share": 0.2,
    "teacher.loss.self_cond_share": 0.5,
    "teacher.sample.guidance": 3,
    "teacher.sample.churn": 1.5,
    "teacher.sample.random_grid": True,
    "elf_star.loss.max_evals": 20,
    "elf_star.loss.solver": "anderson",
    "elf_star.sample.churn": 0,
    "elf_star.sample.warm_start": False,
    "offline.loss.max_evals": 1,
    "offline.loss.diagonal_share": 0.4,
    "online.loss.max_evals": 8,
    "online.loss.diagonal_share": 0.5,
    "online.loss.full_jump_share": 1 / 32,
    "online.decoder_share": 0.1,
    "online.sample.guidance": 5,
    "online.sample.renoise": 1,
    "online.sample.renoise_two_steps": 0.75,
} | {f"{stage}.{key}": value for stage in STAGES for key, value in EVERY_STAGE.items()}


@pytest.mark.parametrize("preset", presets.PRESETS)
def test_every_experiment_has_sound_settings(preset):
    for file in (ROOT / "experiments").glob("[!_]*.py"):
        loaded = overrides.load(f"{file}:{preset}")
        catalogue.needs(Experiment.parse(loaded))
        assert as_json(loaded) == as_json(overrides.load(f"{file.stem}:{preset}"))


def test_the_paper_preset_has_the_papers_values():
    found = dict(configs.flatten(overrides.load("frontier:paper")))
    assert {key: found[key] for key in PAPER} == PAPER


def test_the_fast_route_shares_the_teacher_and_takes_a_quarter_of_the_papers_flops(tmp_path):
    flops, teachers = {}, []
    for name in ("online", "online_fast"):
        experiment = pipeline(f"{name}:paper", tmp_path).experiment
        teachers.append(experiment.given["teacher"])
        student, stage = ELF.build({}, {}), experiment.stages[name]
        large = HiddenStates(
            pretrained.Pretrained(None, gpt2.GPT2(50257, 1024, 36, 1280, 20)), 0, 1, None
        )
        networks = building.Networks(student, student, large, {})
        flops[name] = stage.steps * cost.update_flops(stage, networks, 1024)
    assert teachers[0] == teachers[1] and flops["online_fast"] <= flops["online"] / 4


@pytest.mark.slow
@pytest.mark.parametrize("stage", [*STAGES, "matching"])
@pytest.mark.parametrize(
    "chip, kernel",
    [(Chip("cuda", 9.0), "__cudnn$fmhaSoftmaxBackward"), (Chip("tpu"), "tpu_custom_call")],
)
def test_the_papers_update_lowers_with_the_chips_own_attention(
    chip, kernel, stage, tmp_path, monkeypatch
):
    """One block and a small encoder stand for the many, which only repeat the same operations."""
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91200)
    smaller = "teacher.network.depth=1", f"teacher.latents.encoder={DEFAULT}"
    stages = pipeline(f"{'frontier' if stage in STAGES else stage}:paper", tmp_path, *smaller)
    with chips.assume(chip):
        _, networks = building.abstract(stages.experiment, stage, 50257)
        traced = TrainStep(
            stages.experiment.stages[stage], networks, 1024, devices.make_mesh()
        ).trace()
        program = traced.lower(lowering_platforms=(chip.platform,)).as_text()
    assert kernel in program and "bf16" in program
    assert "1024x50257x" not in program and "1036x1036x" not in program


@pytest.mark.slow
def test_contextual_latents_and_the_full_decoder_train(tmp_path):
    (text := tmp_path / "a.txt").write_text("The harbour froze early that year.\n" * 40)
    untrained.write_gpt2(gpt2.GPT2(50257, 16, depth=1, width=16, heads=2), tmp_path / "encoder")
    reduced = {
        "data.source": text,
        "data.tokenizer": DEFAULT,
        "data.length": 8,
        "teacher.network.size": "XXS",
        "teacher.latents.encoder": tmp_path / "encoder",
        "teacher.latents.mean": 0.0,
        "teacher.latents.std": 1.0,
        "teacher.reuse": 2,
        "teacher.steps": 3,
        "teacher.batch_size": 8,
        "teacher.group_size": 4,
        "compute.log_every": 1,
        "compute.watch.times": 0,
    }
    stages = pipeline("teacher:gpu", tmp_path, *(f"{k}={v}" for k, v in reduced.items()))
    run = stages.variant(teacher={"optimizer": "adam"}).run("teacher")
    assert run.model.network.latent_dim == 16
    decoder = [line["decoder"] for line in read_metrics(run.path)]
    assert decoder[-1] < decoder[0] == pytest.approx(np.log(50257), abs=0.1)
    scoring = dataclasses.replace(stages.experiment.eval, judge=DEFAULT, num_samples=2)
    ids = run.ids(stages.corpus.held_out_rows(2))
    logits = jax.jit(type(run.model).decode)(run.model, run.latents(ids), run.usual_cond)
    assert held_out.decoded(run, Evaluator(scoring, stages.corpus)) == np.mean(
        logits.argmax(-1) == ids
    )
    sample = cli("--mode=sample", f"--run={run.path}", "--num_steps=1", "--num_samples=1")
    assert len(json.loads(sample.out)["tokens"]) == 8
