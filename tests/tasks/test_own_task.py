"""A user's task from its file to a verdict, with best of n and held-out files."""

import json
import runpy
import shutil

import jax
import numpy as np
import pytest
from conftest import BIGRAM, ROOT, cli

import fixedpoint_flow as fpf
from fixedpoint_flow import presets
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.runs import writer
from fixedpoint_flow.training import effects

KEY = jax.random.key(0)
ECHO = """
import itertools
from fixedpoint_flow import presets

def halves():
    for half in map("".join, itertools.product("abcdef", repeat=3)):
        yield half + "...", half + half

def check(prompts, samples, references):
    return {"repeated": [bool(sample) and sample[:3] == sample[3:] for sample in samples]}

def get_config(preset="smoke"):
    config = presets.task(preset, "mdlm", source=halves, packing="aligned", length=6, scores=check)
    config.mdlm.update(steps=STEPS, eval_steps=(1,))
    config.compute.watch.times = 1
    return config
"""


def results(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def echo(once):
    """A folder with the experiment, and a workdir with a long run and a short one."""

    def make(folder):
        folder.mkdir()
        (folder / "mine.py").write_text(ECHO.replace("STEPS", "400"))
        flags = f"--config={folder}/mine.py", f"--workdir={folder}/runs", "--sweep=mdlm.steps=400,4"
        return cli(*flags).folder.parent.parent

    folder = once("echo", make)
    runs = sorted(folder.glob("runs/mdlm-*"), key=lambda run: fpf.load_run(run).metadata.step)
    return folder / "mine.py", *runs


@pytest.mark.slow
def test_the_table_has_the_users_score_beside_real_text_and_no_judge(echo):
    _, short, long = echo
    real, row = results(long)
    assert real["repeated"] == 100 and row["repeated"] >= 90 > 30 > results(short)[1]["repeated"]
    assert (
        row["repeated_interval"][0] < row["repeated"] == row["exact_match"] and "judge" not in row
    )
    sample = json.loads((long / "samples.jsonl").read_text().splitlines()[0])
    assert sample["text"][:3] == sample["prompt"][:3]
    watched = json.loads((long / "metrics.jsonl").read_text().splitlines()[-1])
    assert watched["held_out_loss"] < 0.5 and len(watched["samples"]) == 4
    assert "repeated" in cli("--mode=list", f"--workdir={long.parent}").out


@pytest.mark.slow
def test_compare_gives_a_verdict_by_the_users_score_and_needs_their_code(echo, tmp_path):
    _, short, long = echo
    job = "--mode=compare", f"--run={short}", f"--run={long}", f"--workdir={tmp_path}", "--trials=2"
    assert cli(*job).is_refusal("function check", "--trust_code")
    outcome = cli(*job, "--trust_code")
    row = results(outcome.folder)[-1]
    assert row["verdict"] == "better" and row["held_out"] == "test" and row["difference"] > 60
    assert "is better at 1 pass" in outcome.out
    assert "repeated" in (outcome.folder / "tables/table1.tex").read_text()
    assert cli(*job, "--trust_code", "--rank_by=valid").is_refusal("repeated, exact_match")


@pytest.mark.slow
def test_a_test_file_is_scored_whole_whatever_it_holds(echo, tmp_path):
    config, _, long = echo
    run = shutil.copytree(long.parent, tmp_path / "runs") / long.name
    rows = [f"ab{c}...\tab{c}ab{c}" for c in "abcd"] + [f"c{c}a...\tc{c}afff" for c in "abcd"]
    (file := tmp_path / "test.tsv").write_text("\n".join([*rows, "ab!...\tab!ab!", "abc.\tabcd"]))
    flags = f"--run={run}", f"--config={config}", f"--source={file}", f"--workdir={tmp_path}"
    outcome = cli("--mode=evaluate", *flags, "--column=0", "--target_column=1")
    row = results(run)[-1]
    assert (row["num_samples"], row["exact_match"], row["repeated"]) == (10, 40, 80), outcome.err
    assert "unanswered: 2 of the 10" in outcome.out and "sources are in the training" in outcome.out
    assert (
        "targets are in the training" not in outcome.out and "Only 50% of the real" in outcome.out
    )
    assert [results(copy) for copy in tmp_path.glob("scores-*")] == [results(run)]


@pytest.mark.slow
def test_best_of_n_counts_every_pass_and_finds_more_right_answers(echo):
    config, short, long = echo

    def solved(path, **options):
        run = fpf.load_run(path, config=config)
        found = fpf.generate_texts(KEY, run, 64, prompt="abc...", num_steps=1, **options)
        assert all(sample["written"].startswith("abc") for sample in found)
        return np.mean([s["written"] == "abcabc" for s in found]), {s["passes"] for s in found}

    (plain, one), (surest, rated), (checked, all_passes) = (
        solved(long, temperature=10.0, **options)
        for options in ({}, {"best_of": 4}, {"best_of": 4, "choose_by": "score"})
    )
    assert (one, rated, all_passes) == ({1}, {8}, {4})
    assert plain < 0.7 and plain + 0.1 < surest <= checked
    line = cli(
        "--mode=sample",
        f"--run={short}",
        "--prompt=abc...",
        "--num_samples=1",
        "--best_of=2",
        "--num_steps=1",
    )
    assert json.loads(line.out)["passes"] == 4
    job = "--mode=sample", f"--run={short}", "--prompt=abc...", "--choose_by=score"
    assert cli(*job).is_refusal("without best_of") and cli(*job, "--best_of=2").is_refusal(
        "--config"
    )


def test_the_best_draw_is_kept_for_each_row_and_the_first_wins_a_tie():
    merits = iter(np.array([[0, 5, 1], [2, 5, 0], [1, 0, 3]]))
    numbers = iter(range(3))

    def draw(key):
        return (np.full((3, 2), next(numbers)), np.full(3, 2)), next(merits)

    rows, passes = writer.best_of(KEY, 3, draw)
    assert rows[:, 0].tolist() == [1, 0, 2] and passes.tolist() == [6] * 3


@pytest.mark.slow
def test_whole_examples_get_no_judge_and_a_run_follows_its_held_out_files(tmp_path):
    texts = [
        "".join("ab"[i % 2] for i in range(n)) + "c" * k for n in range(1, 7) for k in range(3)
    ]
    for name, own in [("train", texts), ("dev", ["ab", "x"]), ("test", ["abc"]), ("other", ["ba"])]:
        (tmp_path / f"{name}.txt").write_text("\n".join(own))
    data = dict(source="train.txt", validation="dev.txt", test="test.txt")
    flags = [f"--config.data.{key}={tmp_path / name}" for key, name in data.items()]
    flags += ["--config.data.packing=examples", "--config.data.tokenizer=characters"]
    job = (
        f"--config={BIGRAM}",
        f"--workdir={tmp_path}/runs",
        "--config.compute.watch.times=1",
        *flags,
    )
    run = cli(*job).folder
    row = results(run)[-1]
    assert 0 < row["unique"] <= 100 and 0 < row["novel"] < 100 and "sol" not in row
    written = (run / "outputs/row1-teacher-1.txt").read_text().splitlines()
    assert len(written) == row["num_samples"] and set("".join(written)) == set("abc")
    assert cli(*job, "--config.eval.judge=markov").is_refusal("no effect", "use_judge")
    assert cli(*(flag.replace("test.txt", "other.txt") for flag in job)).folder == run
    again = cli("--mode=evaluate", f"--run={run}", f"--config={BIGRAM}", "--held_out=test")
    assert "test text of other.txt" in again.out


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("bool(sample) and", "sample[0] and", ("mine.py, line 10", "must score any text")),
        ('"repeated"', '"passes"', ("cannot be named passes",)),
        (
            '"mdlm", source',
            '"mdlm", "autoregressive", source',
            ("left to right", "data.packing=pairs"),
        ),
        ("length=6", 'length=6, blanks="?"', ("216 of the 216", "halves(), example 1, example 2")),
    ],
)
def test_a_fault_in_the_task_stops_the_job_before_any_training(old, new, words, tmp_path):
    (tmp_path / "mine.py").write_text(ECHO.replace("STEPS", "4").replace(old, new))
    assert cli(f"--config={tmp_path}/mine.py", f"--workdir={tmp_path}").is_refusal(*words)
    assert not list(tmp_path.glob("mdlm-*"))


@pytest.mark.parametrize("preset", presets.PRESETS)
def test_every_method_has_settings_for_a_task(preset):
    config = presets.task(preset, *fpf.METHODS, source="a.tsv", packing="pairs", length=16)
    experiment = Experiment.parse(config.to_dict())
    assert set(experiment.needed) == set(fpf.METHODS)
    experiment.refuse_unknown_keys()
    effects.refuse_unused(experiment, experiment.needed)


def test_the_example_has_a_checker_that_accepts_its_own_answers_alone():
    example = runpy.run_path(str(ROOT / "examples/own_task.py"))
    puzzle, square = next(example["puzzles"]())
    found = example["check"]([puzzle] * 3, [square, square[1] + square[0] + square[2:], ""], [])
    assert found == {"solved": [True, False, False], "right_lines": [10, 8, 0]}
    Experiment.parse(example["get_config"]().to_dict()).refuse_unknown_keys()
