"""A run as one folder for inference, with a model card."""

import logging
import re
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import jinja2
import numpy as np

from fixedpoint_flow.models.base import count_params
from fixedpoint_flow.reports import privacy, stored_scores
from fixedpoint_flow.reports.findings import Result, Table, score_table, spell
from fixedpoint_flow.runs import checkpoints, generation, own_source, storage
from fixedpoint_flow.runs import run as runs
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.sampler_settings import as_recorded, sampler_settings
from fixedpoint_flow.runs.writer import Writer
from fixedpoint_flow.scores.controls import NAMES
from fixedpoint_flow.support import files

CARD, _SAMPLES = "README.md", 2
_log = logging.getLogger(__name__)


def _code(value: object) -> str:
    """Returns Markdown that shows any text as it is, on one line."""
    text = " ".join(str(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{text}{fence}" if fence == "`" else f"{fence} {text} {fence}"


def _is_of_sampler(row: Result, run: Run) -> bool:
    """Tells whether a row was sampled with the run's current sampler code and defaults."""
    writer = Writer(run, num_steps=row["steps"])
    is_same = as_recorded(writer.settings) == row["sampler"]
    return bool(is_same and row["sampler_code"] == writer.fingerprint())


def _scores(run: Run) -> list[Result]:
    """Returns the controls and the run's rows from the first report on its current sampler."""
    assert run.path
    for folder in (run.path, *sorted(run.path.resolve().parent.iterdir())):
        rows = stored_scores.read(folder) if files.stored_in(folder) else []
        if own := [r for r in stored_scores.of_run(run.metadata, rows) if _is_of_sampler(r, run)]:
            return [*(row for row in rows if row["model"] in NAMES), *own]
    return []


def _public(run: Run) -> Run:
    """Returns the run with no folder of this machine in its manifest."""
    known, fields = run.metadata, privacy.without_folders(run.manifest)
    fields |= {name: run.manifest.get(name) for name in ("network", "sample", "end_token")}
    if known.command:
        fields["command"] = privacy.command_without_folders(known.command)
    if known.data:
        fields["data"] = {name: value for name, value in known.data.items() if name != "store"}
    return run.amended(**fields)


def _table(rows: list[Result]) -> Table:
    if judged := [row for row in rows if "judge" in row]:
        return score_table("", judged, "steps")
    scores = [key for row in rows[-1:] for key in row if f"{key}_interval" in row]
    return Table("", rows, ("model", "steps", "passes", *scores, "unique", "novel"))


def _card(run: Run, rows: list[Result], samples: list[str]) -> str:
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
        rows=[row for row in rows if "judge" in row] or rows,
        cells=_table(rows).cells(),
        sampler=run.sampler and spell(as_recorded(sampler_settings(run))),
        samples=samples,
    )


def rounded(run: Run) -> Run:
    """Rounds a run's parameters and embedding table to the precision of bfloat16.

    The arrays stay float32, and their zero bits compress to nothing.

    Args:
      run: the run.

    Returns:
      The rounded run. It is another model, so it has another id and none of the run's scores.
    """

    def coarse(array: np.ndarray) -> np.ndarray:
        is_float = array.dtype == np.float32
        return np.asarray(array).astype(jnp.bfloat16).astype(np.float32) if is_float else array

    params = jax.tree.map(coarse, run.model.params)
    constants = {k: coarse(v) if k == "table" else v for k, v in run.constants.items()}
    run, digest = run.with_constants(constants).with_params(params), runs.digest(params)
    return run.amended(
        id=f"{run.metadata.name}-{files.fingerprint(digest)}", digest=digest, rounded=True
    )


def share(run: Run, folder: Path, source: own_source.OwnSource | None = None) -> None:
    """Writes a run's parameters, all that sampling needs and a model card, whole or not at all.

    Args:
      run: a stored run.
      folder: the new folder.
      source: the user's code that the run samples by, if it has any.
    """
    rows, samples = _scores(run) if run.sampler else [], []
    if run.sampler is None:
        _log.warning("the card has no samples or scores, which need --config or --trust_code")
    elif not run.task.has_targets:
        samples = run.texts(generation.generate(jax.random.key(0), run, _SAMPLES))
        if not (rows or run.metadata.rounded):
            _log.warning("no stored score is of this run as it samples now; run --mode=evaluate")
    run = _public(run)
    with files.staged(folder) as draft:
        storage.save_without_weights(run, draft)
        checkpoints.save_weights(draft / storage.WEIGHTS, run.model.params)
        for mark in (draft / storage.WEIGHTS).glob("commit_success.txt"):
            mark.write_bytes(b"")  # Orbax writes the folder's full path in it.
        if source:
            texts = {path: privacy.source_without_folders(t) for path, t in source.texts.items()}
            own_source.write(draft, source._replace(texts=texts))
        if rows:
            files.write_json(draft / stored_scores.RESULTS, rows)
        files.write_text(draft / CARD, _card(run, rows, samples))
