"""A table as CSV and as LaTeX."""

import csv
import io

from fixedpoint_flow.reports.findings import Table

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
    """
    columns: dict[str, list[object]] = {}
    keys = table.keys(detailed=True)
    for key in [*keys, *(["matched", "matched_entropy"] if "matched_gppl" in keys else [])]:
        values = [row.get(key) for row in table.rows]
        if key.endswith("_interval"):
            for end, name in enumerate(("low", "high")):
                columns[f"{key}_{name}"] = [value and value[end] for value in values]
        else:
            columns[key] = values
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
    """
    heading, *body = (
        " & ".join(cell.translate(_LATEX) for cell in line) + r" \\" for line in table.cells()
    )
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
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
