"""The manual against the package."""

import re
import shlex
import shutil

import pytest
from conftest import ROOT, STORED_ONLINE, cli

import fixedpoint_flow as fpf
from fixedpoint_flow.config import overrides
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.jobs.flags import FLAGS
from fixedpoint_flow.methods.base import SELECTION
from fixedpoint_flow.studies import catalogue

CARD = "fixedpoint_flow/pretrained/README.md"
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / CARD,
    *sorted((ROOT / "docs").glob("*.md")),
]


def commands(pages=PAGES):
    """The flags of each command in the manual. Those with a part in brackets are patterns."""
    for page in pages:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
            for line in block.replace("\\\n", " ").splitlines():
                if found := re.match(r"(?:./run.sh|python -m fixedpoint_flow.main) (--.*)", line):
                    yield shlex.split(re.sub(r"\[[^]]*\]|\.\.\.", "", found[1]), comments=True)


def test_every_documented_command_has_known_flags_and_sound_settings(monkeypatch):
    monkeypatch.chdir(ROOT)
    trained = 0
    for flags in commands():
        values = dict(flag.removeprefix("--").partition("=")[::2] for flag in flags)
        assert {name.split(".")[0] for name in values} <= {"mode", *FLAGS, *SELECTION}, flags
        if "mode" not in values and "mine" not in (config := values.get("config", "online")):
            given = [flag for flag in flags if flag.startswith("--config.")]
            point = overrides.grid([f[8:] for f in flags if f.startswith("--sweep=")])[0]
            given += [f"--config.{key}={value}" for key, value in point.items()]
            catalogue.needs(Experiment.parse(overrides.load(config, given)))
            trained += 1
    assert trained > 20


def is_cheap(flags):
    """It trains nothing, and needs only a pretrained run, a flow map or what the page has made."""
    pretrained = {"--run=sotu", "--run=sotu-teacher", "--samples=sotu.jsonl", "--run=my-model"}
    return "--mode=evaluate" not in flags and {*pretrained, "--mode=share", "--mode=export"} & {
        *flags
    }


@pytest.mark.slow
@pytest.mark.parametrize("page", [CARD, "docs/comparing.md", "docs/prompts.md", "docs/weights.md"])
def test_the_cheap_commands_run_as_written(page, tmp_path, monkeypatch):
    if page == "docs/weights.md":
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED_ONLINE, "runs/online-HASH")
    (tmp_path / "prompts.txt").write_text("We must\nThe Congress\n")
    cheap = list(filter(is_cheap, commands([ROOT / page])))
    outcomes = {shlex.join(flags): cli(*flags) for flags in cheap}
    assert cheap and not {command: o.err for command, o in outcomes.items() if o.status}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_within_the_repository_leads_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^) ]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_api_page_has_every_public_name():
    named = re.findall(r"`(\w+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"))
    assert set(fpf.__all__) <= set(named)


def test_the_map_names_files_that_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "package.md").read_text("utf-8"))
    missing = [p for p in paths if not any((r / p).exists() for r in (ROOT, ROOT / fpf.__name__))]
    assert paths and not missing
