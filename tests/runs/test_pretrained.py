"""The two models that come with the package."""

import re
import shlex
import shutil

import jax
import pytest
from conftest import ROOT, STORED_TEACHER, cli

import fixedpoint_flow as fpf
from fixedpoint_flow import configs
from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.methods.teacher import TEACHER
from fixedpoint_flow.models.elf import ELF
from fixedpoint_flow.runs import places, workdir
from fixedpoint_flow.scores import judge
from fixedpoint_flow.support import options


def test_together_they_take_at_most_16_megabytes():
    assert workdir.size_of(places.PRETRAINED) <= 16e6


def test_they_were_trained_as_the_scaling_experiment_says():
    """A setting that was added after their training must be unset, or have its declared default."""
    recipe = configs.read("scaling:quick")
    declared = {"network": ELF.options, "loss": TEACHER.loss_options(TEACHER.loss)}
    added_since = dict(configs.flatten({k: options.defaults(v) for k, v in declared.items()}))
    for name, stage in zip(places.NAMES, ("matching", "teacher"), strict=True):
        stored = fpf.load_run(name).metadata.config[stage]
        then, now = (dict(configs.flatten(s)) for s in (stored, as_json(recipe[stage].to_dict())))
        unset = {key: None if now[key] is None else added_since.get(key) for key in now}
        assert unset | then == now


def test_a_users_run_of_that_name_comes_first_and_a_folder_of_text_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sotu").mkdir()
    assert places.locate("sotu") == places.locate("SOTU") == places.PRETRAINED / "sotu"
    shutil.copy(STORED_TEACHER / "manifest.json", "sotu")
    assert places.locate("sotu").resolve() == tmp_path / "sotu"


@pytest.mark.cpu
def test_the_readmes_sample_is_what_its_command_prints():
    command, shown = re.findall(r"```\w+\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[
        :2
    ]
    printed = cli(*shlex.split(command)[1:]).out.splitlines()
    # Another CPU's rounding may tip a near tie in one of the three.
    assert len(printed) == 3 and len(set(printed) & set(shown.splitlines())) >= 2


@pytest.mark.slow
def test_the_student_has_half_of_a_bigrams_gppl():
    run = fpf.load_run("sotu")
    scores = fpf.score(run.texts(fpf.generate(jax.random.key(1), run, 64)), protocol="text")
    assert scores["gppl"] < 328 and scores["entropy"] > 3.2


@pytest.mark.slow
def test_scoring_one_writes_nothing_in_the_package(tmp_path, monkeypatch):
    monkeypatch.setattr(judge, "_TOKENS_A_BATCH", 64)  # Or most of each batch would be padding.
    before = sorted(places.PRETRAINED.rglob("*"))
    flags = "--num_steps=1", "--num_samples=4", f"--workdir={tmp_path}"
    assert "bigram" in cli("--mode=evaluate", "--run=sotu", *flags).out
    assert list(tmp_path.glob("scores-*/report.html"))
    assert sorted(places.PRETRAINED.rglob("*")) == before
