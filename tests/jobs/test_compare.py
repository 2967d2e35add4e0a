"""`--mode=compare` and `--mode=list`."""

import json
import re
import shutil

import pytest
from conftest import BIGRAM, ROOT, STORED_ONLINE, STORED_TEACHER, cli, unfinish

import fixedpoint_flow as fpf
from fixedpoint_flow.reports import sentences

TOY = ROOT / "tests/methods/toy.py"
COMPARE = "--mode=compare", "--trust_code"


def rows_of(outcome):
    return json.loads((outcome.folder / "results.json").read_text())


def edited(run, folder, change):
    copy = shutil.copytree(run, folder / run.name)
    manifest = json.loads((copy / "manifest.json").read_text())
    change(manifest)
    (copy / "manifest.json").write_text(json.dumps(manifest))
    return copy


@pytest.fixture(scope="session")
def swept(once):
    """A workdir with bigram models of 100 and of 10 steps, with two seeds each."""
    job = f"--config={BIGRAM}", "--sweep=teacher.steps=100,10", "--sweep=seed=0,1"
    return once("swept", lambda path: cli(*job, f"--workdir={path}").folder.parent)


@pytest.mark.draws
@pytest.mark.slow
def test_a_tenth_of_the_training_is_worse(swept):
    runs = sorted(swept.glob("teacher-*"), key=lambda run: -fpf.load_run(run).manifest["step"])
    job = *COMPARE, *(f"--run={run}" for run in runs)
    outcome = cli(*job)
    *controls, full, short = rows_of(outcome)
    assert [row["model"] for row in controls] == ["data", "unigram", "bigram", "trigram"]
    assert (full["setting"], full["seeds"], full["verdict"]) == ("teacher.steps=100", 2, "baseline")
    assert (short["setting"], short["verdict"]) == ("teacher.steps=10", "worse")
    assert full["sol_interval"][0] < full["sol"] < full["sol_interval"][1] and full["passes"] == 16
    assert full["data_sol"] == controls[0]["sol"] and full["held_out"] == "test"
    assert short["tuned"]["heat"] < 1 and controls[1]["tuned"]
    page = (outcome.folder / "report.html").read_text()
    opening = "teacher (teacher.steps=10) is worse at 16 passes", "strongest control", "<img"
    places = [page.index(part) for part in (*opening, "Real text", "<table")]
    assert places == sorted(places) and opening[0] in outcome.out
    assert "scoring" not in cli(*job).err
    assert "worse" in (outcome.folder / "tables/table1.tex").read_text()
    assert (outcome.folder / "figures/quality.pdf").read_bytes().startswith(b"%PDF")
    backwards = fpf.compare(
        [swept / seed["run"] for row in (short, full) for seed in row["each_seed"]], trust_code=True
    )
    assert backwards.rows[-1]["verdict"] == "better" and backwards.folder.parent == swept


def test_in_a_workdir_the_baseline_is_the_run_nearest_to_its_preset(teacher, tmp_path):
    def longer(manifest):
        manifest["config"]["teacher"]["steps"] = 800

    edited(teacher, tmp_path, longer).rename(tmp_path / "a-longer")
    for name in (teacher.name, "data"):
        shutil.copytree(teacher.parent / name, tmp_path / name)
    brief = "--num_steps=1", "--num_samples=8", "--trials=0"
    outcome = cli("--mode=compare", f"--workdir={tmp_path}", *brief)
    settings = [row["setting"] for row in rows_of(outcome)[4:]]
    assert settings == ["teacher.steps=500", "teacher.steps=800"]


@pytest.mark.slow
def test_seeds_of_one_setting_are_one_row_and_a_copy_is_no_seed(swept):
    seeds = rows_of(cli(*COMPARE, f"--workdir={swept}", "--trials=0"))[-2]["each_seed"]
    runs = (f"--run={swept / seeds[i]['run']}" for i in (0, 1, 0))
    outcome = cli(*COMPARE, *runs, "--trials=0")
    (row,) = rows_of(outcome)[4:]
    assert row["seeds"] == 2 and "verdict" not in row and "differ only by seed" in outcome.out


@pytest.mark.slow
def test_a_student_is_ranked_against_its_teacher_at_equal_passes(online, teacher):
    job = "--mode=compare", f"--run={teacher}", f"--run={online}", "--num_samples=64", "--trials=0"
    found = {(row["model"], row["steps"]): row for row in rows_of(cli(*job))}
    assert all(found["online", n]["baseline_passes"] == n + 1 for n in (1, 2, 4, 32))
    own = [fpf.load_run(run).manifest["train_seconds"] for run in (teacher, online)]
    assert found["online", 1]["train_seconds"] == pytest.approx(sum(own))


