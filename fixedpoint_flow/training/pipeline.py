"""From settings to finished runs: each stage finds or trains its teacher, then itself."""

import dataclasses
import functools
import logging
import os
from pathlib import Path

import jax
import numpy as np

from fixedpoint_flow.config import epochs, identity
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.data import preparing
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.packing import Corpus
from fixedpoint_flow.data.tokenizer import GPT2
from fixedpoint_flow.runs import code, manifest, own_source, places, provenance
from fixedpoint_flow.runs import run as runs
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.workdir import DATA
from fixedpoint_flow.support import files, hub
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.training import building, growth, reuse, sampler_defaults, spaces, trainer

_SHARED = ("seed", "precision", "data", "compute", "eval")
_log = logging.getLogger(__name__)


class Pipeline:
    """The stages of one experiment, in one workdir."""

    def __init__(self, experiment: Experiment, workdir: Path, store: stores.Store | None = None):
        """`store` stands for the experiment's text."""
        self.experiment, self.workdir, self._store = experiment, workdir, store
        self._code = code.in_settings(experiment.given)
        self._obtained: dict[str, Run] = {}

    @functools.cached_property
    def reading(self) -> Reading:
        """How the text is read. A run that is given brings its tokenizer, unless one is named."""
        reading, stages = self.experiment.data.reading, self.experiment.stages.values()
        for path in filter(None, (stage.run or stage.init for stage in stages)):
            run = runs.open_without_weights(places.locate(path), self._code)
            if reading.tokenizer == GPT2 and not reading.end_token and run.tokenizer_json:
                return dataclasses.replace(reading, tokenizer=run.tokenizer)
        return reading

    @functools.cached_property
    def corpus(self) -> Corpus:
        """The experiment's text, prepared if it has not been."""
        data = self.experiment.data
        store = self._store or preparing.obtain(data.source, self.workdir / DATA, self.reading)
        return Corpus(store, data.length, data.packing)

    def variant(self, **changes: object) -> "Pipeline":
        """The same experiment with some settings changed."""
        return Pipeline(self.experiment.variant(**changes), self.workdir)

    def vocab_size(self, name: str) -> int:
        """Of the chain that leads to a stage, if its root is yet to be trained."""
        root = self.experiment.stages[self.experiment.chain(name)[0]]
        return len(spaces.vocabulary_of(root, self.corpus))

    def _given(self, path: str, stage: Stage) -> Run:
        run = building.require_kind(runs.open_run(places.locate(path), self._code), stage)
        code.warn_of_edits(run.metadata, self._code)
        run = spaces.adopt(run, stage, self.corpus)
        return run if stage.run else growth.grown(run, self.corpus)

    def check_given_runs(self) -> None:
        """Opens every run that the settings name, to refuse a wrong one before training."""
        for stage in map(self.experiment.stages.__getitem__, self.experiment.order):
            if stage.run:
                self.obtain(stage.name)
            elif stage.parent and self.experiment.stages[stage.parent].run:
                self._teacher_of(stage, self.obtain(stage.parent))
            if stage.init and not stage.run:
                init = self._given(stage.init, stage)
                if stage.parent:
                    _require_same_space(stage, {"vocabulary": self._vocabulary(stage.parent)}, init)

    def _vocabulary(self, name: str) -> np.ndarray:
        """That which a stage has, or will have once it is trained."""
        stage = self.experiment.stages[name]
        if path := stage.run or stage.init:
            return self._given(path, stage).constants["vocabulary"]
        if stage.parent:
            return self._vocabulary(stage.parent)
        return spaces.vocabulary_of(stage, self.corpus)

    def obtain(self, name: str, *, train: bool = True) -> Run | None:
        """A stage's finished run, trained now if need be; or None, if `train` forbids that."""
        if name in self._obtained:
            return self._obtained[name]
        stage = self.experiment.stages[name]
        if stage.run:
            run = self._given(stage.run, stage)
        else:
            parent = self.obtain(stage.parent, train=train) if stage.parent else None
            if stage.parent and parent is None:
                return None
            if (folder := self._trained(name, parent, train)) is None:
                return None
            run = runs.open_run(folder, self._code)
        self._obtained[name] = sampler_defaults.applied(run, stage, self.experiment.flagged)
        return self._obtained[name]

    def _trained(self, name: str, parent: Run | None, train: bool) -> Path | None:
        """The folder of a stage's finished run; None if it needs training, and `train` is False."""
        stage = self.experiment.stages[name]
        init = self._given(stage.init, stage) if stage.init else None
        if parent and init:
            _require_same_space(stage, parent.constants, init)
        is_old = self._predates_epochs(stage, parent, init)
        experiment = self.experiment if is_old else self.sized(name)
        stage = experiment.stages[name]
        settings = self._settings_key(stage, parent, init)
        search = reuse.Search(experiment, name, settings, self.vocab_size(name))
        folder = search.folder(self._folder(stage, parent, init))

        def keep_code() -> None:
            search.record(folder)
            if jax.process_index() == 0 and experiment.has_own_code(name):
                own_source.write(folder, experiment.source)

        if manifest.is_finished(folder):
            _log.info("%s is already trained", folder.name)
            if train:
                keep_code()
        elif train:
            teacher = self._teacher_of(stage, parent)
            untrained = self._untrained(experiment, stage, folder, parent, init)
            job = trainer.Job(stage, self._seed(stage), untrained, teacher, parent, init)
            trainer.train(job, self.corpus, experiment, keep_code)
        else:
            return None
        return folder

    def sized(self, name: str) -> Experiment:
        """The experiment, with the steps that a stage takes on this text."""
        return epochs.resolved(self.experiment, name, self.corpus)

    def _predates_epochs(self, stage: Stage, parent: Run | None, init: Run | None) -> bool:
        """A run that was started before presets had limits on epochs goes on to all its steps."""
        if epochs.limit_of(self.experiment, stage.name) is None:
            return False
        folder = self._folder(stage, parent, init)
        stored = manifest.read(folder).config if (folder / manifest.FILENAME).is_file() else None
        return stored is not None and "epoch_limit" not in stored[stage.name]

    def _teacher_of(self, stage: Stage, parent: Run | None) -> Run | None:
        """A run's name holds only its parent's weights, so this must be that parent's own."""
        if not (parent and stage.method.parents_teacher):
            return parent
        name, taught_by = self.experiment.teacher_of(stage), parent.metadata.teacher
        teacher = self.obtain(name, train=False)
        if teacher is None or (taught_by and taught_by["digest"] != teacher.metadata.digest):
            raise UserError(
                f"{stage.name} needs the teacher of {parent.metadata.id}; give it as {name}.run"
            )
        return teacher

    def run(self, name: str) -> Run:
        """A stage's finished run."""
        run = self.obtain(name)
        assert run is not None
        return run

    def _seed(self, stage: Stage) -> int:
        return self.experiment.seed if stage.seed is None else stage.seed

    def run_id(self, stage: Stage, teacher: Run | None, init: Run | None) -> str:
        """The name of a stage's folder."""
        parents = [run and run.identity for run in (teacher, init)]
        settings = stage.given, self._seed(stage), self.experiment.precision
        return identity.run_id(stage.name, *settings, self.corpus.identity(), parents)

    def _settings_key(self, stage: Stage, teacher: Run | None, init: Run | None) -> str:
        """As `run_id`, but the same after any edit to a user's code."""
        given = identity.without_stamps(identity.as_json(stage.given))
        named = self.run_id(dataclasses.replace(stage, given=given), teacher, init)
        return files.fingerprint([named, self.corpus.store.tokenizer.digest()])

    def _folder(self, stage: Stage, teacher: Run | None, init: Run | None) -> Path:
        """An id knows a text by its tokens alone, and two tokenizers can give the same ones."""
        folder = self.workdir / self.run_id(stage, teacher, init)
        tokenizer = self.corpus.store.tokenizer
        if not (folder / manifest.FILENAME).is_file():
            return folder
        stored = runs.open_without_weights(folder, self._code).tokenizer
        if stored.content == tokenizer.content or stored.digest() == tokenizer.digest():
            return folder
        other = files.fingerprint([folder.name, tokenizer.digest()])
        return folder.with_name(f"{stage.name}-{other}")

    def _untrained(
        self,
        experiment: Experiment,
        stage: Stage,
        folder: Path,
        teacher: Run | None,
        init: Run | None,
    ) -> Run:
        if (folder / manifest.FILENAME).is_file():
            return runs.open_without_weights(folder, self._code)
        corpus, source = self.corpus, init or teacher
        run = building.build(experiment, stage, teacher, init, self.vocab_size(stage.name))
        if source is None:
            constants = {"vocabulary": (vocabulary := spaces.vocabulary_of(stage, corpus))}
            if stage.latents and not run.model.inner_latents:
                constants |= spaces.latent_constants(stage.latents, corpus, vocabulary)
            model = run.model.replace(table=constants.get("table"))
            run = dataclasses.replace(run, model=model, constants=constants)
        tokenizer, space = (source or corpus.store).tokenizer, run.metadata.latents
        config = {key: experiment.given[key] for key in _SHARED} | {stage.name: stage.given}
        return dataclasses.replace(run, tokenizer_json=tokenizer.definition, path=folder).amended(
            id=folder.name,
            end_token=tokenizer.end_token,
            encoder_content=hub.content(space["encoder"]) if run.metadata.is_contextual else None,
            data={**corpus.identity(), "store": os.path.relpath(corpus.store.path, folder)},
            config=identity.as_json(config),
            versions=manifest.versions(),
            hardware=provenance.hardware(),
            **self.experiment.origin,
        )


def _require_same_space(stage: Stage, teachers: dict[str, np.ndarray], init: Run) -> None:
    if not all(
        np.array_equal(value, init.constants.get(name, ())) for name, value in teachers.items()
    ):
        raise UserError(
            f"{stage.name}.init has another vocabulary or other latents than {stage.parent}; give "
            f"the run that taught it as {stage.parent}.run, or on new text as {stage.parent}.init"
        )
