"""Published figures, none of which was measured here.

`TABLES` holds those of Yoo et al. (arXiv:2607.00714v2).
"""

from fixedpoint_flow.data import sudoku
from fixedpoint_flow.reports.findings import Table

LENGTH = 1024


def _table(title: str, columns: tuple[str, ...], *rows: tuple[str, ...]) -> Table:
    return Table(title, [dict(zip(columns, row, strict=True)) for row in rows], columns)


TABLES = (
    _table(
        "Table 1: few-step generation, gPPL / entropy",
        ("model", "1 step", "2 steps", "4 steps"),
        ("Duo + DCD", "5743.29 / 6.02", "891.16 / 5.41", "250.86 / 5.37"),
        ("Duo + Di4C", "370.51 / 3.92", "210.22 / 4.63", "154.67 / 4.85"),
        ("MDLM + SDTT", "1260.86 / 5.26", "877.22 / 5.34", "339.73 / 5.38"),
        ("MDLM + Di4C", "1298.80 / 5.29", "758.23 / 5.35", "239.27 / 5.40"),
        ("FMLM", "168.30 / 5.17", "133.29 / 5.25", "111.31 / 5.26"),
        ("DFM + PSD", "180.29 / 4.91", "152.83 / 5.03", "122.32 / 5.10"),
        ("DFM + ESD", "5.33 / 0.26", "108.91 / 5.15", "77.08 / 5.27"),
        ("FMLM* offline", "113.91 / 5.37", "93.66 / 5.46", "73.86 / 5.35"),
        ("FMLM* online", "117.89 / 5.39", "98.96 / 5.47", "80.26 / 5.44"),
    ),
    _table(
        "Table 2: iterations at sampling, gPPL / entropy",
        ("iterations", "ELF, 32 steps", "LangFlow, 64 steps"),
        ("1", "101.19 / 5.51", "77.26 / 5.49"),
        ("2", "66.50 / 5.42", "57.99 / 5.42"),
        ("3", "56.67 / 5.37", "52.63 / 5.40"),
        ("4", "50.25 / 5.33", "49.37 / 5.38"),
        ("5", "46.31 / 5.31", "47.27 / 5.36"),
    ),
    _table(
        "Table 3: hours of distillation on 8 B200 GPUs",
        ("route", "K = 1", "K = 2", "K = 4", "K = 8", "K = 16", "offline route"),
        ("hours", "18", "18", "20", "23", "32", "82"),
    ),
)


_SUDOKU = {
    "easy": ("81.4", "94.4", "99.7", "99.8", "99.9"),
    "medium": ("47.8", "85.75", "97.65", "99.15", "99.35"),
    "hard": ("14.4", "17.7", "86.05", "95.0", "97.45"),
}


def on_source(source: str) -> list[Table]:
    """Looks up the best published scores on a benchmark.

    Args:
      source: the name of the data that was scored, such as `sudoku-hard:test`.

    Returns:
      A table if the data is of a benchmark that comes with the package; else an empty list.
    """
    if not (level := sudoku.level_of(source)):
        return []
    title = (
        f"Best published % solved of sudoku-{level}:test, by transformers of 25 to 30 million "
        "parameters (one pass: arXiv:2610.42018; the rest: arXiv:2609.15903)"
    )
    return [_table(title, ("1 pass", "2", "4", "8", "16"), _SUDOKU[level])]


def table_1(kind: str, steps: int) -> tuple[float, float] | None:
    """Looks up FMLM* in the paper's Table 1.

    Args:
      kind: the route, "offline" or "online".
      steps: the number of sampling steps.

    Returns:
      The gPPL and the entropy; None where the table has no entry.
    """
    row = next((row for row in TABLES[0].rows if row["model"] == f"FMLM* {kind}"), {})
    gppl, _, entropy = row.get(f"{steps} step{'s' * (steps > 1)}", "").partition(" / ")
    return (float(gppl), float(entropy)) if gppl else None
