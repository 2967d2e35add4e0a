"""Which stored run a command finds. Nothing here trains."""

import dataclasses
import json
import shutil

import pytest
from conftest import ROOT
from train_only import pipeline

from fixedpoint_flow import configs
from fixedpoint_flow.config import identity, overrides
from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.runs import manifest, migrations
from fixedpoint_flow.runs.manifest import Manifest

STORED = ROOT / "tests" / "stored"
MATCHING = json.loads((STORED / "release_2" / "runs.json").read_text())["matching"]
FLAGS = [f"{key}={value}" for key, value in MATCHING["overrides"].items()]
CHANGED = {
    "matching:quick": ["teacher.steps=2000"],
    "claims:quick": ["teacher.steps=2000", "online.steps=1800"],
    "online_fast:quick": ["online_fast.loss.student_start=True", "online_fast.loss.max_evals=2"],
}
"""The flags that CHANGELOG.md gives for each preset that has changed."""


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "release_2", tmp_path / "runs"))
    return tmp_path / "runs"


def found(*settings):
    run = pipeline("matching:smoke", ".", *FLAGS, *settings).finished("matching")
    return run and run.path.name


def edit(folder, change):
    stored = json.loads((folder / "manifest.json").read_text())
    change(stored)
    (folder / "manifest.json").write_text(json.dumps(stored))


def of_each_stage(config):
    """What each stage of these settings trains with. A section stands for the built network."""
    for name in config["stages"]:
        section = config[name]
        stored = dict(name=name, kind=section["kind"], config=config, length=8, sample={})
        sizes = {k: v for k, v in section.get("network", {}).items() if v is not None}
        stored["network"] = {"family": "elf", **sizes}
        stored |= dict(latents={"kind": "none"}, flow=section.get("flow", {}))
        stored |= dict(prompts=section.get("prompts"), precision=config["precision"])
        yield identity.training_settings(Manifest.from_json(migrations.upgraded(stored)))


@pytest.mark.parametrize("release", ["release_1", "release_2"])
def test_every_preset_still_names_the_runs_that_it_trained(release):
    for config, then in json.loads((STORED / release / "experiments.json").read_text()).items():
        now = as_json(overrides.load(config, [f"--config.{f}" for f in CHANGED.get(config, ())]))
        assert list(of_each_stage(now)) == list(of_each_stage(then["settings"])), config
        assert then["settings"]["data"].items() <= now["data"].items(), config


@pytest.mark.parametrize(
    "setting",
    ["matching.loss.min_scale=0.2", "matching.critic.updates=2", "matching.seed=5", "seed=5"]
    + ["precision=float32", "matching.network.depth=1", "teacher.flow.time_loc=0.0"]
    + ["teacher.latents.dim=32", "teacher.network.window=0", "data.packing=wrapped"],
)
def test_a_setting_that_shapes_training_asks_for_another_run(setting, workdir):
    flags = [flag for flag in FLAGS if flag.partition("=")[0] != setting.partition("=")[0]]
    assert pipeline("matching:smoke", ".", *flags, setting).finished("matching") is None


def test_other_settings_and_other_words_for_the_same_ones_find_the_run(workdir):
    same = "matching.seed=0", "matching.network.depth=2"
    assert found(*same, "matching.sample.noise_factor=2.0", "eval.seed=3") == MATCHING["folder"]


def test_a_run_from_before_a_setting_existed_has_its_default(workdir):
    def forget(stored):
        stage = stored["config"]["matching"]
        del stage["reuse"], stage["loss"]["rarity"], stored["flow"]["warp"]

    edit(workdir / MATCHING["folder"], forget)
    assert found() == MATCHING["folder"] and found("matching.loss.rarity=0.5") is None


def test_a_run_with_a_removed_option_opens_and_is_not_taken_for_one_without(workdir):
    folder = workdir / MATCHING["folder"]
    assert "mmd_weight" not in dict(
        configs.flatten(manifest.read(folder).config["matching"]["loss"])
    )
    edit(folder, lambda stored: stored["config"]["matching"]["loss"].update(mmd_weight=5.0))
    assert manifest.read(folder).config["matching"]["loss"]["mmd_weight"] == 5 and found() is None


def test_a_copy_and_a_rounded_run_are_not_taken_for_the_run(workdir):
    folder = workdir / MATCHING["folder"]
    shutil.copytree(folder, workdir / "matching-0backup")
    assert found() == folder.name
    edit(folder, lambda stored: stored.update(rounded=True))
    assert found() is None


def test_a_run_from_before_the_limits_on_epochs_keeps_all_its_steps(workdir):
    record = json.loads((workdir / "runs.json").read_text())["autoregressive"]
    config = configs.read("autoregressive:smoke")
    config.autoregressive.update(steps=12, epoch_limit=dict(epochs=1e-3, if_steps=12))
    flags = [f"{k}={v}" for k, v in record["overrides"].items() if not k.endswith(".steps")]
    stages = pipeline(config, ".", *flags)
    assert stages.sized("autoregressive").stages["autoregressive"].steps < 12
    assert stages.finished("autoregressive").path.name == record["folder"]
    limit = dataclasses.asdict(stages.experiment.stages["autoregressive"].epoch_limit)
    edit(
        workdir / record["folder"],
        lambda m: m["config"]["autoregressive"].update(epoch_limit=limit),
    )
    assert pipeline(config, ".", *flags).finished("autoregressive") is None
