"""Damaged files, careless outputs and absurd sizes: one line each, and nothing is lost."""

import json
import os
import shutil

import numpy as np
import pytest
from conftest import ROOT, UNMATCHED, UNWATCHED, cli, finish, spawn

import fixedpoint_flow as fpf
from fixedpoint_flow.data import markov
from fixedpoint_flow.hardware import memory
from fixedpoint_flow.runs import checkpoints

STORED = ROOT / "tests" / "stored" / "release_1"
TOY = f"--config={ROOT / 'tests' / 'methods' / 'toy.py'}"
FEW = "--num_steps=2", "--num_samples=4"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "teacher-cf9d436a3a", tmp_path / "exp[a-z]*?" / "run")


def sample(run, *flags):
    return cli("--mode=sample", f"--run={run}", *flags)


def test_an_output_may_start_with_a_tilde_and_may_not_be_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    flags = "--mode=prepare", "--source=markov"
    assert cli(*flags, "--output=.").is_refusal("choose a new folder")
    assert cli(*flags, "--output=~/store").status == 0
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_a_given_run_keeps_its_sampler_but_for_the_flags(run, tmp_path):
    stored = fpf.load_run(run).metadata
    given = {"teacher.run": run, "teacher.sample.guidance": 1.25}
    found = fpf.train("teacher:smoke", given, workdir=tmp_path).metadata
    assert found.sample == stored.sample | {"guidance": 1.25} != stored.sample
    assert found.eval_steps == stored.eval_steps


@pytest.mark.slow
def test_a_run_in_a_folder_named_like_a_pattern_trains_resumes_and_samples(run):
    checkpoints.save_weights(run.parent / "w", {"a": np.ones(2, np.float32)})
    assert checkpoints.load_weights(run.parent / "w", None)["a"].tolist() == [1, 1]
    assert len(sample(run, *FEW).out.splitlines()) == 4
    flags = TOY, UNWATCHED, UNMATCHED, f"--workdir={run.parent}", "--config.stages=('counts',)"
    manifest = (folder := cli(*flags).folder) / "manifest.json"
    finished = json.loads(manifest.read_text())
    manifest.write_text(json.dumps(finished | {"digest": None}))
    shutil.rmtree(folder / "checkpoints" / "300")
    assert "at step 150" in cli(*flags).err
    assert fpf.load_run(folder).manifest["digest"] == finished["digest"]


def test_a_run_that_has_lost_or_damaged_a_file_says_which(run):
    with pytest.raises(ValueError, match="token 24 is outside this run's vocabulary"):
        fpf.load_run(run).ids(np.array([[1, 24]]))
    (run / "tokenizer.json").unlink()
    assert sample(run).is_refusal("has lost its tokenizer.json")
    (run / "constants.npz").write_bytes((run / "constants.npz").read_bytes()[:-30])
    assert sample(run).is_refusal("constants.npz is missing or damaged")


def test_a_damaged_token_store_does_not_train(tmp_path):
    tokens = shutil.copytree(STORED / "store", tmp_path / "store") / "tokens.bin"
    tokens.write_bytes(b"\1\0\1\0" + tokens.read_bytes()[4:])
    flags = f"--workdir={tmp_path}", f"--config.data.source={tokens.parent}"
    assert cli("--config=teacher:smoke", *flags).is_refusal("damaged: tokens.bin has changed")


@pytest.mark.parametrize("name", ["constants.npz", "manifest.json", "weights/new", "../link"])
def test_no_output_goes_among_a_runs_files(name, run):
    (run.parent / "link").symlink_to(run / "tokenizer.json")
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    assert sample(run, f"--output={run / name}").is_refusal("among the files")
    assert cli("--mode=prepare", "--source=markov", f"--output={run / name}").is_refusal("among")
    assert before == {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}


@pytest.mark.parametrize("source", ["texts", "texts/a.txt"])
def test_an_output_replaces_no_input_but_may_lie_beside_a_runs_files(source, run, tmp_path):
    (tmp_path / "texts").mkdir()
    (text := tmp_path / "texts" / "a.txt").write_text("mine")
    manifest = json.loads((run / "manifest.json").read_text())
    manifest["config"]["data"]["source"] = str(tmp_path / source)
    (run / "manifest.json").write_text(json.dumps(manifest))
    assert sample(run, f"--output={text}").is_refusal("is an input") and text.read_text() == "mine"
    for _ in range(2):
        assert sample(run, *FEW, f"--output={run / 'mine.jsonl'}").status == 0


