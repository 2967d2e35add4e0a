"""`--mode=compare` and `--mode=list`: the runs of a workdir, ranked or listed."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fixedpoint_flow.config import overrides
from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.data.splits import TEST
from fixedpoint_flow.evaluation import comparison, groups, task_comparison, tuning
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.evaluation.task_evaluator import TaskEvaluator
from fixedpoint_flow.hardware import runtime
from fixedpoint_flow.jobs import evaluate
from fixedpoint_flow.jobs.sampler_flags import parse_sampler_flags
from fixedpoint_flow.reports import listing, report, sentences
from fixedpoint_flow.runs import generation, history, manifest, places, storage
from fixedpoint_flow.runs import workdir as workdirs
from fixedpoint_flow.runs.code import Offered
from fixedpoint_flow.runs.places import Place
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.sampler_settings import sampler_of, sampler_settings
from fixedpoint_flow.support import files, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json

_FEWEST_SAMPLES, _USUAL_SAMPLES = 8, 256
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`.

    Attributes:
      rows: the rows of results.json.
      folder: the folder of results.json, the report and the tables.
      text: the table and the summary, for a terminal.
    """

    rows: list[Json]
    folder: Path
    text: str

    def __repr__(self) -> str:
        return f"{self.text}\n{self.folder}"


def _all_in(workdir: Path) -> list[Path]:
    """Lists a workdir's finished runs: students first, then by depth and distance from a preset."""
    order = {}
    for folder in workdirs.find(workdir):
        if (known := manifest.read_if_sound(folder)) is None:
            continue
        if not (known.digest and known.config):
            _log.warning(
                "%s is left out: it is %s",
                folder.name,
                "imported" if known.digest else "unfinished",
            )
            continue
        changed = [key for key in listing.changes(known)[1] if key.split(".")[-1] != "seed"]
        order[folder] = not known.teacher, len(history.lineage(folder)), len(changed)
    return sorted(order, key=order.__getitem__)


def _require_same(
    found: Sequence[Run], what: str, of: Callable[[Run], object], remedy: str
) -> None:
    for run in found:
        if of(run) != of(found[0]):
            names = f"{found[0].metadata.id} and {run.metadata.id}"
            raise UserError(f"{names} cannot be ranked: they have different {what}; {remedy}")


def _text_of(run: Run) -> object:
    """Returns what two runs must share. Their rows may differ if they write the same targets."""
    data = run.metadata.data or {}
    rows = () if run.task.has_targets else (data.get("packing"), run.metadata.length)
    return (*map(data.get, ("digest", "split", "files")), *rows, run.tokenizer.digest())


def evaluator_for(
    found: Sequence[Run], workdir: Path, source: str = "", **given: object
) -> Evaluator | TaskEvaluator:
    """Builds an evaluator that scores several runs alike.

    Args:
      found: the runs.
      workdir: holds the cached scores and any prepared text.
      source: the text; empty for the runs' own.
      **given: settings of `eval`. None keeps the first run's value.

    Returns:
      The evaluator of the task's own scores if it has any, and otherwise a judge's.

    Raises:
      UserError: if the runs cannot be ranked together, or their text is not at hand.
    """
    what = "data (text, tokenizer, length, packing, split or held-out files)"
    _require_same(found, what, _text_of, "name those of one by --run")
    first, task = found[0], found[0].task
    settings = evaluate.scoring_for(first, **given)
    if settings.scores and any(given.get(name) for name in ("judge", "protocol")):
        raise UserError("these runs are ranked by eval.scores, so a judge would have no effect")
    is_judged = settings.uses_judge(task) and not settings.scores
    for name in ("judge", "protocol") if is_judged else ():

        def setting(run: Run, name: str = name) -> object:
            return getattr(evaluate.scoring_for(run, **given), name)

        _require_same(found, f"{name}s", setting, f"score them all by one with --{name}")
    settings = dataclasses.replace(settings, mauve=False, match_entropy=False, use_judge=is_judged)
    if given.get("num_samples") is None and settings.num_samples < _USUAL_SAMPLES:
        settings = dataclasses.replace(settings, num_samples=_USUAL_SAMPLES)
    if settings.num_samples < _FEWEST_SAMPLES:
        raise UserError(f"an interval needs a num_samples of at least {_FEWEST_SAMPLES}")
    generation.require_few_enough(settings.num_samples, first.metadata.length)
    exams = (evaluate.exam_for(run, source, workdir, settings.held_out) for run in found)
    if (exam := next(filter(None, exams), None)) is None or (is_judged and not exam.corpus):
        raise UserError(
            "a comparison needs the runs' text, which is not at hand; name it with --source"
        )
    if is_judged:
        return Evaluator(settings, exam.corpus, workdir / workdirs.SCORES)
    return TaskEvaluator(settings, exam)


