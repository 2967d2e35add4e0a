"""What was found, in words."""

from collections.abc import Iterable, Iterator, Sequence

from fixedpoint_flow.reports.findings import Result, faults_of, name_of, shown
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.scores.controls import NAMES, ORDERS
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


def best(rows: Iterable[Result]) -> Result | None:
    """Chooses the best result, among those that neither collapse nor copy.

    Args:
      rows: the results.

    Returns:
      The one with the highest score of its task, or else with the lowest SOL; or None.
    """
    sound = [row for row in rows if not faults_of(row)]
    if ranked := [row for row in sound if row.get("ranked_by")]:
        return max(ranked, key=lambda row: row[row["ranked_by"]])
    return min((row for row in sound if row.get("sol")), key=lambda row: row["sol"], default=None)


def lead(row: Result) -> float:
    """Measures how far a judged result is ahead of its baseline.

    Args:
      row: a result with a `ratio` of SOLs, or a `difference` of a task's score.

    Returns:
      A number that is positive if it is ahead, and grows with its lead.
    """
    return float(row["difference"] if "difference" in row else 1 - row["ratio"])


def verdict(row: Result) -> str:
    """Words the verdict of a comparison.

    Args:
      row: a judged result.

    Returns:
      Words that can follow "is". A mixed verdict comes with its objections.
    """
    if "objections" not in row:
        return str(row["verdict"])
    if lead(row) > 0:
        return f"not better, because of {row['objections']},"
    return f"not found worse, because of the baseline's {row['objections']},"


def of_controls(rows: Sequence[Result]) -> Iterator[str]:
    """Sets the strongest n-gram control and real text beside the best model.

    Args:
      rows: the results of the controls and of the models.

    Yields:
      One sentence, if there are controls. It is a caution if a model is clearly ahead of real text.
    """
    ngrams = [row for row in rows if row["model"] in ORDERS and row.get("sol")]
    if not ngrams:
        return
    control, top = min(ngrams, key=lambda row: row["sol"]), best(_models(rows))
    text = f"The strongest control, the {control['model']}, "
    text += f"has a SOL of {shown('sol', control['sol'])}"
    if faults := faults_of(control):
        text += f" (with {listed(faults)})"
    if top and top["sol_interval"][1] < top.get("data_sol", 0):
        yield (
            "This ranking should not be trusted: the held-out text is so unlike the training text "
            f"that real rows have a SOL of {shown('sol', top['data_sol'])}, and the "
            f"{control['model']} has {shown('sol', control['sol'])}."
        )
        return
    if top:
        side = "lower" if control["sol"] < top["sol"] else "higher"
        text += f", which is {side} than the best model's {shown('sol', top['sol'])}"
    yield f"{text}; real text has {shown('sol', control.get('data_sol'))}."


def _models(rows: Sequence[Result]) -> list[Result]:
    """Keeps the results of models whose whole texts a judge has scored."""
    whole = (row for row in rows if "warnings" in row and "ranked_by" not in row)
    return [row for row in whole if row["model"] not in NAMES]


def of_scores(rows: Sequence[Result]) -> Iterator[str]:
    """Summarises the scores of models and controls.

    Args:
      rows: the results.

    Yields:
      A sentence on the best model, and one on the controls.
    """
    models = _models(rows)
    if top := best(models):
        name = name_of(top) + (f" ({top['point']})" if "point" in top else "")
        own, real = (shown("reverse_ppl", top.get(k)) for k in ("reverse_ppl", "data_reverse_ppl"))
        yield (
            f"The model nearest to real text is {name} in {steps_of([top])}, with a SOL of "
            f"{shown('sol', top['sol'])} and a reverse perplexity of {own} "
            f"(real text has {real})."
        )
    elif any(row.get("sol") for row in models):
        yield "No model is ranked, because each one collapses, repeats itself or copies."
    elif models:
        yield "No model is ranked, because none has a SOL, and gPPL alone rewards dull text."
    yield from of_controls(rows)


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