def test_a_full_disk_is_one_line_and_leaves_the_old_file(run, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, os.strerror(28))

    (output := tmp_path / "out" / "a.jsonl").parent.mkdir()
    output.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert sample(run, *FEW, f"--output={output}").is_refusal(f"cannot write {output}: No space")
    assert [file.read_text() for file in output.parent.iterdir()] == ["old"]


@pytest.mark.slow
def test_a_full_stdout_is_one_line(tmp_path):
    code = "import os, runpy; os.dup2(os.open('/dev/full', os.O_WRONLY), 1);"
    code += "runpy.run_module('fixedpoint_flow.main', run_name='__main__')"
    flags = "--mode=prepare", "--source=markov", f"--output={tmp_path / 's'}"
    assert finish(spawn(*flags, program=("-c", code))).is_refusal("No space")


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--num_samples=1000000000", "1000000"),
        ("--num_steps=1000000000", "num_steps must be"),
        ("--max_evals=1000000000", "max_evals must be"),
        ("--length=1000000000", "length must be"),
        ("--num_samples=1000000 --length=1000", "past the limit"),
        pytest.param(
            "--length=65536 --num_samples=2000 --batch_size=1000", "GB", marks=pytest.mark.cpu
        ),
    ],
)
def test_an_absurd_size_is_refused(flags, words, run):
    assert sample(run, *flags.split()).is_refusal(words)


@pytest.mark.parametrize("dry_run", ["--dry_run", "--nodry_run"])
@pytest.mark.parametrize(
    "settings, words",
    [
        ("teacher.batch_size=4000000000", "batch_size must be"),
        ("teacher.network.depth=100000", "depth must be"),
        ("data.length=60000", "too short"),
        ("teacher.latents.kind=table", "latents.kind=random"),
        ("data.source=README.md data.tokenizer=characters eval.judge=markov", "markov judge"),
        ("data.source=tests/reference/cases.npz data.tokenizer=characters", "binary"),
        ("eval.judge=tests", "has no config.json"),
    ],
)
def test_a_dry_run_refuses_what_the_real_run_does(settings, words, dry_run, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    flags = (f"--config.{setting}" for setting in settings.split())
    assert cli("--config=teacher:smoke", f"--workdir={tmp_path}", dry_run, *flags).is_refusal(words)


def test_evaluate_reads_another_text_with_the_runs_tokenizer(run, tmp_path):
    records = (json.dumps({"n": 1, "body": text}) for text in list(markov.documents())[:4])
    (text := tmp_path / "valid.jsonl").write_text("\n".join(records))
    outcome = cli(
        "--mode=evaluate", f"--run={run}", f"--source={text}", f"--workdir={tmp_path}", *FEW
    )
    assert outcome.status == 0, outcome.err
    (store,) = tmp_path.glob("data/*/store.json")
    assert json.loads(store.read_text())["tokens"] == 4 * 1025
    assert {row["scoring"] for row in json.loads((run / "results.json").read_text())} == {3}


@pytest.mark.slow
def test_a_run_that_diverges_is_not_finished(tmp_path):
    flags = "--config.counts.adam_rate=1e32", "--config.stages=('counts',)"
    outcome = cli(TOY, f"--workdir={tmp_path}", "--config.compute.checkpoint_every=1", *flags)
    assert outcome.status == 1 and "error: training has diverged" in outcome.err
    (folder,) = tmp_path.glob("counts-*")
    assert json.loads((folder / "manifest.json").read_text())["digest"] is None
    # The warm-up's first rate is zero, so the state after one step is still good.
    assert checkpoints.saved_steps(folder) == [1] and not (folder / "weights").exists()
    assert fpf.load_run(folder).manifest["unfinished"]


def test_a_control_groups_limit_counts_as_the_memory(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/job/step\n")
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("1000000\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own", raising=False)
    monkeypatch.setattr(memory, "_GROUPS", tmp_path, raising=False)
    assert memory.most_bytes() == 1_000_000
