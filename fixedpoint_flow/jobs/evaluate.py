"""`--mode=evaluate`: score a stored run again, beside its teachers and the controls."""

import logging
from pathlib import Path

from fixedpoint_flow import options, presets
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.packing import Corpus
from fixedpoint_flow.data.tokenizer import GPT2
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.jobs import runtime
from fixedpoint_flow.runs import code, manifest
from fixedpoint_flow.runs import run as runs
from fixedpoint_flow.studies import report, summary
from fixedpoint_flow.studies.evaluator import Evaluator
from fixedpoint_flow.training.pipeline import DATA
from fixedpoint_flow.training.settings import Scoring

_log = logging.getLogger(__name__)


def _chain(folder: Path, config: str) -> dict[str, runs.Run]:
    """The run, after those of its teachers that still lie beside it."""
    chain, offered = [runs.load_run(folder, config=config)], code.in_file(config)
    while teacher := chain[0].metadata.teacher:
        beside = folder.resolve().parent / teacher["id"]
        if not (beside / manifest.FILENAME).is_file():
            break
        if manifest.read(beside).digest != teacher["digest"]:
            _log.warning("%s has changed since it taught this run, and is left out", beside)
            break
        chain.insert(0, runs.open_run(beside, offered))
    return {run.metadata.name: run for run in chain}


def _corpus(
    run: runs.Run, folder: Path, source: str, workdir: Path, reading: Reading
) -> Corpus | None:
    data = run.metadata.data or {"packing": "wrapped"}
    if source:
        store = stores.obtain(source, workdir / DATA, reading)
        if run.has_tokenizer and store.tokenizer.digest() != run.tokenizer.digest():
            raise UserError(f"{folder} and {source} use different tokenizers")
    elif "store" in data and (folder / data["store"] / stores.INDEX).is_file():
        store = stores.open_store(folder / data["store"])
    else:
        _log.warning("no controls: the run's text is not at hand; name it with --source")
        return None
    return Corpus(store, run.metadata.length, data["packing"])


def evaluate(
    run: str,
    config: str = "",
    num_steps: int | None = None,
    num_samples: int | None = None,
    seed: int | None = None,
    judge: str | None = None,
    protocol: str | None = None,
    mauve: bool | None = None,
    source: str = "",
    column: str = "",
    unit: str = "",
    separator: str = "",
    workdir: str = "runs",
) -> None:
    """Prints the table, with gPPL at the data's entropy, and rewrites the run's report."""
    folder = Path(run)
    stored = manifest.read(folder).config or presets.experiment("quick").to_dict()
    runtime.start(stored["compute"]["cpu_devices"])
    chain = _chain(folder, config)
    given = {
        "num_samples": num_samples,
        "seed": seed,
        "judge": judge,
        "protocol": protocol,
        "mauve": mauve,
        "match_entropy": True,
    }
    settings = stored["eval"] | {name: value for name, value in given.items() if value is not None}
    goal = list(chain.values())[-1]
    settings["judge"] = settings["judge"] or summary.judge_of(goal)
    trained = stored["data"]
    reading = Reading(
        column=trained["column"],
        unit=unit or trained["unit"],
        separator=separator or trained.get("separator", ""),
        tokenizer=goal.tokenizer if goal.has_tokenizer else GPT2,
    )
    corpus = _corpus(goal, folder, source, Path(workdir), reading.for_another(column))
    evaluator = Evaluator(options.record(Scoring, settings), corpus)
    findings = summary.summarise(chain, evaluator, num_steps)
    report.write(findings, folder)
    print(findings.text())
