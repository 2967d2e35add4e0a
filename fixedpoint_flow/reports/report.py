"""Findings on disk: results.json, samples.jsonl, tables, figures and report.html."""

import base64
import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax
import jinja2

from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.reports import figures, published, sentences, tables
from fixedpoint_flow.reports.findings import Findings, Plot, Result, describe, name_of
from fixedpoint_flow.reports.stored_scores import RESULTS
from fixedpoint_flow.runs import places
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.scores import controls
from fixedpoint_flow.scores.distance import replicates_key
from fixedpoint_flow.support import files
from fixedpoint_flow.training import watching
from fixedpoint_flow.training.progress import read_metrics

SAMPLES, REPORT, FIGURES, TABLES = "samples.jsonl", "report.html", "figures", "tables"
OUTPUTS, _QUALITY, _SCORE = "outputs", "quality", "score"
_SHOWN_SAMPLES, _SAMPLES_BESIDE, _MOST_FEATURED = 4, 2, 3
_WATCHED = {watching.TRAINED: "training text", watching.HELD_OUT: "held-out text"}
_NOT_STORED = ("texts", "prompts")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
)


def _losses(findings: Findings) -> Plot:
    """Plots each stage's loss: on fixed draws if the run was watched, or else on its batches."""
    rows = []
    for run in findings.runs:
        lines = read_metrics(run.path) if run.path else []
        watched = [key for key in _WATCHED if any(key in line for line in lines)]
        named = {"name": run.metadata.name, "run": run.metadata.id}
        rows += [
            named | {"step": line["step"], "loss": line[key], "text": _WATCHED.get(key, "batches")}
            for key in watched or ["loss"]
            for line in lines
            if key in line
        ]
    return Plot("loss", "Loss while training", rows, "step", "loss", ("text",), "name", apart="run")


def _quality(findings: Findings) -> Plot:
    """Plots SOL against reverse perplexity, with a line for each model through its passes."""
    whole = [row for row in findings.rows if "warnings" in row]
    marks = {row["model"]: row for row in whole if row["model"] in controls.NAMES}
    rows = [row | {"name": name_of(row)} for row in whole if row["model"] not in marks]
    title = "Quality against coverage, by passes (lower left is better)"
    plot = Plot(_QUALITY, title, rows, "reverse_ppl", "sol", ("point", "name"), log="xy")
    return plot._replace(marks=list(marks.values()), tag="passes")


def _caption(row: Result) -> str:
    settings = {key: row[key] for key in ("point", "start") if key in row} | row.get("sampler", {})
    shown = (
        f"{key} {value}" for key, value in settings.items() if key not in ("num_steps", "length")
    )
    return ", ".join([describe(row), *shown])


def _beside(findings: Findings) -> list[tuple[str, list[str]]]:
    """Returns the first samples of real text and of the featured rows, or else of the best row."""
    real = next((row for row in findings.rows if row["model"] == controls.DATA), {})
    models = (row for row in findings.rows if row["model"] not in controls.NAMES)
    featured = findings.featured[-_MOST_FEATURED:] or [sentences.best(models) or {}]
    columns = [("Real text", real), *((describe(row), row) for row in featured if row)]
    return [(name, _shown(row)[:_SAMPLES_BESIDE]) for name, row in columns if "texts" in row]


def _samples(number: int, row: Result) -> Iterator[Result]:
    for place, text in enumerate(row["texts"]):
        prompt = {"prompt": row["prompts"][place]} if "prompts" in row else {}
        yield {"row": number, "model": row["model"], "steps": row["steps"], **prompt, "text": text}


def _shown(row: Result) -> list[str]:
    """Returns a row's first samples, each on a line after any prompt."""
    first = itertools.islice(_samples(0, row), _SHOWN_SAMPLES)
    return [f"{own['prompt']}\n{own['text']}" if "prompt" in own else own["text"] for own in first]


def folder_for(run: Run, workdir: Path) -> Path:
    """Chooses where the report on a stored run goes.

    Args:
      run: the run.
      workdir: the job's workdir.

    Returns:
      The run's own folder. It is a folder in the workdir if the run's is not ours to write in, or
      if the report is on another sampler than the run's own.
    """
    assert run.path
    if not (run.own_sampler or places.is_borrowed(run.path)):
        return run.path
    sampler = [as_json(run.own_sampler), run.metadata.sample] if run.own_sampler else []
    return workdir / f"scores-{files.fingerprint([*run.identity, *sampler])}"


def results(findings: Findings) -> list[Result]:
    """Extracts the rows that results.json stores.

    Args:
      findings: the findings.

    Returns:
      The rows, without the samples and the jackknife's replicates.
    """
    return [
        {
            k: v
            for k, v in row.items()
            if k not in _NOT_STORED and not k.endswith(replicates_key(""))
        }
        for row in findings.rows
    ]


def write(findings: Findings, folder: Path) -> None:
    """Writes a report, in place of any earlier one. Of several processes only the first writes.

    Args:
      findings: the findings.
      folder: the report's folder.
    """
    if jax.process_index():
        return
    images = {}
    for plot in [_quality(findings), *findings.plots, _losses(findings)]:
        for kind, image in figures.render(plot).items():
            with files.staged(folder / FIGURES / f"{plot.name}.{kind}") as draft:
                draft.write_bytes(image)
            if kind == "png":
                images[plot.name] = plot.title, base64.b64encode(image).decode()
    for number, table in enumerate(findings.tables, 1):
        files.write_text(folder / TABLES / f"table{number}.csv", tables.as_csv(table))
        files.write_text(folder / TABLES / f"table{number}.tex", tables.as_latex(table))
    sampled = [(i, row) for i, row in enumerate(findings.rows) if "texts" in row]
    if sampled:
        lines = (json.dumps(record) + "\n" for i, row in sampled for record in _samples(i, row))
        files.write_text(folder / SAMPLES, lines)
    shutil.rmtree(folder / OUTPUTS, ignore_errors=True)
    for name, texts in findings.outputs.items():
        files.write_text(folder / OUTPUTS / name, (f"{text}\n" for text in texts))
    page = _TEMPLATES.get_template("report.html.jinja").render(
        findings=findings,
        judged=next((row for row in findings.rows if "judge" in row), None),
        opening_image=images.pop(_QUALITY, None) or images.pop(_SCORE, None),
        images=images.values(),
        beside=_beside(findings),
        samples=[(_caption(row), _shown(row)) for _, row in sampled],
        published=published.TABLES,
    )
    files.write_text(folder / REPORT, page)
    files.write_json(folder / RESULTS, results(findings))
