"""What a measurement gives: results, and how to show them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from fixedpoint_flow.options import Json
from fixedpoint_flow.runs.run import Run

Result = Json
SCORE_COLUMNS = ("passes", "gppl", "gppl_interval", "entropy", "matched_gppl", "distinct")
DETAIL_COLUMNS = ("entropy_interval", "rep4", "self_bleu", "copied", "broken", "mauve")
LABELS = {
    "gppl": "gPPL",
    "gppl_interval": "95% interval",
    "entropy_interval": "95% interval of entropy",
    "matched_gppl": "gPPL at data entropy",
    "rep4": "rep-4",
    "self_bleu": "self-BLEU",
    "mauve": "MAUVE",
    "nll": "NLL",
    "nll_interval": "95% interval",
    "to_bayes": "to Bayes",
    "seconds": "seconds a sample",
}


def label(key: str) -> str:
    """The name that a reader sees for a key of a row."""
    return LABELS.get(key, key if "." in key else key.replace("_", " "))


def _shown(key: str, value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, list):
        return " to ".join(_shown(key, item) for item in value)
    if not isinstance(value, float):
        return str(value)
    if "entropy" in key:
        return f"{value:.2f}"
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _cell(row: Result, key: str) -> str:
    if key == "matched_gppl" and row.get("matched") is False:
        return f"none; {_shown(key, row[key])} at {row['matched_entropy']:.2f}"
    return _shown(key, row.get(key))


class Table(NamedTuple):
    """Some columns of some rows. `details` are further columns, for the page alone."""

    title: str
    rows: Sequence[Result]
    columns: Sequence[str]
    details: Sequence[str] = ()

    def cells(self, *, detailed: bool = False) -> list[list[str]]:
        """The heading, then each row. A column that no row has is left out."""
        wanted = [*self.columns, *(self.details if detailed else ())]
        keys = [key for key in wanted if any(row.get(key) is not None for row in self.rows)]
        return [[label(k) for k in keys], *([_cell(row, k) for k in keys] for row in self.rows)]

    def text(self) -> str:
        """The table in aligned columns."""
        cells = self.cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = (
            [line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in cells
        )
        return "\n".join([self.title, *map("  ".join, lines)])


class Plot(NamedTuple):
    """Lines of `y` against `x`: one for each value of the `series` keys, a panel for each `panel`.

    `marks` are reference rows, each drawn as a point, or as a level if it has no `x`.
    """

    name: str
    title: str
    rows: Sequence[Result]
    x: str
    y: str
    series: Sequence[str] = ("model",)
    panel: str = ""
    log: str = "y"
    marks: Sequence[Result] = ()


class Passage(NamedTuple):
    """A captioned text, in parts that are marked or not."""

    caption: str
    parts: Sequence[tuple[str, bool]]


@dataclasses.dataclass
class Findings:
    """`rows` become results.json, and `runs` give the loss curves."""

    title: str
    rows: list[Result]
    tables: list[Table]
    plots: list[Plot]
    runs: list[Run]
    note: str = ""
    passages: list[Passage] = dataclasses.field(default_factory=list)

    def warnings(self) -> list[str]:
        """The rows' warnings. Rows of one name give each kind once."""
        found = ((describe(row), text) for row in self.rows for text in row.get("warnings", ()))
        kinds = {(name, text.split(":")[0]): f"{name}: {text}" for name, text in found}
        return list(kinds.values())

    def text(self) -> str:
        """The passages, tables and warnings, for a terminal."""
        passages = [
            f"{caption}: " + repr("".join(f"[{s}]" if marked else s for s, marked in parts))
            for caption, parts in self.passages
        ]
        warnings = [f"warning: {text}" for text in self.warnings()]
        blocks = [
            "\n".join(passages),
            *(table.text() for table in self.tables),
            "\n".join(warnings),
        ]
        return "\n\n".join(filter(None, blocks)) + "\n"


def describe(row: Result) -> str:
    """A scored row's model and steps, such as "online, 4 steps"."""
    steps = row.get("steps")
    return row["model"] + (f", {steps} step{'s' * (steps > 1)}" if steps else "")


def score_table(title: str, rows: Sequence[Result], *keys: str, after: Sequence[str] = ()) -> Table:
    """Scored rows, told apart by `keys`."""
    return Table(title, rows, ("model", *keys, *SCORE_COLUMNS, *after), DETAIL_COLUMNS)
