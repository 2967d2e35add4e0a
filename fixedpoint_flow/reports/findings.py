"""What a measurement gives: results, and how to show them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.scores import base as scores
from fixedpoint_flow.scores.base import Score
from fixedpoint_flow.scores.scoring import FAULTS
from fixedpoint_flow.support import kinds
from fixedpoint_flow.support.options import Json

Result = Json
HELD_OUT_COLUMNS = ("decoded", "perplexity", "perplexity_bound")
LABELS = {
    "gppl": "gPPL",
    "gppl_interval": "95% interval of gPPL",
    "sol_interval": "95% interval",
    "reverse_ppl_interval": "95% interval of reverse perplexity",
    "tuned": "tuned settings",
    "entropy_interval": "95% interval of entropy",
    "matched_gppl": "gPPL at data entropy",
    **{name: score.label for name, score in kinds.of(Score).items() if score.label},
    "bleu": "BLEU",
    "chrf": "chrF",
    "baseline_passes": "against passes",
    "difference_interval": "its interval",
    "bleu_signature": "signature of BLEU",
    "chrf_signature": "signature of chrF",
    **{f"rouge{n}": f"ROUGE-{n}" for n in "12L"},
    "shuffled_gppl": "after shuffled prompts",
    "shuffled_gppl_interval": "its interval",
    "nll": "NLL",
    "nll_interval": "95% interval",
    "to_bayes": "to Bayes",
    "seconds": "seconds a sample",
    "latency": "ms for one text",
    "published_gppl": "published gPPL",
    "train_seconds": "training seconds",
    "petaflops": "training petaFLOPs",
}


def label(key: str) -> str:
    """Names a key of a result for a reader.

    Args:
      key: the key.

    Returns:
      The heading of its column, or the label of its axis.
    """
    if key.endswith("_interval") and key not in LABELS:
        return f"interval of {label(key.removesuffix('_interval'))}"
    return LABELS.get(key, key if "." in key else key.replace("_", " "))


def shown(key: str, value: object) -> str:
    """Formats a value for a table.

    Args:
      key: the value's key, which decides the rounding.
      value: a number, a text, an interval as a list, settings as a dict, or None.

    Returns:
      The text of the cell.
    """
    if value is None:
        return "-"
    if isinstance(value, list):
        return " to ".join(shown(key, item) for item in value)
    if isinstance(value, dict):
        return spell(value) or "-"
    if not isinstance(value, float):
        return str(value)
    if "entropy" in key or key.startswith("ratio"):
        return f"{value:.2f}"
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _cell(row: Result, key: str) -> str:
    if key == "matched_gppl" and row.get("matched") is False:
        return f"none; {shown(key, row[key])} at {row['matched_entropy']:.2f}"
    return shown(key, row.get(key))


class Table(NamedTuple):
    """Some columns of some rows. `details` are further columns, for the page alone."""

    title: str
    rows: Sequence[Result]
    columns: Sequence[str]
    details: Sequence[str] = ()

    def keys(self, *, detailed: bool = False) -> list[str]:
        """Lists the columns to show.

        Args:
          detailed: whether to include the `details` columns.

        Returns:
          The keys of the columns in which some row has a value.
        """
        wanted = [*self.columns, *(self.details if detailed else ())]
        return [key for key in wanted if any(row.get(key) is not None for row in self.rows)]

    def are_words(self, *, detailed: bool = False) -> list[bool]:
        """Tells which columns hold text, and so are aligned to the left.

        Args:
          detailed: whether to include the `details` columns.

        Returns:
          A flag for each column of `keys`.
        """
        keys = self.keys(detailed=detailed)
        return [any(isinstance(row.get(key), str | dict) for row in self.rows) for key in keys]

    def cells(self, *, detailed: bool = False) -> list[list[str]]:
        """Formats every cell.

        Args:
          detailed: whether to include the `details` columns.

        Returns:
          The line of headings, and then a line for each row.
        """
        keys = self.keys(detailed=detailed)
        return [[label(k) for k in keys], *([_cell(row, k) for k in keys] for row in self.rows)]

    def text(self) -> str:
        """Returns the table as text, in aligned columns."""
        cells = self.cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        formats = [
            f"{'<' if left else '>'}{n}" for left, n in zip(self.are_words(), widths, strict=True)
        ]
        lines = ("  ".join(map(format, line, formats)).rstrip() for line in cells)
        return "\n".join([self.title, *lines])


class Plot(NamedTuple):
    """Lines of `y` against `x`: one for each value of the `series` keys, a panel for each `panel`.

    `marks` are reference rows, each drawn as a point, or as a level if it has no `x`. Rows of
    a series that differ in the key `apart` get lines of their own, in one colour. Each point is
    labelled with its value of the key `tag`, if there is one.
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
    apart: str = ""
    tag: str = ""


