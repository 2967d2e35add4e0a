"""Each setting takes effect or is refused, and the defaults are sound."""

import jax
import numpy as np
import pytest
from conftest import ROOT, cli
from train_only import pipeline

import fixedpoint_flow as fpf
from fixedpoint_flow import configs, presets
from fixedpoint_flow.config import overrides
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.data import markov
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.networks import gpt2, pretrained
from fixedpoint_flow.runs.sampler_settings import sampler_settings
from fixedpoint_flow.spaces.table import EmbeddingTable
from fixedpoint_flow.training import effects, optimizer
from fixedpoint_flow.training.pipeline import Pipeline

STORED = ROOT / "tests/stored/release_2"
SMALL_TEXT = "data.source=markov", "data.length=16"


def flagged(config, workdir, *settings):
    given = overrides.load(config, [f"--config.{setting}" for setting in settings])
    origin = {"overridden": [setting.partition("=")[0] for setting in settings]}
    return Pipeline(Experiment.parse(given, origin), workdir)


@pytest.mark.parametrize("preset", presets.PRESETS)
def test_matchings_student_warms_up_after_the_head_start(preset):
    stage = Stage.parse("matching", presets.matching(preset).to_dict())
    wait, warmup = stage.auxiliaries["critic"].head_start, int(stage.warmup_share * stage.steps)
    rule, one = (
        optimizer.make_optimizer(stage, devices.make_mesh(), "float32"),
        {"b": np.ones(1, np.float32)},
    )

    def update(state, _):
        change, state = rule.update(one, state, one)
        return state, -change["b"][0] / stage.adam_rate

    rates = jax.lax.scan(update, rule.init(one), length=wait + warmup + 1)[1]
    np.testing.assert_allclose(rates, [0] * wait + [*np.linspace(0, 1, warmup + 1)], atol=1e-3)


@pytest.mark.slow
def test_the_held_out_text_shapes_neither_the_prior_nor_the_table(tmp_path, monkeypatch):
    embeddings = np.random.RandomState(0).normal(size=(len(markov.WORDS) + 1, 8))
    monkeypatch.setattr(pretrained, "input_embeddings", lambda name: embeddings)
    monkeypatch.setattr(EmbeddingTable, "check", lambda *_: None)
    settings = {"data.tokenizer": "markov", "compute.watch.times": 0, "teacher.steps": 1}
    settings |= {"teacher.latents.kind": "table", "teacher.network.decoder": "nearest"}
    settings |= {"teacher.network.depth": 1, "teacher.adam_rate": 1e-12}
    runs = []
    for ending in ("ba", "ro"):
        lines = [" ".join(markov.WORDS)] * 19 + [" ".join([ending] * len(markov.WORDS))]
        (file := tmp_path / f"{ending}.txt").write_text("\n".join(lines))
        runs.append(fpf.train("teacher:smoke", settings | {"data.source": file}, workdir=tmp_path))
    np.testing.assert_array_equal(*(run.constants["table"] for run in runs))
    for run in runs:
        np.testing.assert_allclose(run.model.params["unembed_bias"], -np.log(24), atol=0.06)


def sized(config, stage, workdir, *settings):
    stages = flagged(config, workdir, *SMALL_TEXT, *settings)
    return stages.sized(stage).stages[stage], stages.corpus


