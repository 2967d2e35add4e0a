"""A figure stands only beside the weights, sampler, text and judge that gave it."""

import json
import re
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, cli

import fixedpoint_flow as fpf
from fixedpoint_flow.data import markov
from fixedpoint_flow.reports import privacy

TINY = dict(steps=20, eval_steps=(2,), optimizer="adam") | {
    "network.width": 8,
    "network.heads": 2,
    "network.depth": 1,
}
FLAGS = (
    "--config=mdlm:smoke",
    "--config.compute.watch.times=0",
    "--config.eval.match_entropy=False",
    *(f"--config.mdlm.{key}={value}" for key, value in TINY.items()),
)
SOURCE = "--config.data.tokenizer=markov", "--config.data.length=8"


def write_walks(file, seed):
    walks = markov.chain().sample(seed, 40, 64)
    file.write_text("\n".join(" ".join(markov.WORDS[state] for state in walk) for walk in walks))
    return file


def train(folder, *flags):
    source = f"--config.data.source={folder / 'own.txt'}"
    return cli(*FLAGS, *SOURCE, source, f"--workdir={folder / 'runs'}", *flags).folder


@pytest.fixture
def run(once, tmp_path):
    """A copy of a workdir with one scored run, which was trained on a file beside the workdir."""

    def make(folder):
        folder.mkdir()
        write_walks(folder / "own.txt", seed=0)
        train(folder)
        return folder

    shutil.copytree(once("provenance", make), tmp_path, dirs_exist_ok=True)
    return next(tmp_path.glob("runs/mdlm-*"))


def rows_of(folder, model="mdlm"):
    file = folder / "results.json"
    return [r for r in json.loads(file.read_text()) if r["model"] == model] if file.exists() else []


def share(run, output, *flags):
    return cli("--mode=share", f"--run={run}", f"--output={output}", *flags).folder


def compare(*runs):
    return cli("--mode=compare", *(f"--run={run}" for run in runs), "--num_samples=8")


def test_a_card_has_the_scores_of_the_sampler_that_is_shared(run, tmp_path):
    train(tmp_path, "--sweep=mdlm.sample.temperature=0.2,1.0")
    assert train(tmp_path) == run
    shared = share(run, tmp_path / "shared")
    (claimed,) = rows_of(shared)
    assert claimed == rows_of(run)[0] and claimed["weights"] == fpf.load_run(run).manifest["digest"]
    assert "temperature=1.0" in (shared / "README.md").read_text()
    cli(
        "--mode=evaluate",
        f"--run={shared}",
        f"--source={tmp_path / 'own.txt'}",
        f"--workdir={tmp_path}",
    )
    assert rows_of(shared)[0]["gppl"] == claimed["gppl"]


def test_the_scores_of_other_settings_reach_neither_the_card_nor_the_list(run, tmp_path):
    without_warnings = [row | {"warnings": []} for row in rows_of(run)]
    (run / "results.json").write_text(json.dumps(without_warnings))
    assert "in 2 steps" in cli("--mode=list", f"--workdir={run.parent}").out
    manifest = json.loads((run / "manifest.json").read_text())
    manifest["sample"]["temperature"] = 0.2
    (run / "manifest.json").write_text(json.dumps(manifest))
    assert not rows_of(share(run, tmp_path / "shared"))
    assert "in 2 steps" not in cli("--mode=list", f"--workdir={run.parent}").out


def test_scores_on_another_text_say_so_and_stay_off_the_card(run, tmp_path):
    other = write_walks(tmp_path / "other.txt", seed=1)
    outcome = cli("--mode=evaluate", f"--run={run}", f"--source={other}", f"--workdir={tmp_path}")
    assert "other.txt, which is not the training text" in outcome.out
    assert not rows_of(share(run, tmp_path / "shared"))


def test_evaluate_does_not_take_another_store_at_the_runs_path(run, tmp_path):
    store = (run / fpf.load_run(run).manifest["data"]["store"]).resolve()
    shutil.rmtree(store)
    other = write_walks(tmp_path / "other.txt", seed=1)
    cli("--mode=prepare", f"--source={other}", "--tokenizer=markov", f"--output={store}")
    outcome = cli("--mode=evaluate", f"--run={run}")
    assert "holds another text" in outcome.err and not rows_of(run, "data") and rows_of(run)


@pytest.mark.parametrize("is_marked", [True, False], ids=["marked", "as in release 2"])
def test_a_rounded_copy_is_no_second_seed(is_marked, run):
    rounded = share(run, run.parent / "rounded", "--rounded")
    manifest = json.loads((rounded / "manifest.json").read_text())
    if not is_marked:
        manifest.pop("rounded", None)
        (rounded / "manifest.json").write_text(json.dumps(manifest))
        (run / "fingerprint.json").unlink(missing_ok=True)
    rows = rows_of(compare(run, rounded).folder)
    assert [row["seeds"] for row in rows] == [1, 1] and rows[0]["name"] != rows[1]["name"]


