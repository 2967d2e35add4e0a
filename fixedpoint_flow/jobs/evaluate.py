"""`--mode=evaluate`: score a stored run again, beside its teachers and the controls."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path

from fixedpoint_flow import presets
from fixedpoint_flow.config.sections import Data, Scoring
from fixedpoint_flow.data import preparing, sources, splits
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.formats import MissingColumn
from fixedpoint_flow.data.store import Store
from fixedpoint_flow.data.tokenizer import GPT2
from fixedpoint_flow.evaluation import summary
from fixedpoint_flow.hardware import runtime
from fixedpoint_flow.reports import report
from fixedpoint_flow.runs import history, manifest, places, storage
from fixedpoint_flow.runs import workdir as workdirs
from fixedpoint_flow.runs.code import Offered
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.sampler_settings import sampler_of
from fixedpoint_flow.scores.judge import suited_to
from fixedpoint_flow.support import files, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.corpus import Corpus, require_form
from fixedpoint_flow.tasks.exam import Exam

_log = logging.getLogger(__name__)


def _prepared(run: Run, source: str, workdir: Path, given: Mapping[str, str]) -> Store:
    """Prepares a text in a run's tokenizer. What `given` does not say is read as the run's was."""
    trained, has_targets = (
        options.record(Data, stored_config(run.metadata)["data"]),
        run.task.has_targets,
    )
    reading = Reading(
        column=trained.column if trained.target_column or not has_targets else "source",
        target_column=given.get("target_column") or trained.target_column or "target" * has_targets,
        target_source=given.get("target_source", ""),
        unit=given.get("unit") or trained.unit,
        separator=given.get("separator") or trained.separator,
        tokenizer=run.tokenizer if run.has_tokenizer else GPT2,
        is_held_out=run.task.has_examples,
        **run.task.reading_options(),
    ).for_another(given.get("column", ""))
    source = source or str(trained.source)
    if has_targets and not stores.at(source):
        sources.resolve(source, reading).refuse_unused(filter(given.get, given), "--")
    try:
        store = preparing.obtain(source, workdir / workdirs.DATA, reading)
    except MissingColumn as error:
        flags = "--column" + " and --target_column" * has_targets
        raise UserError(f"{error}. Give {flags}, as names or as numbers from 0") from error
    if run.has_tokenizer and store.tokenizer.digest() != run.tokenizer.digest():
        raise UserError(f"{run.path} and {source} use different tokenizers")
    return store


def exam_for(run: Run, source: str, workdir: Path, part: str, **given: str) -> Exam | None:
    """Finds the text to score a run on.

    Args:
      run: a stored run.
      source: another text; empty for the run's own. Examples are scored whole, unless they are the
        training data. Free text is split as the run's own was.
      workdir: where a text is prepared.
      part: the held-out part that is scored, "validation" or "test".
      **given: a `column`, `target_column`, `target_source`, `unit` or `separator` to read it by.

    Returns:
      The exam; None if the run's own text is not at hand.

    Raises:
      UserError: if the text and the run have different tokenizers.
    """
    assert run.path
    known, task = run.metadata, run.task
    rows = functools.partial(Corpus, length=known.length, task=task, drop_long=True)
    if not (source or places.is_pretrained(run.path)):
        own = workdirs.corpus_of(run.path, known)
        return Exam.of(own) if own else None
    store = _prepared(run, source, workdir, given)
    if split := known.split_of(store.index["digest"]):
        return Exam.of(rows(store, split=split, files=workdirs.files_of(run.path, known)))
    if not task.has_examples:
        return Exam.of(rows(store, split=stored_config(known)["data"].get("split", splits.AUTO)))
    require_form(store, task)
    if (own := workdirs.corpus_of(run.path, known)) is None:
        return Exam(task, None, {part: store})
    return Exam.of(rows(own.store, split=own.split.name, files=own.files | {part: store}))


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
      The settings, with a judge named. Naming a judge in `given` asks for one.

    Raises:
      UserError: if the run was scored by a user's function that is not at hand, or one of `given`
        would have no effect.
    """
    if (stamp := run.metadata.scores) and not run.scores:
        raise UserError(
            f"{run.metadata.id} is scored by its author's function {stamp.rpartition('@')[0]}; "
            "name the experiment file as --config, or give --trust_code"
        )
    chosen = {name: value for name, value in given.items() if value is not None}
    settings = stored_config(run.metadata)["eval"] | chosen | {"scores": run.scores}
    settings |= {"use_judge": True} if "judge" in chosen else {}
    found = options.record(
        Scoring, settings | {"judge": settings["judge"] or suited_to(run.tokenizer)}
    )
    for name in chosen:
        if reason := found.unused_by(run.task).get(name):
            raise UserError(f"--{name} would have no effect: {reason}. Leave it out")
    return found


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
    rank_by: str | None = None,
    language: str | None = None,
    source: str = "",
    column: str = "",
    target_column: str = "",
    target_source: str = "",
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
      rank_by: the one of a task's scores to lead with.
      language: the language of the targets, for BLEU.
      source: a text to score beside, in place of the run's own.
      column: the field that holds the text.
      target_column: for pairs, the field that holds the target.
      target_source: for pairs in parallel files, the file of the targets.
      unit: what a document of a text file is: line, paragraph or file.
      separator: the text between documents.
      workdir: takes prepared text, and a report that cannot go in the run's folder.
    """
    reading = dict(column=column, target_column=target_column, target_source=target_source)
    reading |= dict(unit=unit, separator=separator)
    if not source and (named := next(filter(reading.get, reading), "")):
        raise UserError(f"--{named} says how to read --source; give that too")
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
        rank_by=rank_by,
        language=language,
    )
    exam = exam_for(goal, source, Path(workdir), settings.held_out, **reading)
    if num_samples and exam and exam.task.has_targets and settings.held_out in exam.files:
        raise UserError("--num_samples would have no effect: your own file is scored whole")
    evaluators = summary.Evaluators.of(settings, goal.task, exam)
    if exam is None:
        _log.warning("no controls: the run's text is not at hand; name it with --source")
    findings = summary.summarise(runs, evaluators, num_steps)
    report.write(findings, written := report.folder_for(goal, Path(workdir)))
    _log.info("the report is in %s", written)
    if source and goal.task.has_examples:  # The next evaluation replaces the run's own report.
        kept = Path(workdir, f"scores-{files.fingerprint(report.results(findings))}")
        report.write(findings, kept)
        _log.info("a copy for %s is in %s", source, kept)
    print(findings.text())
