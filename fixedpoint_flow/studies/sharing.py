"""A run as one folder for inference, with a model card."""

import dataclasses
import json
import re
import shutil
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import jinja2
import numpy as np

from fixedpoint_flow import files
from fixedpoint_flow.data.packing import PAIRS
from fixedpoint_flow.evaluation.controls import NAMES
from fixedpoint_flow.models.base import count_params
from fixedpoint_flow.runs import checkpoints, generation, programs
from fixedpoint_flow.runs import run as runs
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.studies.findings import Result, score_table
from fixedpoint_flow.studies.report import RESULTS

CARD, _SAMPLES = "README.md", 2


def _code(value: object) -> str:
    """Markdown that shows any text as it is, on one line."""
    text = " ".join(str(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{text}{fence}" if fence == "`" else f"{fence} {text} {fence}"


def _scores(run: Run) -> list[Result]:
    """The run's rows and the controls, from its own report or else from a student's."""
    assert run.path
    for folder in (run.path, *sorted(run.path.resolve().parent.iterdir())):
        if (folder / RESULTS).is_file() and files.stored_in(folder):
            rows = json.loads((folder / RESULTS).read_text(encoding="utf-8"))
            if own := [row for row in rows if row.get("run") == run.metadata.id]:
                return [*(row for row in rows if row["model"] in NAMES), *own]
    return []


def _card(run: Run, rows: list[Result]) -> str:
    known = run.metadata
    machine = known.hardware and "{devices} x {device}, {cores} cores".format(**known.hardware)
    facts = {
        "Text": (known.config or {}).get("data", {}).get("source"),
        "Imported from": known.imported,
        "Prompts": known.prompts and ", ".join(known.prompts["masks"]),
        "Teacher": known.teacher and known.teacher["id"],
        "Updates": f"{known.step:,}" + ", unfinished" * bool(known.unfinished),
        "Seconds, without its teachers": known.train_seconds,
        "Hardware": machine,
        "Command": known.command,
        "Commit": known.commit,
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(code=_code, block=lambda text: textwrap.indent(text, "    "))
    return templates.get_template("card.md.jinja").render(
        known=known,
        weights=f"{count_params(run.model.params):,}",
        vocabulary=f"{len(run.constants['vocabulary']):,}",
        facts=facts,
        rows=[row for row in rows if "judge" in row],
        cells=score_table("", rows, "steps").cells(),
        samples=[]
        if known.packing == PAIRS
        else run.texts(generation.generate(jax.random.key(0), run, _SAMPLES)),
    )


def rounded(run: Run) -> Run:
    """With the digits of bfloat16 in its weights and table. Their zeros compress to nothing.

    It is another model, so it gets another id, and none of the run's scores.
    """

    def coarse(array: np.ndarray) -> np.ndarray:
        is_float = array.dtype == np.float32
        return np.asarray(array).astype(jnp.bfloat16).astype(np.float32) if is_float else array

    params = jax.tree.map(coarse, run.model.params)
    constants = {k: coarse(v) if k == "table" else v for k, v in run.constants.items()}
    model = runs.with_weights(run.model.replace(table=constants.get("table")), params, run.method)
    digest = runs.digest(params)
    run = dataclasses.replace(run, model=model, constants=constants)
    return run.amended(id=f"{run.metadata.name}-{files.fingerprint(digest)}", digest=digest)


def share(run: Run, folder: Path) -> None:
    """Writes the weights and all that sampling needs to a new folder, whole or not at all."""
    rows = _scores(run)
    card = _card(run, rows)
    if data := run.metadata.data:
        run = run.amended(data={name: value for name, value in data.items() if name != "store"})
    assert run.path
    with files.staged(folder) as draft:
        runs.save_without_weights(run, draft)
        checkpoints.save_weights(draft / runs.WEIGHTS, run.model.params)
        for mark in (draft / runs.WEIGHTS).glob("commit_success.txt"):
            mark.write_bytes(b"")  # Orbax writes the folder's full path in it.
        if (run.path / programs.FOLDER).is_dir():
            shutil.copytree(run.path / programs.FOLDER, draft / programs.FOLDER)
        if rows:
            files.write_json(draft / RESULTS, rows)
        files.write_text(draft / CARD, card)
