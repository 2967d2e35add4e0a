"""The models that come with the package."""

import json
import re
import shlex
import shutil

import jax
import pytest
from conftest import ROOT, STORED_TEACHER, cli

import fixedpoint_flow as fpf
from fixedpoint_flow import configs
from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.data import sudoku
from fixedpoint_flow.methods.teacher import TEACHER
from fixedpoint_flow.models.elf import ELF
from fixedpoint_flow.runs import places, workdir
from fixedpoint_flow.scores import judge
from fixedpoint_flow.support import options


@pytest.mark.parametrize("names, most", [(("sotu", "sotu-teacher"), 16e6), (("sudoku",), 6e6)])
def test_they_are_small(names, most):
    assert sum(workdir.size_of(places.PRETRAINED / name) for name in names) <= most


def test_the_search_refuses_a_penalty_that_it_would_not_apply():
    with pytest.raises(ValueError, match="frequency_penalty does not apply"):
        run = fpf.load_run("sudoku")
        fpf.generate(jax.random.key(0), run, 1, prompt="0" * 81, frequency_penalty=1.0)


@pytest.mark.parametrize(
    "name, experiment, stage",
    [
        ("sotu", "scaling:quick", "matching"),
        ("sotu-teacher", "scaling:quick", "teacher"),
        ("sudoku", "sudoku:paper", "teacher"),
    ],
)
def test_they_were_trained_as_their_experiments_say(name, experiment, stage):
    """A setting that was added after their training must be unset, or have its declared default."""
    recipe, stored = configs.read(experiment)[stage], fpf.load_run(name).metadata.config[stage]
    declared = {"network": ELF.options, "loss": TEACHER.loss_options(TEACHER.loss)}
    added_since = dict(configs.flatten({k: options.defaults(v) for k, v in declared.items()}))
    then, now = (dict(configs.flatten(s)) for s in (stored, as_json(recipe.to_dict())))
    unset = {key: None if now[key] is None else added_since.get(key) for key in now}
    assert unset | then == now


@pytest.mark.slow
@pytest.mark.parametrize("passes, least", [(2, 35), (8, 46)])
def test_the_sudoku_solver_solves_most_puzzles_within_its_passes(passes, least, tmp_path):
    puzzles, solutions = zip(*list(sudoku.pairs("sudoku-hard:validation"))[:50], strict=True)
    (file := tmp_path / "puzzles.txt").write_text("\n".join(puzzles).replace("0", ".", 1000))
    flags = "--mode=sample", "--run=sudoku", f"--prompts={file}", f"--num_steps={passes}"
    lines = [json.loads(line) for line in cli(*flags).out.splitlines()]
    assert max(line["passes"] for line in lines) <= passes
    assert sum(a["written"] == b for a, b in zip(lines, solutions, strict=True)) >= least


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
