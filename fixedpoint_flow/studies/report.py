"""Findings on disk: results.json, samples.jsonl, figures and a self-contained report.html."""

import base64
import json
from pathlib import Path

import jax
import jinja2

from fixedpoint_flow import files
from fixedpoint_flow.studies import figures, published
from fixedpoint_flow.studies.findings import Findings, Plot, Result, describe
from fixedpoint_flow.training.progress import read_metrics

RESULTS, SAMPLES, REPORT, FIGURES = "results.json", "samples.jsonl", "report.html", "figures"
_SHOWN_SAMPLES = 4
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
)


def _losses(findings: Findings) -> Plot:
    rows = [
        {**line, "name": run.metadata.name, "run": run.metadata.id}
        for run in findings.runs
        if run.path
        for line in read_metrics(run.path)
    ]
    return Plot("loss", "Training loss", rows, "step", "loss", ("run",), "name")


def _caption(row: Result) -> str:
    settings = {key: row[key] for key in ("point", "start") if key in row} | row.get("sampler", {})
    shown = (
        f"{key} {value}" for key, value in settings.items() if key not in ("num_steps", "length")
    )
    return ", ".join([describe(row), *shown])


def write(findings: Findings, folder: Path) -> None:
    """Replaces the folder's results. Of several processes only the first writes."""
    if jax.process_index():
        return
    images = []
    for plot in [*findings.plots, _losses(findings)]:
        if image := figures.render(plot):
            with files.staged(folder / FIGURES / f"{plot.name}.png") as draft:
                draft.write_bytes(image)
            images.append((plot.title, base64.b64encode(image).decode()))
    sampled = [(i, row) for i, row in enumerate(findings.rows) if "texts" in row]
    lines = (
        json.dumps({"row": i, "model": row["model"], "steps": row["steps"], "text": text}) + "\n"
        for i, row in sampled
        for text in row["texts"]
    )
    if sampled:
        files.write_text(folder / SAMPLES, "".join(lines))
    page = _TEMPLATES.get_template("report.html.jinja").render(
        findings=findings,
        judged=next((row for row in findings.rows if "judge" in row), None),
        images=images,
        samples=[(_caption(row), row["texts"][:_SHOWN_SAMPLES]) for _, row in sampled],
        published=published.TABLES,
    )
    files.write_text(folder / REPORT, page)
    results = [
        {key: value for key, value in row.items() if key != "texts"} for row in findings.rows
    ]
    files.write_json(folder / RESULTS, results)