def absolute_paths(folder, root):
    """The files that name the tests' folder, or that of the checkout."""
    found = (file for file in folder.rglob("*") if file.is_file())
    return [f for f in found if any(str(p).encode() in f.read_bytes() for p in (root, ROOT))]


@pytest.mark.draws
def test_training_time_includes_the_init_and_no_report_has_its_path(run, tmp_path, shared_folder):
    source = f"--config.data.source={tmp_path / 'own.txt'}"
    given = f"--config.mdlm.init={run}", "--config.mdlm.steps=20", "--config.mdlm.eval_steps=(2,)"
    flags = *FLAGS[:3], *SOURCE, *given, "--config.mdlm.optimizer=adam", f"--workdir={run.parent}"
    sweep = cli(*flags, f"--sweep=data.source={source.partition('=')[2]}").folder
    (further,) = set(run.parent.glob("mdlm-*")) - {run}
    comparison = compare(run, further).folder
    seconds = [fpf.load_run(folder).manifest["train_seconds"] for folder in (run, further)]
    found = [row["train_seconds"] for row in rows_of(comparison)]
    assert found == pytest.approx([seconds[0], sum(seconds)]) and seconds[0] > 0
    for folder in (sweep, comparison, share(further, tmp_path / "shared")):
        assert not absolute_paths(folder, shared_folder)


def test_a_shared_run_of_a_users_code_has_no_absolute_path(tmp_path, shared_folder):
    stored = ROOT / "tests/stored/release_2"
    text = (stored / "programs/own_method.py").read_text()
    (file := tmp_path / "mine.py").write_text(
        f'{text}\nDATA = "{tmp_path}/my text.txt"  # {ROOT}/x\n'
    )
    shared = share(stored / "shared", tmp_path / "shared", f"--config={file}")
    assert not absolute_paths(shared, shared_folder) and not (shared / "sampler").exists()
    assert 'DATA = "my text.txt"' in (shared / "source/mine.py").read_text()
    assert cli("--mode=sample", f"--run={shared}", "--trust_code").status == 0


@pytest.mark.parametrize(
    "value, public",
    [
        ("/home/me/my texts/a.txt", "a.txt"),
        ("hf:/data/set", "hf:set"),
        ("~/runs/teacher-1/", "teacher-1"),
        *((kept, kept) for kept in ("hf:owner/name", "openai-community/gpt2", "runs/a", "/")),
    ],
)
def test_a_path_is_published_by_its_last_name(value, public):
    assert privacy.without_folders({"a": [value]}) == {"a": [public]}


@pytest.mark.parametrize(
    "text, public",
    [
        ('a = "hf:/data/me/set"', 'a = "hf:set"'),
        ('a = "file:///data/me/set"', 'a = "set"'),
        ('a = "/mnt/run=1/me/a.txt"', 'a = "a.txt"'),
        ('a = Path("/home/me") / "a.txt"', 'a = Path("~") / "a.txt"'),
        ("a = 1  # From /home/me/old/a.py", "a = 1  # From a.py"),
    ],
)
def test_source_is_published_without_folders(text, public):
    assert privacy.source_without_folders(text) == public


def test_source_keeps_its_divisions_and_addresses():
    text = 'x = a /b/c  # https://example.org/a/b and x/y/z\nname = f"{root}/runs/{x}"\n'
    assert privacy.source_without_folders(text) == text


def test_samples_in_a_text_file_score_as_their_texts(run, tmp_path):
    scores = []
    for name in ("a.txt", "a.jsonl"):
        cli("--mode=sample", f"--run={run}", f"--output={tmp_path / name}")
        scores.append(cli("--mode=score", f"--samples={tmp_path / name}", "--judge=markov").out)
    assert scores[0] == scores[1] and json.loads(scores[0])["gppl"] > 1
    misnamed = shutil.copy(tmp_path / "a.jsonl", tmp_path / "b.txt")
    assert cli("--mode=score", f"--samples={misnamed}", "--judge=markov").is_refusal(".jsonl")
    for name in ("a.csv", "a.jsonl.gz"):
        assert cli("--mode=sample", f"--run={run}", f"--output={tmp_path / name}").is_refusal(
            ".txt"
        )


def test_damage_elsewhere_in_the_workdir_stops_no_job(run, tmp_path):
    expected = rows_of(run)[0]["gppl"]
    for cached in (run.parent / "scores").iterdir():
        cached.write_text("")
    for name, file, content in [("a", "results.json", "[1, {"), ("b", "manifest.json", "{")]:
        shutil.copytree(run, run.parent / name)
        (run.parent / name / file).write_text(content)
    (run / "results.json").write_text('{"model": 1}')
    share(run, tmp_path / "shared")
    assert rows_of(train(tmp_path))[0]["gppl"] == expected
    outcome = cli("--mode=compare", f"--workdir={run.parent}", "--num_samples=8")
    assert outcome.status == 0 and re.search("b is left out.*damaged", outcome.err)
    assert Path(outcome.folder, "report.html").is_file()