@pytest.mark.slow
def test_two_samplers_of_one_run_need_no_training(swept):
    run = max(swept.glob("teacher-*"), key=lambda run: fpf.load_run(run).manifest["step"])
    job = *COMPARE, f"--run={run}", "--trials=0", "--held_out=validation"
    usual, hot = rows_of(cli(*job, "--sweep=heat=1,2"))[4:]
    assert (hot["setting"], hot["sampler"]["heat"], hot["verdict"]) == ("heat=2.0", 2, "worse")
    again = fpf.compare(
        [run], samplers=[{}, {"heat": 2.0}], held_out="validation", trials=0, trust_code=True
    )
    assert [row["sol"] for row in again.rows[4:]] == [usual["sol"], hot["sol"]]
    assert cli(*job, "--sweep=churn=0,1").is_refusal("--churn does not apply")
    assert cli(*job, "--sweep=heat=1,0").is_refusal("heat")
    assert cli(*job, "--sweep=heat=1,2", "--heat=3").is_refusal("twice")


@pytest.mark.slow
def test_a_sampler_with_more_passes_a_step_gets_fewer_steps(teacher):
    job = "--mode=compare", f"--run={teacher}", "--num_samples=32", "--trials=0", "--num_steps=4"
    rows = rows_of(cli(*job, "--sweep=max_evals=1,2,16"))[4:]
    assert [(row["steps"], row["passes"]) for row in rows] == [(4, 5), (2, 5), (1, 17)]
    assert rows[-1]["verdict"] != "better"


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda m: m["data"].update(digest="other"), "different data"),
        (lambda m: m["data"].update(split="hash"), "different data"),
        (lambda m: m["config"]["eval"].update(judge="gpt2"), "different judges"),
        (lambda m: m["config"]["eval"].update(protocol="text"), "different protocols"),
    ],
)
def test_runs_that_cannot_be_ranked_are_refused(change, cause, tmp_path):
    other = edited(STORED_ONLINE, tmp_path, change)
    assert cli("--mode=compare", f"--run={STORED_TEACHER}", f"--run={other}").is_refusal(cause)


def test_other_mistakes(tmp_path):
    online, teacher = STORED_ONLINE, STORED_TEACHER
    compare = "--mode=compare", f"--run={online}"
    assert cli(*compare).is_refusal("two finished runs")
    assert cli(*compare, f"--run={teacher}", "--num_samples=2").is_refusal("at least 8")
    assert cli("--mode=list", f"--workdir={tmp_path / 'absent'}").is_refusal("no folder")
    assert cli("--mode=list", f"--workdir={online}").is_refusal("is a run")
    alone = [f"--run={shutil.copytree(run, tmp_path / run.name)}" for run in (online, teacher)]
    assert cli("--mode=compare", *alone).is_refusal("--source")


def test_the_list_tells_runs_apart(online, teacher, tmp_path):
    def longer(manifest):
        manifest["config"]["teacher"]["steps"] = 800

    unfinish(edited(teacher, tmp_path, longer)).rename(tmp_path / "teacher-longer")
    shutil.copytree(teacher, tmp_path / teacher.name)
    shutil.copytree(online, tmp_path / online.name)
    (tmp_path / "torn").mkdir()
    (tmp_path / "torn/manifest.json").write_text("{")
    title, _, *lines = cli("--mode=list", f"--workdir={tmp_path}").out.splitlines()
    student, taught, stopped, torn = (re.split(r"  +", line) for line in lines)
    assert title.startswith("4 runs") and "damaged" in torn
    assert [student[0], *student[2:4], student[-1]] == [online.name, teacher.name, "done, 200", "-"]
    assert (*stopped[3:5], stopped[-1]) == ("500 of 800", "-", "teacher.steps=800")
    rows = json.loads((online / "results.json").read_text())
    best = sentences.best(row for row in rows if row.get("run") == teacher.name)["sol"]
    assert (
        taught[4].startswith(f"{best:.3g} in ") and taught[5] == "markov" and float(taught[6]) > 0.1
    )


def test_release_1s_runs_are_listed():
    out = cli("--mode=list", f"--workdir={ROOT / 'tests/stored/release_1'}").out
    assert "damaged" not in out and "imported" in out and "teacher:smoke" in out
    assert "teacher.network.width=8" in out


@pytest.mark.slow
def test_a_manifest_says_how_its_run_was_made(tmp_path):
    overrides = {"stages": ("counts",), "counts.steps": 20}
    known = fpf.train(TOY, overrides, workdir=tmp_path).manifest
    assert known["experiment"] == "toy" and known["hardware"]["devices"] >= 1
    assert "--config.counts.steps=20" in known["command"]
    if (ROOT / ".git").exists():
        assert re.fullmatch(r"[0-9a-f]{40}(-dirty)?", known["commit"])
    assert "counts.steps=20" in cli("--mode=list", f"--workdir={tmp_path}").out
