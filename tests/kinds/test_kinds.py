"""Spaces, heads, tasks and scores: nothing asks which it holds, and a new one is one file."""

import ast
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import finish, spawn

import fixedpoint_flow
from fixedpoint_flow.heads.base import Head
from fixedpoint_flow.spaces.base import Space
from fixedpoint_flow.support import kinds
from fixedpoint_flow.tasks.base import Task

PACKAGE = Path(fixedpoint_flow.__file__).parent
FOLDERS = {"spaces": Space, "heads": Head, "tasks": Task}
READS_A_KIND = {
    "spaces": r"latents(\[|\.get\()'kind'|(space|latents)\.(name|kind)\b|type\(\S*space\)",
    "heads": r"\.decoder\b|'decoder'|head\.name\b|type\(\S*head\)",
    "tasks": r"\.packing\b|'packing'|task\.name\b|type\(\S*task\)",
}


def questions(source, folder):
    """The places where some source imports a kind of the folder, or tests for one."""
    known = kinds.of(FOLDERS[folder])
    modules = {kind.__module__ for kind in known.values()}
    names = set(known) - {"table"}  # That word is also the key of a run's constants.
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from modules & {node.module, *(f"{node.module}.{a.name}" for a in node.names)}
        elif isinstance(node, ast.Import):
            yield from modules & {alias.name for alias in node.names}
        elif isinstance(node, ast.Compare | ast.Match):
            text = ast.unparse(node.subject if isinstance(node, ast.Match) else node)
            constants = {n.value for n in ast.walk(node) if isinstance(n, ast.Constant)}
            if re.search(READS_A_KIND[folder], text) or names & constants:
                yield text


@pytest.mark.parametrize(
    "folder, source",
    [
        ("heads", "from fixedpoint_flow.heads.posterior import Posterior"),
        ("heads", "if model.network.decoder != wanted: pass"),
        ("heads", "match model.head.name:\n case _: pass"),
        ("spaces", "from fixedpoint_flow.spaces import contextual"),
        ("spaces", "x = manifest.latents['kind'] == 'table'"),
        ("spaces", "x = kind in ('contextual', 'learned')"),
        ("tasks", "import fixedpoint_flow.tasks.pairs"),
        ("tasks", "x = data.packing == PAIRS"),
    ],
)
def test_the_check_sees_each_way_to_ask(folder, source):
    assert list(questions(source, folder))


@pytest.mark.parametrize("folder", FOLDERS)
def test_nothing_outside_its_folder_asks_what_kind_it_holds(folder):
    others = (file for file in PACKAGE.rglob("*.py") if file.parent.name != folder)
    found = {str(file): list(questions(file.read_text("utf-8"), folder)) for file in others}
    assert {file: places for file, places in found.items() if places} == {}


EXPERIMENT = """
from fixedpoint_flow import presets

def get_config(preset):
    teacher = presets.teacher(preset, steps=4, eval_steps=(1,), network=dict(decoder="bounded"))
    teacher.latents, teacher.sample = dict(kind="circle", radius=3.0), dict(num_steps=1, bound=1e-6)
    config = presets.experiment(preset, teacher=teacher)
    config.data.packing, config.compute.watch.times = "backwards", 0
    config.eval.match_entropy = False
    return config
"""


@pytest.mark.slow
def test_a_new_space_head_task_and_score_are_one_file_each(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name)
    shutil.copytree(Path(__file__).parent / "new", package, dirs_exist_ok=True)
    (tmp_path / "mine.py").write_text(EXPERIMENT)
    flags = f"--config={tmp_path}/mine.py:smoke", f"--workdir={tmp_path}/runs"
    program = "-P", "-m", "fixedpoint_flow.main"
    outcome = finish(spawn(*flags, program=program, PYTHONPATH=str(tmp_path)))
    table = np.load(outcome.folder / "constants.npz")["table"]
    np.testing.assert_allclose(np.linalg.norm(table, axis=1), 3.0, rtol=1e-6)
    real, *_, model = json.loads((outcome.folder / "results.json").read_text())
    assert real["gppl"] > 30  # The chain's own text scores about 3, and is unlikely backwards.
    assert model["bound"] == pytest.approx(1e-6) and model["longest"] == 16
    assert "longest sample" in outcome.out and "long: 16 tokens" in outcome.out