def test_paper_trains_for_five_epochs_of_its_text(tmp_path):
    for name in ("teacher", "online"):
        stage, corpus = sized("online:paper", name, tmp_path)
        assert stage.steps == 5 * (len(corpus.split.train) // 14) // 512 == 128
        assert stage.ema**stage.steps < 1e-3
    assert sized("online:paper", "teacher", tmp_path, "teacher.epochs=10")[0].steps == 257
    for steps in (95_085, 200_000):
        assert (
            sized("online:paper", "teacher", tmp_path, f"teacher.steps={steps}")[0].steps == steps
        )


@pytest.mark.slow
def test_epochs_takes_the_place_of_the_steps_in_one_of_our_files(tmp_path):
    flags = "--config.stages=('teacher',)", "--config.teacher.epochs=0.01"
    outcome = cli("--config=prompted:smoke", f"--workdir={tmp_path}", "--dry_run", *flags)
    assert "teacher: to train, 3 updates of 32 x 16 tokens" in outcome.out, outcome.err


def test_steps_that_a_file_sets_are_not_limited(tmp_path):
    config = presets.experiment("paper", presets.teacher)
    config.teacher.steps, config.data.source, config.data.length = 200_000, "markov", 16
    stages = pipeline(config, tmp_path)
    assert stages.sized("teacher").stages["teacher"].steps == 200_000


@pytest.mark.parametrize(
    "config, name, most",
    [
        ("online:gpu", "teacher", 30),
        ("online:gpu", "online", 30),
        ("sdtt:gpu", "sdtt", 30),
        ("autoregressive:gpu", "autoregressive", 2),
        ("autoregressive:quick", "autoregressive", 2),
    ],
)
def test_a_preset_makes_a_limited_number_of_passes_over_a_small_text(config, name, most, tmp_path):
    stage, corpus = sized(config, name, tmp_path)
    assert 0.95 * most < stage.steps * stage.batch_size / corpus.train.per_epoch <= most


@pytest.mark.parametrize("preset", ["quick", "gpu", "paper"])
def test_online_fast_starts_its_teacher_cold(preset):
    assert not configs.read(f"online_fast:{preset}").online_fast.loss.student_start


@pytest.mark.parametrize(
    "config, settings",
    [
        ("matching", ["matching.sample.guidance=5"]),
        ("matching", ["teacher.network.decoder=head", "matching.loss.temperature=0.7"]),
        ("matching", ["teacher.flow.guidance_max=3"]),
        ("online", ["teacher.network.decoder=nearest", "teacher.decoder_share=0.3"]),
        ("online", ["teacher.network.decoder=nearest", "online.decoder_noise=2"]),
        ("online", ["online.sample.temperature=0.5"]),
        ("online", ["teacher.network.prior_weight=1"]),
        ("online", ["teacher.latents.encoder=other"]),
        ("online", ["teacher.epochs=2", "teacher.steps=9"]),
        ("online", ["stages=('teacher',)", "online.steps=9"]),
        ("online", [f"teacher.run={STORED / 'teacher-cf9d436a3a'}", "teacher.steps=9"]),
        ("teacher", [f"teacher.init={STORED / 'teacher-cf9d436a3a'}", "teacher.network.depth=9"]),
        ("teacher", ["data.column=body"]),
        ("teacher", [f"data.source={STORED / 'store'}", "data.unit=file"]),
        ("elf_star", ["elf_star.objective=regression", "elf_star.loss.cold_share=0.9"]),
        ("autoregressive", ["autoregressive.eval_steps=(2,)"]),
        ("mdlm", ["mdlm.optimizer=adam", "mdlm.muon_rate=0.1"]),
    ],
    ids=lambda value: value[-1].partition("=")[0] if isinstance(value, list) else value,
)
def test_a_flag_that_nothing_reads_is_refused(config, settings, tmp_path):
    flags = (f"--config.{setting}" for setting in settings)
    outcome = cli(f"--config={config}:smoke", f"--workdir={tmp_path}", "--dry_run", *flags)
    assert outcome.status == 1
    assert f"{settings[-1].partition('=')[0]} would have no effect" in outcome.err


def test_so_is_such_a_value_in_a_file(tmp_path):
    config = configs.read("matching:smoke")
    config.matching.sample.guidance = 1.5
    with pytest.raises(ValueError, match="matching.sample.guidance would have no effect"):
        fpf.train(config, workdir=tmp_path)


@pytest.mark.slow
def test_no_preset_of_ours_or_example_is_refused(monkeypatch):
    monkeypatch.setattr(pretrained, "architecture", lambda _: gpt2.GPT2(9, 9, 1, 8, 2))
    examples = (ROOT / f"examples/own_{name}.py" for name in ("loss", "method", "network"))
    for file in [*(ROOT / "experiments").glob("[!_]*.py"), *examples]:
        for preset in presets.PRESETS:
            experiment = pipeline(f"{file}:{preset}", "unused").experiment
            experiment.refuse_unknown_keys()
            effects.refuse_unused(experiment, experiment.needed)


@pytest.mark.parametrize("preset, usual", [("smoke", 0.0), ("paper", 0.75)])
def test_a_chosen_renoise_holds_in_two_steps(preset, usual):
    stored = fpf.load_run(STORED / "online-3d2a403e06")

    def in_two_steps(stages):
        run = stored.amended(sample=stages.experiment.stages["online"].sample)
        return sampler_settings(run, num_steps=2)["renoise"]

    config = configs.read(f"online:{preset}")
    assert in_two_steps(pipeline(config, "unused")) == usual
    assert in_two_steps(flagged(config, "unused", "online.sample.renoise=1.0")) == 1.0
    both = "online.sample.renoise=0.5", "online.sample.renoise_two_steps=0.75"
    assert in_two_steps(flagged(config, "unused", *both)) == 0.75
    config.online.sample.renoise = 0.5
    assert in_two_steps(pipeline(config, "unused")) == 0.5


def test_a_limit_on_epochs_keeps_the_ema_that_a_users_file_sets(tmp_path):
    config = configs.read("teacher:smoke")
    config.teacher.epoch_limit = dict(epochs=0.05, if_steps=config.teacher.steps)

    def ema():
        return pipeline(config, tmp_path).sized("teacher").stages["teacher"].ema

    assert ema() < config.teacher.ema
    config.teacher.ema = 0.97
    assert ema() == 0.97
