"""`--mode=evaluate`: score a stored run again, beside its teachers and the controls."""

import logging
from pathlib import Path

from fixedpoint_flow import presets
from fixedpoint_flow.config.experiment import Data, Scoring
from fixedpoint_flow.data import preparing
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.tokenizer import GPT2
from fixedpoint_flow.evaluation import summary
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.hardware import runtime
from fixedpoint_flow.reports import report
from fixedpoint_flow.runs import history, manifest, places, storage
from fixedpoint_flow.runs import workdir as workdirs
from fixedpoint_flow.runs.code import Offered
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.sampler_settings import sampler_of
from fixedpoint_flow.scores.judge import suited_to
from fixedpoint_flow.support import options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.corpus import Corpus

_log = logging.getLogger(__name__)


def corpus_for(run: Run, source: str, workdir: Path, **given: str) -> Corpus | None:
    """The run's own text; or `source`, read alike but for its `column`, `unit` or `separator`."""
    assert run.path
    if not (source or places.is_pretrained(run.path)):
        return workdirs.corpus_of(run.path, run.metadata)
    trained = options.record(Data, stored_config(run.metadata)["data"])
    source = source or trained.source
    reading = Reading(
        column=trained.column,
        target_column=trained.target_column,
        unit=given.get("unit") or trained.unit,
        separator=given.get("separator") or trained.separator,
        tokenizer=run.tokenizer if run.has_tokenizer else GPT2,
    )
    store = preparing.obtain(
        source, workdir / workdirs.DATA, reading.for_another(given.get("column", ""))
    )
    if run.has_tokenizer and store.tokenizer.digest() != run.tokenizer.digest():
        raise UserError(f"{run.path} and {source} use different tokenizers")
    return Corpus(store, run.metadata.length, run.task)


def stored_config(known: manifest.Manifest) -> Json:
    """An imported run has none of its own."""
    return known.config or presets.experiment("quick").to_dict()


def scoring_for(run: Run, **given: object) -> Scoring:
    """The run's `eval`, with those `given` that are not None, at the data's entropy."""
    settings = stored_config(run.metadata)["eval"] | {"match_entropy": True}
    settings |= {name: value for name, value in given.items() if value is not None}
    return options.record(
        Scoring, settings | {"judge": settings["judge"] or suited_to(run.tokenizer)}
    )


def evaluate(
    run: str,
    config: str = "",
    trust_code: bool = False,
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
    if not source and (column or unit or separator):
        raise UserError("--column, --unit and --separator say how to read --source; give that too")
    folder = places.locate(run)
    runtime.start(stored_config(manifest.read(folder))["compute"]["cpu_devices"])
    offered = Offered.in_file(config)
    found = [
        storage.open_for_sampling(path, offered, trust_code) for path in history.lineage(folder)
    ]
    runs, goal = {link.metadata.name: link for link in found}, found[-1]
    for link in reversed(found):
        sampler_of(link)
    settings = scoring_for(
        goal, num_samples=num_samples, seed=seed, judge=judge, protocol=protocol, mauve=mauve
    )
    corpus = corpus_for(goal, source, Path(workdir), column=column, unit=unit, separator=separator)
    if corpus is None:
        _log.warning("no controls: the run's text is not at hand; name it with --source")
    findings = summary.summarise(runs, Evaluator(settings, corpus), num_steps)
    report.write(findings, written := report.folder_for(goal, Path(workdir)))
    if written != folder:
        _log.info("the report is in %s", written)
    print(findings.text())
