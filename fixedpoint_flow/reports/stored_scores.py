"""What a stored score was measured on, and finding those that hold for a run as it is now."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from fixedpoint_flow.reports.findings import Result
from fixedpoint_flow.runs.manifest import Manifest
from fixedpoint_flow.runs.sampler_settings import as_recorded, sampler_settings
from fixedpoint_flow.runs.writer import Writer
from fixedpoint_flow.support import files
from fixedpoint_flow.support.options import Json

RESULTS = "results.json"


def text_key(identity: Json) -> str:
    """Identifies the text that a result was measured beside.

    Args:
      identity: a corpus's identity, or the `data` of a manifest.

    Returns:
      The result's `text`: a hash of the tokens' digest, the length, the packing, the split and
      any held-out files.
    """
    rows = [identity.get(name) for name in ("digest", "length", "packing", "split")]
    return files.fingerprint([*rows, *filter(None, [identity.get("files")])])


def defaults_key(manifest: Manifest) -> str:
    """Identifies a run's own sampler settings and precision.

    Args:
      manifest: the run's manifest.

    Returns:
      The `defaults` of a result that was sampled by those settings, in any number of steps.
    """
    chosen = {name: value for name, value in manifest.sample.items() if value is not None}
    return files.fingerprint([chosen, manifest.precision])


def of_sampler(name: str, writer: Writer, code: str) -> Result:
    """Starts a result with all that identifies its samples.

    Args:
      name: the result's `model`.
      writer: the run and its sampler's settings.
      code: the fingerprint of the sampler's program.

    Returns:
      The row, which has no scores yet.
    """
    run, sampler, plain = writer.run, writer.settings, as_recorded(writer.settings)
    row = {
        **{k: v for k, v in plain.items() if k not in ("num_steps", "max_evals", "solver")},
        "model": name,
        "steps": sampler["num_steps"],
        "iterations": sampler.get("max_evals", 1),
        "sampler": plain,
        "sampler_code": code,
        "run": run.metadata.id,
        "weights": run.metadata.digest,
    }
    usual = sampler_settings(run, num_steps=sampler["num_steps"], length=sampler["length"])
    is_usual = sampler == usual and not run.own_sampler
    return row | ({"defaults": defaults_key(run.metadata)} if is_usual else {})


def read(folder: Path) -> list[Result]:
    """Reads a report's results.json.

    Args:
      folder: the report's folder.

    Returns:
      The rows; an empty list if there is no report, or it is damaged.
    """
    with contextlib.suppress(OSError, ValueError, TypeError):
        rows = json.loads((folder / RESULTS).read_text(encoding="utf-8"))
        return [row for row in rows if isinstance(row, dict) and "model" in row]
    return []


def _each_seed(row: Result) -> list[Result]:
    """Splits a comparison's row, which stands for several runs, into a row for each."""
    return [row | seed for seed in row.get("each_seed", [{}])]


def of_run(manifest: Manifest, rows: Iterable[Result]) -> list[Result]:
    """Selects the stored results that hold for a run.

    Args:
      manifest: the run's manifest.
      rows: the rows of some reports.

    Returns:
      The rows that have the run's parameters, its sampler's settings and its own text.
    """
    return [
        own
        for row in rows
        for own in _each_seed(row)
        if manifest.digest
        and (own.get("weights"), own.get("defaults")) == (manifest.digest, defaults_key(manifest))
        and (manifest.data is None or own.get("text") == text_key(manifest.data))
    ]