def _open(run: Run | Place, offered: Offered, trust_code: bool) -> Run:
    if not isinstance(run, Run):
        run = storage.open_for_sampling(places.locate(run), offered, trust_code)
    if run.path is None:
        raise UserError(f"{run.metadata.id} is not stored; import it by --mode=import")
    sampler_of(run)
    return run


def _found(runs: Sequence[Run | Place], workdir: Place, config: str, trust_code: bool) -> list[Run]:
    """Opens the runs that are named, or else all that the workdir has finished."""
    runtime.start(0)
    offered = Offered.in_file(config)
    return [
        _open(run, offered, trust_code)
        for run in runs or _all_in(Path(workdir or "runs").expanduser())
    ]


def compare(
    runs: Sequence[Run | Place] = (),
    *,
    workdir: Place = "",
    num_samples: int | None = None,
    num_steps: int | None = None,
    seed: int | None = None,
    judge: str | None = None,
    protocol: str | None = None,
    rank_by: str | None = None,
    language: str | None = None,
    held_out: str = TEST,
    trials: int = tuning.TRIALS,
    samplers: Sequence[Mapping[str, object]] = (),
    source: str = "",
    config: str = "",
    trust_code: bool = False,
) -> Comparison:
    """Compares each setting with the first at equal passes, by SOL or by its task's own score.

    Args:
      runs: `Run`s or their folders. By default, all that the workdir has finished.
      workdir: takes the cached scores and the report. By default the first run's, or "runs".
      num_samples: for each run and count of steps. By default the first run's, and at least 256.
      num_steps: one count of steps for the baseline. The others get as many passes.
      seed: the seed of the samples. By default the first run's `eval.seed`.
      judge: the language model that scores them. By default the runs' `eval.judge`.
      protocol: "paper" or "text". By default the runs' `eval.protocol`.
      rank_by: on a task with its own scores, the one that decides.
      language: the language of the targets, for BLEU.
      held_out: the text that decides: "test", or "validation" while you are still tuning.
      trials: how many sampler settings each model tries on validation text; 0 for its own alone.
      samplers: options of `generate`. Every run is sampled with each set, as a setting of its own.
      source: the text, where the runs' token store is not at hand; or a file of test examples.
      config: the experiment file with a user's code, as for `load_run`.
      trust_code: run each run's own copy of such code, where `config` does not have it.

    Returns:
      The rows of the comparison, its text and its report's folder.

    Raises:
      ValueError: for runs with different data or judges.
    """
    if isinstance(runs, str | os.PathLike):
        raise UserError("compare takes a list of runs; give a folder of runs as workdir=")
    options.check("num_steps", num_steps, options.Count | None)
    options.check("trials", trials, options.Whole)
    if isinstance(samplers, Mapping):
        raise UserError("samplers is a list, with a dict of options for each sampler")
    root, found = Path(workdir or "runs").expanduser(), _found(runs, workdir, config, trust_code)
    chosen = [dict(sampler) for sampler in samplers] or [{}]
    if len(found) * len(chosen) < 2:
        raise UserError(
            f"a comparison needs two finished runs or more, and has {len(found)}; or compare two "
            "samplers of one run, as with --sweep=noise_factor=1,0.9"
        )
    for run, sampler in itertools.product(found, chosen):
        if "length" in sampler or (num_steps and "num_steps" in sampler):
            raise UserError("a comparison takes the runs' own length, and num_steps only once")
        sampler_settings(run, **sampler)
    if runs and not workdir and found[0].path and not places.is_borrowed(found[0].path):
        root = found[0].path.absolute().parent
    files.require_writable(root / workdirs.SCORES)
    given = dict(num_samples=num_samples, seed=seed, judge=judge, protocol=protocol)
    given |= dict(rank_by=rank_by, language=language)
    evaluator = evaluator_for(found, root, source, held_out=held_out, **given)
    settings = [g.sampled_with(s, chosen) for g in groups.by_setting(found) for s in chosen]
    if isinstance(evaluator, TaskEvaluator):
        findings = task_comparison.compare(settings, evaluator, num_steps, trials)
    else:
        findings = comparison.compare(settings, evaluator, num_steps, trials)
    findings.summary += sentences.of_training(findings.runs)
    asked = [as_json(vars(evaluator.settings)), num_steps, source, trials, as_json(chosen)]
    models = [[run.identity, as_json(run.own_sampler)] for run in found]
    folder = root / f"compare-{files.fingerprint([asked, models])}"
    report.write(findings, folder)
    return Comparison(report.results(findings), folder, findings.text())


