"""The checks before any training. A real run and a dry run refuse the same things."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from fixedpoint_flow.data import preparing, sources, trained_tokenizers
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.documents import Part, Reading
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.runs import generation
from fixedpoint_flow.runs.workdir import DATA
from fixedpoint_flow.scores import judge, scoring
from fixedpoint_flow.studies import catalogue
from fixedpoint_flow.support import files, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.training import dashboards, effects, rehearsal
from fixedpoint_flow.training.pipeline import Pipeline

_TRIED_CHARACTERS = 2**24
_OF_THE_SOURCE_ALONE = {"tokenizer", "end_token", "target_source"}


def tokenizer_of(pipeline: Pipeline) -> Tokenizer:
    """Finds the tokenizer of an experiment's text, without preparing that text.

    Args:
      pipeline: the experiment's pipeline.

    Returns:
      The tokenizer.
    """
    name = pipeline.experiment.data.source
    if store := stores.at(name):
        return store.tokenizer
    source = sources.resolve(name, pipeline.reading)
    store = stores.at(str(stores.place(source, pipeline.workdir / DATA))) if source.recipe else None
    return store.tokenizer if store else source.tokenizer()


def _refuse_unused_reading(pipeline: Pipeline) -> None:
    """Refuses a flag that says how to read text, if no source or held-out file needs it."""
    data, flagged = pipeline.experiment.data, pipeline.experiment.flagged
    reading = [key for key in options.of(Reading) if f"data.{key}" in flagged]
    for part, name in data.files.items():
        if not stores.at(name):
            reads = sources.resolve(name, data.reading_of(part, data.tokenizer)).reads
            reading = [key for key in reading if key not in reads - _OF_THE_SOURCE_ALONE]
    if (store := stores.at(data.source)) is None:
        sources.resolve(data.source, pipeline.reading).refuse_unused(reading, "data.")
        return
    if (
        "tokenizer" in reading
        and not trained_tokenizers.is_recipe(data.tokenizer)
        and store.tokenizer.digest() == sources.tokenizer_of(pipeline.reading).digest()
    ):
        reading.remove("tokenizer")
    if reading:
        raise UserError(
            f"data.{reading[0]} would have no effect: {data.source} is already tokenised. Give it "
            "to --mode=prepare"
        )


def check_settings(pipeline: Pipeline) -> None:
    """Makes the checks that are possible before the text is read.

    Args:
      pipeline: the experiment's pipeline.

    Raises:
      UserError: for the first setting that cannot work or would have no effect.
    """
    whole = pipeline.experiment
    whole.refuse_unknown_keys()
    tokenizer = tokenizer_of(pipeline) if whole.order else None
    dashboards.require_wandb(whole.compute.watch.wandb)
    files.require_writable(pipeline.workdir / DATA)
    generation.require_few_enough(whole.eval.num_samples, whole.data.length)
    for experiment, name in catalogue.needs(whole):
        assert tokenizer
        stage = experiment.stages[name]
        if stage.latents and not (stage.run or stage.init):
            stage.latents.check(f"{name}.latents", tokenizer, whole.data.length)
        rehearsal.check_networks(experiment, name)
    if whole.order:
        _refuse_unused_reading(pipeline)
        effects.refuse_unused(whole, whole.needed)
    if whole.eval.judge and whole.eval.uses_judge(whole.data.task):
        scoring.Scorer(judge.open_judge(whole.eval.judge), mauve=whole.eval.mauve)


def check_text(pipeline: Pipeline) -> None:
    """Prepares the text, and checks the given runs, a user's code and the judge against it.

    Args:
      pipeline: the experiment's pipeline.

    Raises:
      UserError: for the first of these that cannot work.
    """
    corpus = pipeline.corpus
    pipeline.check_given_runs()
    for experiment, name in catalogue.needs(pipeline.experiment):
        rehearsal.rehearse(experiment, name, pipeline.vocab_size(name))
    settings = pipeline.experiment.eval
    name = settings.judge or judge.suited_to(corpus.store.tokenizer)
    if name == judge.TrueChain.name and settings.uses_judge(corpus.task):
        scoring.Scorer(judge.TrueChain()).score(corpus.texts(settings.num_samples))


def trial_store(pipeline: Pipeline, scratch: Path) -> stores.Store | None:
    """Prepares the text for a dry run.

    Of a text that is too long it still reads the start, and refuses what is wrong there.

    Args:
      pipeline: the experiment's pipeline.
      scratch: a temporary folder for the store.

    Returns:
      The store; None if the text is too long or remote.
    """
    source, is_whole = sources.resolve(pipeline.experiment.data.source, pipeline.reading), True

    def start() -> Iterator[Part]:
        nonlocal is_whole
        size = 0
        for number, (text, ends) in enumerate(source.documents()):
            awaits_target = source.has_pairs and number % 2 == 0
            is_whole = (size := size + len(text)) < _TRIED_CHARACTERS or awaits_target
            yield text, ends or not is_whole
            if not is_whole:
                return

    if source.is_remote:
        return None
    store = preparing.prepare(dataclasses.replace(source, documents=start), scratch)
    return store if is_whole else None
