"""From settings to finished runs: each stage finds or trains its parent, and then itself."""

import dataclasses
import functools
import logging
import os
from pathlib import Path

import jax
import numpy as np

from fixedpoint_flow.config import epochs
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.data import preparing, sources, splits
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.examples import BadExamples
from fixedpoint_flow.data.tokenizer import GPT2
from fixedpoint_flow.runs import manifest, migrations, own_source, places, provenance, storage
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.workdir import DATA
from fixedpoint_flow.spaces.base import Constants
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.tasks.corpus import Corpus
from fixedpoint_flow.training import (
    building,
    given_runs,
    inputs,
    job_settings,
    reuse,
    split_rule,
    trainer,
)

_SHARED = ("seed", "precision", "data", "compute", "eval")
_log = logging.getLogger(__name__)


class Pipeline:
    """The stages of one experiment, in one workdir.

    Attributes:
      experiment: the checked settings.
      workdir: the folder of the runs and of the prepared text.
    """

    def __init__(
        self,
        experiment: Experiment,
        workdir: Path,
        store: stores.Store | None = None,
        cache: Path | None = None,
    ):
        """A `store` stands for the training text, and a `cache` for the workdir's prepared text."""
        self.experiment, self.workdir, self._store = experiment, workdir, store
        self._cache = cache or Path(workdir, DATA)
        self._obtained: dict[str, Run] = {}

    @functools.cached_property
    def _given_runs(self) -> list[Run]:
        """The runs that stages name as `run` or `init`, without their parameters."""
        paths = filter(None, (stage.run or stage.init for stage in self.experiment.stages.values()))
        return [storage.open_without_weights(places.locate(p), self.experiment.code) for p in paths]

    @functools.cached_property
    def reading(self) -> Reading:
        """How the text is read. A run that is given brings its tokenizer, unless one is named."""
        reading = self.experiment.data.reading
        for run in self._given_runs:
            if reading.tokenizer == GPT2 and not reading.end_token and run.tokenizer_json:
                return dataclasses.replace(reading, tokenizer=run.tokenizer)
        return reading

    @functools.cached_property
    def corpus(self) -> Corpus:
        """The experiment's text, which is prepared on first use."""
        data = self.experiment.data
        store = self._store or preparing.obtain(data.source, self._cache, self.reading)
        files = {
            part: preparing.obtain(name, self._cache, data.reading_of(part, store.tokenizer))
            for part, name in data.files.items()
        }
        split = splits.NONE
        if len(files) < 2:
            split = split_rule.choose(data.split, store, self._given_runs, self.workdir)
        try:
            return Corpus(
                store, data.length, data.task, split, files=files, drop_long=data.drop_long
            )
        except BadExamples as error:
            if stores.at(data.source):
                raise
            raise error.at(sources.resolve(data.source, self.reading).places()) from error

    def variant(self, **changes: object) -> "Pipeline":
        """Changes some settings.

        Args:
          **changes: as for `Experiment.variant`.

        Returns:
          The pipeline of that experiment, in the same workdir.
        """
        return Pipeline(self.experiment.variant(**changes), self.workdir)

    def vocab_size(self, name: str) -> int:
        """Counts the vocabulary that the first teacher of a stage would have if it were trained.

        Args:
          name: the name of the stage.

        Returns:
          V.
        """
        root = self.experiment.stages[self.experiment.lineage(name)[0]]
        return len(inputs.vocabulary(root, self.corpus))

    def sized(self, name: str) -> Experiment:
        """Turns a stage's epochs, or its limit on them, into steps.

        Args:
          name: the name of the stage.

        Returns:
          The experiment, with the steps that the stage takes on this text.
        """
        return epochs.resolved(self.experiment, name, self.corpus)

    def run(self, name: str) -> Run:
        """Finds a stage's run, and trains it and its parents if need be.

        Args:
          name: the name of the stage.

        Returns:
          The finished run, with the stage's sampler and its settings.
        """
        run = self._obtain(name, train=True)
        assert run is not None
        return run

    def finished(self, name: str) -> Run | None:
        """Finds a stage's run, and trains and writes nothing.

        Args:
          name: the name of the stage.

        Returns:
          The run as `run` gives it; None if it or a parent needs training.
        """
        return self._obtain(name, train=False)

    def ready(self) -> dict[str, Path]:
        """Finds the stages that need training and have no unfinished parent. It writes nothing.

        Returns:
          The folder in which each would train, by the stage's name.
        """
        folders = {}
        for stage in map(self.experiment.stages.__getitem__, self.experiment.order):
            parent = self.finished(stage.parent) if stage.parent else None
            if (parent or not stage.parent) and not self.finished(stage.name):
                init = self._given(stage.init, stage) if stage.init else None
                folders[stage.name] = self._search(stage.name, parent, init).folder()
        return folders

    def check_given_runs(self) -> None:
        """Opens every run that the settings name, to refuse a wrong one before training."""
        for stage in map(self.experiment.stages.__getitem__, self.experiment.order):
            if stage.run:
                self.run(stage.name)
            elif stage.parent and self.experiment.stages[stage.parent].run:
                self._teacher_of(stage, self.run(stage.parent))
            if stage.init and not stage.run:
                init = self._given(stage.init, stage)
                if stage.parent:
                    _require_same_space(stage, {"vocabulary": self._vocabulary(stage.parent)}, init)

    def _given(self, path: str, stage: Stage) -> Run:
        run = storage.open_run(places.locate(path), self.experiment.code)
        self.experiment.code.warn_of_edits(building.require_kind(run, stage).metadata)
        return given_runs.adopted(run, stage, self.corpus)

    def _vocabulary(self, name: str) -> np.ndarray:
        """Returns the vocabulary that a stage has, or will have once it is trained."""
        stage = self.experiment.stages[name]
        if path := stage.run or stage.init:
            return self._given(path, stage).vocabulary.tokens
        if stage.parent:
            return self._vocabulary(stage.parent)
        return inputs.vocabulary(stage, self.corpus)

    def _obtain(self, name: str, train: bool) -> Run | None:
        if name in self._obtained:
            return self._obtained[name]
        stage = self.experiment.stages[name]
        if stage.run:
            run = self._given(stage.run, stage)
        else:
            parent = self._obtain(stage.parent, train) if stage.parent else None
            if stage.parent and parent is None:
                return None
            if (folder := self._find_or_train(stage, parent, train)) is None:
                return None
            run = storage.open_run(folder, self.experiment.code)
        self._obtained[name] = job_settings.applied(run, stage, self.experiment.flagged)
        return self._obtained[name]

    def _find_or_train(self, stage: Stage, parent: Run | None, train: bool) -> Path | None:
        init = self._given(stage.init, stage) if stage.init else None
        if parent and init:
            _require_same_space(stage, parent.constants, init)
        search = self._search(stage.name, parent, init)
        experiment, folder = search.experiment, search.folder()

        def keep_code() -> None:
            search.record(folder)
            has_code = experiment.has_own_code(stage.name) or experiment.eval.scores
            if jax.process_index() == 0 and has_code:
                own_source.write(folder, experiment.source)

        if manifest.is_finished(folder):
            _log.info("%s is already trained", folder.name)
            if train:
                keep_code()
        elif train:
            teacher, run = self._teacher_of(stage, parent), self._in_folder(search.planned, folder)
            job = trainer.Job(experiment.stages[stage.name], run, teacher, parent, init)
            trainer.train(job, self.corpus, experiment, keep_code)
        else:
            return None
        if train:
            job_settings.store_exam(folder, search.planned.metadata)
        return folder

    def _search(self, name: str, parent: Run | None, init: Run | None) -> reuse.Search:
        def of(experiment: Experiment) -> reuse.Search:
            stage, vocab_size = experiment.stages[name], self.vocab_size(name)
            tokenizer = (init or parent or self.corpus.store).tokenizer
            config = {key: experiment.given[key] for key in _SHARED} | {name: stage.given}
            run = building.build(experiment, stage, parent, init, vocab_size).amended(
                config=as_json(config), data=self.corpus.identity(), end_token=tokenizer.end_token
            )
            planned = dataclasses.replace(run, tokenizer_json=tokenizer.definition)
            return reuse.Search(experiment, planned, self.workdir, vocab_size)

        if epochs.limit_of(self.experiment, name) is not None:
            unlimited = of(self.experiment)
            stored = ((known.config or {})[name] for known in unlimited.candidates.values())
            if any(map(migrations.predates_epoch_limits, stored)):
                return unlimited
        return of(self.sized(name))

    def _teacher_of(self, stage: Stage, parent: Run | None) -> Run | None:
        """Returns the frozen run that a stage's losses get.

        A run records only its parent's parameters. A teacher further back must therefore be the
        very one that taught that parent.
        """
        if not (parent and stage.method.parents_teacher):
            return parent
        name, taught_by = self.experiment.teacher_of(stage), parent.metadata.teacher
        teacher = self.finished(name)
        if teacher is None or (taught_by and taught_by["digest"] != teacher.metadata.digest):
            raise UserError(
                f"{stage.name} needs the teacher of {parent.metadata.id}; give it as {name}.run"
            )
        return teacher

    def _in_folder(self, planned: Run, folder: Path) -> Run:
        """Opens an unfinished run, or gives a planned one its constants and its provenance."""
        if (folder / manifest.FILENAME).is_file():
            return storage.open_without_weights(folder, self.experiment.code)
        run, corpus = planned, self.corpus
        if not run.constants:
            stage = self.experiment.stages[run.metadata.name]
            vocabulary = inputs.vocabulary(stage, corpus)
            space = run.space if run.model.own_space or not stage.latents else stage.latents
            run = run.with_constants(
                {"vocabulary": vocabulary} | space.constants(corpus, vocabulary)
            )
        return dataclasses.replace(run, path=folder).amended(
            id=folder.name,
            encoder_content=run.space.content() or run.model.base_content(),
            data={**corpus.identity(), "store": os.path.relpath(corpus.store.path, folder)},
            versions=manifest.versions(),
            hardware=provenance.hardware(),
            **self.experiment.origin,
        )


def _require_same_space(stage: Stage, of_parent: Constants, init: Run) -> None:
    if not all(
        np.array_equal(value, init.constants.get(name, ())) for name, value in of_parent.items()
    ):
        raise UserError(
            f"{stage.name}.init has another vocabulary or other latents than {stage.parent}; give "
            f"the run that taught it as {stage.parent}.run, or on new text as {stage.parent}.init"
        )
