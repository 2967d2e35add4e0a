"""Tables as CSV and LaTeX."""

import csv
import shutil
import subprocess

import pytest

from fixedpoint_flow.reports import tables
from fixedpoint_flow.reports.findings import Table

HOSTILE = '=1+1, "a_b" & 50% \\input{x} #$^~<'
ROWS = [
    {"model": HOSTILE, "gppl": 1234.5678, "gppl_interval": [1000.0, 1500.0], "entropy": -0.5},
    {"model": "[second]", "gppl": None, "entropy": 3.0},
]
TABLE = Table("Of a_b", ROWS, ("model", "gppl", "gppl_interval", "absent"), ("entropy",))


def test_csv_keeps_numbers_whole_and_text_inert():
    assert list(csv.reader(tables.as_csv(TABLE).splitlines())) == [
        ["model", "gppl", "gppl_interval_low", "gppl_interval_high", "entropy"],
        [f"'{HOSTILE}", "1234.5678", "1000.0", "1500.0", "-0.5"],
        ["[second]", "", "", "", "3.0"],
    ]


def test_latex_keeps_text_as_text():
    text = tables.as_latex(TABLE)
    assert r"a\_b" + '" ' + r"\& 50\% \textbackslash{}input\{x\}" in text
    assert "& 1235 & 1000 to 1500 \\\\\n{[}second{]} & - & - " in text and "{lrr}" in text


def test_warnings_reach_both_forms():
    rows = [ROWS[1], {"model": "dull", "warnings": ["collapse: 90%", "copying: a", "copying: b"]}]
    table = Table("", rows, ("model", "entropy"))
    assert tables.as_csv(table).splitlines()[1:] == [
        "[second],3.0,",
        "dull,,collapse: 90%; copying: b",
    ]
    text = tables.as_latex(table)
    assert r"dull\textsuperscript{a,b} & -" in text and r"\textsuperscript{b}copying" in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(tmp_path):
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "a.tex").write_text(f"{start}\n{tables.as_latex(TABLE)}\\end{{document}}\n")
    subprocess.run(
        ["pdflatex", "-halt-on-error", "-interaction=batchmode", "a"], cwd=tmp_path, check=True
    )
    assert (tmp_path / "a.pdf").stat().st_size
