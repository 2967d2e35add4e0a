"""The main job in the smoke preset, and what is refused before it starts."""

import json
import shutil

import jax
import numpy as np
import pytest
from conftest import STORED_ONLINE, STORED_RUNS, UNMATCHED, cli, finish, spawn

import fixedpoint_flow as fpf
from fixedpoint_flow.data import markov
from fixedpoint_flow.training.progress import read_metrics


def stored(run, name):
    return json.loads((run / f"{name}.json").read_text())


def test_the_table_has_the_controls_the_teacher_and_the_student(online):
    rows = {(row["model"], row["steps"]): row for row in stored(online, "results")}
    controls = [(name, None) for name in ("data", "unigram", "bigram", "trigram")]
    models = [("teacher", n) for n in (1, 2, 4, 32)] + [("online", n) for n in (1, 2, 4)]
    assert list(rows) == controls + models
    assert [rows[key]["passes"] for key in models] == [steps + 1 for _, steps in models]
    for key in [("teacher", 32), ("online", 1)]:
        for score in ("sol", "gppl"):
            assert rows["data", None][score] < rows[key][score] < rows["unigram", None][score]


@pytest.mark.slow
def test_a_teacher_and_its_student_halve_the_unigrams_perplexity(tmp_path):
    """After the preset's 500 updates, whether they do still depends on the rows that they drew."""
    student = fpf.train(
        "online:smoke", {"teacher.steps": 1500, "compute.watch.times": 0}, workdir=tmp_path
    )
    teacher, (start, steps) = (
        fpf.load_run(tmp_path / student.manifest["teacher"]["id"]),
        markov.chain(),
    )
    real = fpf.score(student.texts(markov.chain().sample(0, 128, 16)), judge="markov")
    for run, num_steps in [(teacher, 32), (student, 1)]:
        texts = run.texts(fpf.generate(jax.random.key(0), run, 128, num_steps=num_steps))
        scores = fpf.score(texts, judge="markov")
        assert real["gppl"] < scores["gppl"] < np.exp(-start @ np.log(steps) @ start) / 2
        assert scores["entropy"] == pytest.approx(real["entropy"], abs=0.3)


def test_the_student_names_its_teacher_and_logs_its_loss(online, teacher):
    ours, theirs = stored(online, "manifest"), stored(teacher, "manifest")
    assert ours["teacher"] == {k: theirs[k] for k in ("id", "kind", "step", "digest", "teacher")}
    log = read_metrics(teacher)
    assert log[-1]["step"] == theirs["step"] and log[-1]["loss"] < log[0]["loss"]
    assert list((teacher / "events").iterdir())


def test_the_same_command_trains_nothing_even_in_a_moved_workdir(online, teacher, tmp_path):
    for name in (online.name, teacher.name, "data", "scores"):
        shutil.copytree(online.parent / name, tmp_path / name)
    outcome = cli("--config=online:smoke", f"--workdir={tmp_path}")
    assert outcome.folder == tmp_path / online.name
    assert outcome.err.count("is already trained") == 2


@pytest.mark.slow
def test_the_offline_route_shares_the_teacher_and_scores_each_stage(on_stored):
    chain = "teacher", "elf_star", "offline"
    outcome = on_stored("offline", ["offline"], *(f"--config.{n}.eval_steps=(2,)" for n in chain))
    scored = {row["model"]: row.get("run") for row in stored(outcome.folder, "results")}
    assert [scored[name] for name in chain] == [STORED_RUNS[name]["folder"] for name in chain]


def test_a_third_stage_names_the_whole_chain(prompted):
    (teacher,) = prompted.parent.glob("teacher-*")
    middle = stored(prompted, "manifest")["teacher"]
    assert (middle["kind"], middle["teacher"]["id"]) == ("online", teacher.name)


@pytest.mark.slow
def test_langflow_learns_and_can_be_distilled(smoke, trained):
    flags = UNMATCHED, "--config.langflow_online.eval_steps=(4,)"
    rows = stored(smoke("langflow_online", *flags, reusing=[trained("langflow")]).folder, "results")
    best = {row["model"]: row["gppl"] for row in rows}
    assert max(best["langflow"], best["langflow_online"]) < best["unigram"]


