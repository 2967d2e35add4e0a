"""Release 2's runs, as `pins_2.py` stored them. Never rewrite them."""

import json
import shutil

import pins_2
import pytest
from conftest import ROOT, cli

import fixedpoint_flow as fpf

STORED = ROOT / "tests" / "stored" / "release_2"
RUNS = json.loads((STORED / "runs.json").read_text())

pytestmark = pytest.mark.cpu


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "runs"))
    return tmp_path / "runs"


@pytest.mark.parametrize("name", RUNS)
def test_a_run_generates_the_same_tokens(name):
    record = RUNS[name]
    run = fpf.load_run(STORED / record["folder"], config=record["code"] and STORED / record["code"])
    assert pins_2.tokens(run, **record["options"]) == record["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["matching", "pairs", "sdtt", "own_method", "own_network"])
def test_its_own_command_finds_a_finished_run_and_trains_nothing(name, workdir):
    record, before = RUNS[name], sorted(workdir.glob("*/manifest.json"))
    run = fpf.train(record["config"], record["overrides"], workdir=".")
    assert run.path.name == record["folder"] and sorted(workdir.glob("*/manifest.json")) == before
    trusted = fpf.load_run(run.path, trust_code=True)
    assert pins_2.tokens(trusted, **record["options"]) == record["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unfinished", "unfinished_own"])
def test_its_own_command_resumes_an_unfinished_run_to_the_same_end(name, workdir, caplog):
    record = RUNS[name]
    with caplog.at_level("INFO", "fixedpoint_flow"):
        run = fpf.train(record["config"], record["overrides"], workdir=".")
    assert f"resuming {record['folder']} at step 6" in caplog.text
    assert pins_2.tokens(run) == record["finished"]


def test_a_run_with_a_stored_program_opens_and_asks_for_its_file(tmp_path):
    folder = STORED / RUNS["shared"]["folder"]
    assert fpf.load_run(folder).model.params
    assert cli("--mode=sample", f"--run={folder}").is_refusal("pass own_method.py")
    assert cli("--mode=sample", f"--run={folder}", "--trust_code").is_refusal("own_method.py")
