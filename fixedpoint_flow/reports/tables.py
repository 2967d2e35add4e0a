"""A table as CSV and as LaTeX."""

import csv
import io
import string

from fixedpoint_flow.reports.findings import Table, spell, warnings_of

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{sign: f"{{{sign}}}" for sign in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\n": " ",
    }
)


def _inert(value: object) -> object:
    """Puts a quote before text that starts like a formula, which a spreadsheet would run."""
    return (
        f"'{value}"
        if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
        else value
    )


def as_csv(table: Table) -> str:
    """Writes a table as CSV.

    Args:
      table: the table.

    Returns:
      Every column under its key, with numbers unrounded and a column for each end of an interval.
      If any row has warnings, they are the last column.
    """
    columns: dict[str, list[object]] = {}
    keys = table.keys(detailed=True)
    for key in [*keys, *(["matched", "matched_entropy"] if "matched_gppl" in keys else [])]:
        values = [row.get(key) for row in table.rows]
        if key.endswith("_interval"):
            for end, name in enumerate(("low", "high")):
                columns[f"{key}_{name}"] = [value and value[end] for value in values]
        else:
            columns[key] = [spell(v) if isinstance(v, dict) else v for v in values]
    if any(warnings := ["; ".join(warnings_of(row).values()) for row in table.rows]):
        columns["warnings"] = [*warnings]
    lines = [columns, *zip(*columns.values(), strict=True)]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        map(_inert, line) for line in lines
    )
    return text.getvalue()


def as_latex(table: Table) -> str:
    """Writes a table as LaTeX.

    Args:
      table: the table.

    Returns:
      A `table` environment for a document to input, scaled down if it is wider than the line.
      A row with warnings is marked, and a note below the table names them.
    """
    cells = [[cell.translate(_LATEX) for cell in line] for line in table.cells()]
    kinds = dict.fromkeys(kind for row in table.rows for kind in warnings_of(row))
    marks = dict(zip(kinds, string.ascii_lowercase, strict=False))
    for line, row in zip(cells[1:], table.rows, strict=True):
        if own := ",".join(marks[kind] for kind in warnings_of(row)):
            line[0] += rf"\textsuperscript{{{own}}}"
    notes = ", ".join(
        rf"\textsuperscript{{{mark}}}{kind.translate(_LATEX)}" for kind, mark in marks.items()
    )
    heading, *body = (" & ".join(line) + r" \\" for line in cells)
    columns = "".join("l" if is_words else "r" for is_words in table.are_words())
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{table.title.translate(_LATEX)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}",
        *(r"\toprule", heading, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        *([rf"\par\smallskip{{\footnotesize Warnings: {notes}.}}"] if notes else []),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