@pytest.mark.cpu
def test_a_student_samples_without_its_teacher(online, tmp_path):
    run, file = shutil.copytree(online, tmp_path / "alone"), tmp_path / "samples.jsonl"
    flags = ["--mode=sample", f"--run={run}", "--num_steps=2", "--num_samples=32", "--seed=3"]
    printed = finish(spawn(*flags)).out
    assert cli(*flags, f"--output={file}").status == 0 and file.read_text() == printed
    samples = [json.loads(line) for line in printed.splitlines()]
    assert len({sample["text"] for sample in samples}) == 32
    assert samples[0]["text"].split() == [markov.WORDS[i] for i in samples[0]["tokens"]]


def test_evaluate_repeats_the_runs_own_figures(online, teacher, tmp_path):
    for name in (online.name, "data"):
        shutil.copytree(online.parent / name, tmp_path / name)
    outcome = cli("--mode=evaluate", f"--run={tmp_path / online.name}", "--num_steps=4")
    assert "gPPL at data entropy" in outcome.out
    before, after = stored(online, "results")[-1], stored(tmp_path / online.name, "results")[-1]
    assert before.items() <= after.items()


MISTAKES = {
    "--config.teacher.step=3": "did you mean teacher.steps",
    "--config=online:quik": "unknown preset 'quik'",
    "--config=onlin": "no experiment onlin",
    "--config.online.steps=0": "online.steps must be a whole number",
    "--config.online.ema=1.5": "online.ema must be from 0",
    "--config.teacher.muon_rate=nan": "muon_rate",
    "--config.online.steps=many": "many",
    "--config.online.batch_size=7": "multiple of",
    "--config.online.loss.solver=newton": "picard, anderson",
    "--config.data.source=absent.txt": "no such file",
    "--config.data.length=60000": "too short",
    "--config.data.length=100000": "from 4 to 65536",
    "--config.teacher.run=absent": "no run at absent",
    "--config.eval.judge=tests": "has no",
    "--num_steps=2": "does not apply",
    "--workdir=gs://bucket/runs": "is a URL",
    "--config.data.source=S3://bucket/a.txt": "is a URL",
    "--config.teacher.run=gs://bucket/teacher": "is a URL",
    "--target=h100:8": "needs --dry_run",
    "--coordinator=localhost": "together",
    "--workdri=x": "workdri",
    "--sweep=online.steps=5,0": "online.steps",
    "--config.seed=1 --config.seed=2": "--config.seed is given twice",
    "--device_memory 1 -device_memory=2": "--device_memory is given twice",
    "--config.seed=1 --sweep=seed=2,3": "seed is given twice",
    "--config=refinement:smoke --config.study.iterations=(0,)": "study.iterations must be",
    "--config=oracle:smoke --config.data.packing=wrapped": "the oracle needs",
    "--config=frontier:smoke --config.study.models=('x',)": "study.models may hold",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_one_line_before_any_training(mistake, tmp_path):
    usual = {"--config": "online:smoke", "--workdir": tmp_path}
    others = (f"{flag}={value}" for flag, value in usual.items() if f"{flag}=" not in mistake)
    outcome = cli(*others, *mistake.split())
    assert outcome.is_refusal(MISTAKES[mistake])
    assert {path.name for path in tmp_path.iterdir()} <= {"data"}


@pytest.mark.slow
def test_a_judge_that_cannot_be_downloaded_stops_the_job_at_once(tmp_path):
    flags = "--config=online:smoke", f"--workdir={tmp_path}", "--config.eval.judge=no/such-judge"
    assert finish(spawn(*flags, HF_HUB_OFFLINE="1")).is_refusal("cannot download", "no/such-judge")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", ["sample", "evaluate"])
def test_a_missing_run_is_refused(mode, tmp_path):
    assert cli(f"--mode={mode}").is_refusal("needs --run")
    assert cli(f"--mode={mode}", f"--run={tmp_path}").is_refusal("no run at")


def test_an_option_of_another_sampler_is_refused():
    assert cli("--mode=sample", f"--run={STORED_ONLINE}", "--churn=1").is_refusal(
        "churn", "renoise"
    )