class Passage(NamedTuple):
    """A captioned text, in parts that are marked or not."""

    caption: str
    parts: Sequence[tuple[str, bool]]


@dataclasses.dataclass
class Findings:
    """All that a report holds.

    Attributes:
      rows: the results, which become results.json.
      runs: the runs whose loss curves are plotted.
      note: how to read the tables.
      summary: what was found, in sentences. The first two open the report.
      featured: the rows whose samples stand beside real text.
      outputs: the lines of further text files, by their names.
    """

    title: str
    rows: list[Result]
    tables: list[Table]
    plots: list[Plot]
    runs: list[Run]
    note: str = ""
    passages: list[Passage] = dataclasses.field(default_factory=list)
    summary: list[str] = dataclasses.field(default_factory=list)
    featured: list[Result] = dataclasses.field(default_factory=list)
    outputs: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def warnings(self) -> list[str]:
        """Returns the rows' warnings. Rows of one name give each kind of warning once."""
        found = {
            (describe(row), kind): text
            for row in self.rows
            for kind, text in warnings_of(row).items()
        }
        return [f"{name}: {text}" for (name, _), text in found.items()]

    def text(self) -> str:
        """Returns the samples, tables, warnings and summary as text for a terminal."""
        passages = [
            f"{caption}: " + repr("".join(f"[{s}]" if marked else s for s, marked in parts))
            for caption, parts in self.passages
        ]
        passages += [f"{describe(r)}: {t!r}" for r in self.featured for t in r.get("texts", ())[:2]]
        warnings = [f"warning: {text}" for text in self.warnings()]
        blocks = [
            "\n".join(passages),
            *(table.text() for table in self.tables),
            "\n".join(warnings),
            "\n".join(self.summary),
        ]
        return "\n\n".join(filter(None, blocks)) + "\n"


def spell(settings: Mapping[str, object]) -> str:
    """Writes settings on one line.

    Args:
      settings: values by their keys.

    Returns:
      Text of the form `KEY=VALUE, ...`.
    """
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def name_of(row: Result) -> str:
    """Names the model of a result.

    Args:
      row: a result.

    Returns:
      The model's name, with the settings that tell it from the others in a comparison.
    """
    return str(row.get("name") or row["model"])


def describe(row: Result) -> str:
    """Names the model and the steps of a result.

    Args:
      row: a result.

    Returns:
      Text such as "online, 4 steps".
    """
    steps = row.get("steps")
    return name_of(row) + (f", {steps} step{'s' * (steps > 1)}" if steps else "")


def warnings_of(row: Result) -> dict[str, str]:
    """Sorts a result's warnings by kind.

    Args:
      row: a result.

    Returns:
      One warning of each kind, under that kind, such as "collapse".
    """
    return {text.partition(":")[0]: text for text in row.get("warnings", ())}


def faults_of(row: Result) -> list[str]:
    """Finds the warnings that keep a result from being called the best.

    Args:
      row: a result.

    Returns:
      The kinds of those warnings.
    """
    return [kind for kind in warnings_of(row) if kind in FAULTS]


def curves_of(rows: Sequence[Result]) -> list[Result]:
    """Expands results into the points of their curves of gPPL against entropy.

    Args:
      rows: the results. One without a `curve` is its own single point.

    Returns:
      A row for each point, without an interval.
    """
    bare = ({k: v for k, v in row.items() if k != "gppl_interval"} for row in rows)
    return [row | point for row in bare for point in row.get("curve") or [{}]]


def score_table(title: str, rows: Sequence[Result], *keys: str, after: Sequence[str] = ()) -> Table:
    """Builds a table with the usual columns of scores.

    Args:
      title: the table's title.
      rows: the scored results.
      *keys: the columns that tell the rows apart, after `model`.
      after: further columns, after the scores.

    Returns:
      The table.
    """
    main = ("passes", "sol", "sol_interval", "reverse_ppl", "gppl", "entropy", "matched_gppl")
    details = (
        "reverse_ppl_interval",
        "gppl_interval",
        "entropy_interval",
        *scores.columns("detail"),
    )
    return Table(title, rows, ("model", *keys, *main, *scores.columns("main"), *after), details)
