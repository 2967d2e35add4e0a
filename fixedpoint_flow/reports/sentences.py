"""What was found, in words."""

from collections.abc import Iterable, Iterator, Sequence

from fixedpoint_flow.reports.findings import Result, name_of, shown
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.scores.controls import DATA, NAMES, ORDERS
from fixedpoint_flow.training import watching
from fixedpoint_flow.training.progress import read_metrics


def listed(items: Sequence[str]) -> str:
    """Joins items as a sentence would.

    Args:
      items: one text or more.

    Returns:
      Text such as "1, 2 and 4".
    """
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def steps_of(rows: Sequence[Result]) -> str:
    """Names the counts of steps of some results.

    Args:
      rows: the results.

    Returns:
      Text such as "1 and 2 steps".
    """
    counts = list(dict.fromkeys(str(row["steps"]) for row in rows))
    return f"{listed(counts)} step{'s' * (counts != ['1'])}"


def score(row: Result) -> str:
    """Formats a result's gPPL and entropy.

    Args:
      row: a result.

    Returns:
      "gPPL / entropy", at the data's entropy if the result reaches it.
    """
    keys = ("matched_gppl", "matched_entropy") if row.get("matched") else ("gppl", "entropy")
    return " / ".join(shown(key, row[key]) for key in keys)


def best(rows: Iterable[Result]) -> Result | None:
    """Chooses the best of some results.

    Args:
      rows: the results.

    Returns:
      The result with the lowest gPPL at the data's entropy. If none reaches that entropy, it is the
      lowest without a warning, or None.
    """
    scored = [row for row in rows if row.get("gppl")]
    if matched := [row for row in scored if row.get("matched")]:
        return min(matched, key=lambda row: row["matched_gppl"])
    sound = [row for row in scored if not row.get("warnings")]
    return min(sound, key=lambda row: row["gppl"], default=None)


def of_scores(rows: Sequence[Result]) -> Iterator[str]:
    """Summarises the scores of models and controls.

    Args:
      rows: the results.

    Yields:
      Sentences on the best model, on the controls, and on models that miss the data's entropy.
    """
    models = [row for row in rows if row["model"] not in NAMES and row.get("gppl")]
    if top := best(models):
        where = "At the data's entropy the" if top.get("matched") else "Entropy is not matched. The"
        name = name_of(top) + (f" ({top['point']})" if "point" in top else "")
        yield f"{where} lowest gPPL / entropy is {score(top)}, by {name} in {steps_of([top])}."
    names = {DATA: "Real text scores", **{name: f"the {name}" for name in ORDERS}}
    controls = {r["model"]: r for r in rows if r["model"] in names and r.get("gppl")}
    if DATA in controls:
        yield listed([f"{names[name]} {score(row)}" for name, row in controls.items()]) + "."
    short: dict[str, list[Result]] = {}
    for row in (row for row in models if row.get("matched") is False):
        short.setdefault(name_of(row), []).append(row)
    if short:
        parts = [f"{name} in {steps_of(own)}" for name, own in short.items()]
        yield f"The data's entropy was not reached by {listed(parts)}."


def of_training(runs: Iterable[Run]) -> Iterator[str]:
    """Reports overfitting.

    Args:
      runs: the runs whose logs to read.

    Yields:
      For each stage, a sentence on the first of its runs that overfits.
    """
    told = set()
    for run in runs:
        sign = run.path and watching.overfitting(read_metrics(run.path))
        if sign and run.metadata.name not in told:
            told.add(run.metadata.name)
            yield f"The run {run.metadata.id} is {sign}."
