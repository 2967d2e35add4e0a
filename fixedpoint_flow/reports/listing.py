"""A line on each run of a workdir."""

import functools
import json
from pathlib import Path

from ml_collections import ConfigDict

from fixedpoint_flow import configs, presets
from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.presets import shared
from fixedpoint_flow.reports import privacy, sentences, stored_scores
from fixedpoint_flow.reports.findings import Result, Table, label, shown, spell
from fixedpoint_flow.runs import manifest as manifests
from fixedpoint_flow.runs import workdir
from fixedpoint_flow.runs.manifest import Manifest
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.training import watching
from fixedpoint_flow.training.progress import read_metrics

_BEST, _BEST_OF_TASK = "best SOL", "best score"
_COLUMNS = (
    "run",
    "experiment",
    "parent",
    "progress",
    _BEST,
    _BEST_OF_TASK,
    "judge",
    "MB",
    "differs from the preset",
)


@functools.cache
def _preset(preset: str, name: str, kind: str, parent: str) -> Json:
    """Returns a stage's settings in a preset; for a user's method, those common to all stages."""
    is_ours = kind in presets.RECIPES
    stage = presets.stage(preset, kind) if is_ours else ConfigDict(shared.stage(preset, parent))
    settings = presets.experiment(preset).to_dict() | {name: stage.to_dict()}
    return {k: v for k, v in configs.flatten(as_json(settings)) if k != f"{name}.parent"}


def changes(manifest: Manifest) -> tuple[str, Json]:
    """Compares a run's settings with its preset, or with the nearest one if it names none.

    Args:
      manifest: the run's manifest.

    Returns:
      The name of the preset, and the settings that differ from it, by their dotted keys.
    """
    own, named = workdir.settings_of(manifest), (manifest.experiment or "").partition(":")[2]
    found = {}
    for preset in [named] if named in presets.PRESETS else presets.PRESETS:
        usual = _preset(preset, manifest.name, manifest.kind, own[f"{manifest.name}.parent"])
        found[preset] = {
            key: value
            for key, value in own.items()
            if (
                value != usual[key]
                if key in usual
                else key in (manifest.overridden or ()) or ".network." in key and manifest.teacher
            )
        }
    return min(found.items(), key=lambda item: len(item[1]))


def _under_own_judge(manifest: Manifest, rows: list[Result]) -> list[Result]:
    """Keeps the rows of one judge, reference and count, the run's own if possible."""
    settings = privacy.without_folders((manifest.config or {}).get("eval", {}))
    keys = ("judge", "protocol", "held_out", "num_samples")
    named, judges = tuple(map(settings.get, keys)), [tuple(map(row.get, keys)) for row in rows]
    chosen = named if named in judges else next(iter(judges), None)
    return [row for row, judge in zip(rows, judges, strict=True) if judge == chosen]


def _progress(folder: Path, manifest: Manifest) -> str:
    if not manifest.config:
        return "imported"
    lines, steps = read_metrics(folder), manifest.config[manifest.name]["steps"]
    done = lines[-1]["step"] if lines else 0
    state = f"done, {steps:,}" if manifest.digest else f"{done:,} of {steps:,}"
    return state + ", overfits" * bool(watching.overfitting(lines))


def _line(folder: Path, scores: list[Result]) -> Result:
    manifest = manifests.read(folder)
    line = {"parent": (manifest.teacher or manifest.init or {}).get("id")}
    line["progress"] = _progress(folder, manifest)
    if manifest.config:
        preset, changed = changes(manifest)
        line["experiment"] = f"{(manifest.experiment or manifest.name).partition(':')[0]}:{preset}"
        line[_COLUMNS[-1]] = spell(changed) or "-"
    if top := sentences.best(_under_own_judge(manifest, stored_scores.of_run(manifest, scores))):
        name, steps = top.get("ranked_by"), sentences.steps_of([top])
        if name:
            line[_BEST_OF_TASK] = f"{label(name)} {shown(name, top[name])} in {steps}"
        else:
            line |= {_BEST: f"{shown('sol', top['sol'])} in {steps}", "judge": top["judge"]}
    return line


def table(folder: Path) -> Table:
    """Lists the runs of a workdir.

    Args:
      folder: the workdir.

    Returns:
      A table with a row for each run. A run that cannot be read is listed as damaged.
    """
    runs, rows = workdir.find(folder), []
    scores = [row for inner in sorted(folder.iterdir()) for row in stored_scores.read(inner)]
    for run in runs:
        try:
            line = _line(run, scores)
        except (UserError, json.JSONDecodeError) as error:
            line = {"progress": "damaged", _COLUMNS[-1]: str(error)}
        rows.append({"run": run.name, "MB": workdir.size_of(run) / 1e6, **line})
    return Table(f"{len(rows)} run{'s' * (len(rows) != 1)} in {folder}", rows, _COLUMNS)
