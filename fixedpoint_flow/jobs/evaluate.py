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
    """Finds the text to score a run beside.

    Args:
      run: a stored run.
      source: another text, which is read as the run's own was; empty for the run's own.
      workdir: where a text is prepared.
      **given: a `column`, `unit` or `separator` to read the text by.

    Returns:
      The corpus; None if the run's own text is not at hand.

    Raises:
      UserError: if the text and the run have different tokenizers.
    """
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
    split = run.metadata.split_of(store.index["digest"]) or trained.split
    return Corpus(store, run.metadata.length, run.task, split)


def stored_config(known: manifest.Manifest) -> Json:
    """Returns the config that a run was trained with.

    Args:
      known: the run's manifest.

    Returns:
      The config. An imported run has none, and gets that of the preset `quick`.
    """
    return known.config or presets.experiment("quick").to_dict()


def scoring_for(run: Run, **given: object) -> Scoring:
    """Builds the `eval` settings for scoring a stored run.

    Args:
      run: the run.
      **given: settings that replace the run's own, unless they are None.

    Returns:
      The settings, with a judge named.
    """
    settings = stored_config(run.metadata)["eval"].copy()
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
    held_out: str | None = None,
    source: str = "",
    column: str = "",
    unit: str = "",
    separator: str = "",
    workdir: str = "runs",
) -> None:
    """Prints a run's scores, and rewrites its report.

    Args:
      run: the run.
      config: the experiment file that has a run's own code.
      trust_code: whether to run the copy of its code that a run keeps.
      num_steps: one count of steps, in place of the run's `eval_steps`.
      num_samples: the samples for each run and count of steps.
      seed: the seed of the samples.
      judge: the language model that scores the samples.
      protocol: how gPPL is scored: "paper" or "text".
      mauve: whether to compute MAUVE too.
      held_out: the part of the text to compare with: "validation" or "test".
      source: a text to score beside, in place of the run's own.
      column: the field that holds the text.
      unit: what a document of a text file is: line, paragraph or file.
      separator: the text between documents.
      workdir: takes prepared text, and a report that cannot go in the run's folder.
    """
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
        goal,
        num_samples=num_samples,
        seed=seed,
        judge=judge,
        protocol=protocol,
        mauve=mauve,
        held_out=held_out,
    )
    corpus = corpus_for(goal, source, Path(workdir), column=column, unit=unit, separator=separator)
    if corpus is None:
        _log.warning("no controls: the run's text is not at hand; name it with --source")
    findings = summary.summarise(runs, Evaluator(settings, corpus), num_steps)
    report.write(findings, written := report.folder_for(goal, Path(workdir)))
    if written != folder:
        _log.info("the report is in %s", written)
    print(findings.text())