def print_comparison(
    run: Sequence[str] = (),
    workdir: str = "",
    num_samples: int | None = None,
    num_steps: int | None = None,
    seed: int | None = None,
    judge: str | None = None,
    protocol: str | None = None,
    rank_by: str | None = None,
    language: str | None = None,
    held_out: str = TEST,
    trials: int = tuning.TRIALS,
    sweep: Sequence[str] = (),
    source: str = "",
    config: str = "",
    trust_code: bool = False,
    sampler_flags: Sequence[str] = (),
) -> None:
    """Prints the table and the summary of `compare`, and the report's folder last.

    Args:
      run: the runs; by default, all that the workdir has finished.
      workdir: takes the cached scores and the report.
      num_samples: the samples for each run and count of steps.
      num_steps: one count of steps for the baseline. The others get as many passes.
      seed: the seed of the samples.
      judge: the language model that scores the samples.
      protocol: how gPPL is scored: "paper" or "text".
      rank_by: on a task with its own scores, the one that decides.
      language: the language of the targets, for BLEU.
      held_out: the text that decides: "test" or "validation".
      trials: how many sampler settings each model tries on validation text.
      sweep: axes of the form `OPTION=A,B,C`, whose points are the samplers to compare.
      source: the text, where the runs' token store is not at hand; or a file of test examples.
      config: the experiment file that has a run's own code.
      trust_code: whether to run the copy of its code that a run keeps.
      sampler_flags: the unparsed flags that fix options of every run's sampler.
    """
    points, found = overrides.grid(sweep), _found(run, workdir, config, trust_code)
    if twice := [
        key for key in points[0] for flag in sampler_flags if flag.partition("=")[0] == f"--{key}"
    ]:
        raise UserError(f"{twice[0]} is given twice: by --{twice[0]} and by --sweep")
    spelled = ([*sampler_flags, *(f"--{k}={v}" for k, v in point.items())] for point in points)
    samplers = [parse_sampler_flags(found[0], flags) for flags in spelled] if found else []
    given: Json = dict(num_samples=num_samples, seed=seed, judge=judge, protocol=protocol)
    given |= dict(num_steps=num_steps, held_out=held_out, trials=trials, samplers=samplers)
    given |= dict(rank_by=rank_by, language=language)
    print(compare(found, workdir=workdir or ("" if run else "runs"), source=source, **given))


def print_list(workdir: str = "runs") -> None:
    """Prints a line for each run of a workdir.

    Args:
      workdir: the folder of the runs.
    """
    print(listing.table(Path(workdir).expanduser()).text().rstrip())
