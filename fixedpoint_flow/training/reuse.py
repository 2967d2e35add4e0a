"""Finding the stored run that a stage would train, if the workdir has one.

A stored run is a candidate if its manifest has the stage's settings, text and parents. Beside that
manifest, a fingerprint records the program that trained it. A candidate is used again as long as
the code still traces to that program.
"""

import contextlib
import dataclasses
import functools
import inspect
import logging
from pathlib import Path
from types import ModuleType

import jax
import numpy as np

from fixedpoint_flow import __version__, configs
from fixedpoint_flow.config import identity
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stamps import without_stamps
from fixedpoint_flow.core import chips
from fixedpoint_flow.data import splits
from fixedpoint_flow.data.examples import Examples
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.networks import attention
from fixedpoint_flow.runs import fingerprints, manifest, storage
from fixedpoint_flow.runs.manifest import Manifest
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support import files, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.corpus import Corpus
from fixedpoint_flow.training import building, given_runs, inputs
from fixedpoint_flow.training.step import TrainStep

FILENAME = "fingerprint.json"
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """The code that a run was last found to agree with. All but `versions` are hashes.

    Attributes:
      program: its initialisation and its update, as traced.
      first_program: `program` when its training began, which no upgrade changes; empty if unknown.
      package: the source of this package.
      own: the source of the user's own code; empty without any.
      versions: the versions of this package and its libraries.
    """

    program: str
    first_program: str
    package: str
    own: str
    versions: Json


def read(folder: Path) -> Fingerprint | None:
    """Reads a run's fingerprint.

    Args:
      folder: the run's folder.

    Returns:
      The fingerprint; None for an imported run, or one from before version 0.3.0.
    """
    with contextlib.suppress(OSError, UserError):
        return options.record(Fingerprint, files.read_json(folder / FILENAME))
    return None


def _untraced_source(run: Run) -> str:
    """Hashes the code that shapes training outside the trace: in NumPy, or on some chips only."""
    classes = (*type(run.space).__mro__[:-1], *run.task.rows.__mro__[:-1])
    parts: tuple[type | ModuleType, ...] = (
        *classes,
        Corpus,
        Examples,
        splits,
        attention,
        given_runs,
        inputs,
    )
    return fingerprints.of_package(
        only=tuple(fingerprints.name_of(inspect.getfile(p)) for p in parts)
    )


def _program(experiment: Experiment, name: str, vocab_size: int) -> str:
    with chips.assume(fingerprints.ANY_CHIP):
        run, networks = building.abstract(experiment, name, vocab_size)
        mesh = devices.make_mesh(jax.local_devices()[:1])
        step = TrainStep(experiment.stages[name], networks, experiment.data.length, mesh)
        update = step.trace()
        traced = [fingerprints.of_program(part) for part in (step.trace_start(), update)]
    if experiment.has_own_code(name) and fingerprints.calls_python(update):
        traced.append(experiment.source.fingerprint)
    prior = run.model.params_from_counts(np.arange(8))
    numbers = [f"{value:.3g}" for leaf in jax.tree.leaves(prior) for value in np.ravel(leaf)]
    return files.fingerprint([traced, numbers, _untraced_source(run)])


def _stamps(known: Manifest) -> list[object]:
    """Lists the stamps of a user's code that trains a run. They stand in for a fingerprint."""
    code, stage = known.code or {}, (known.config or {})[known.name]
    values = (value for key, value in configs.flatten(stage) if key != "sampler")
    return [code.get("family"), *sorted(str(v) for v in values if v != without_stamps(v))]


@dataclasses.dataclass
class Search:
    """The search for one stage's run.

    Attributes:
      experiment: the experiment, with the number of steps that the stage is to take.
      planned: the run that the stage would train, with its whole manifest and its tokenizer.
      workdir: where to look.
      vocab_size: as for `building.untrained`.
    """

    experiment: Experiment
    planned: Run
    workdir: Path
    vocab_size: int

    @property
    def _name(self) -> str:
        return self.planned.metadata.name

    def _key(self, known: Manifest) -> list[object]:
        settings = identity.training_settings(known, self.experiment.stages[self._name])
        text = {k: v for k, v in (known.data or {}).items() if k not in ("store", "files")}
        parents = [run and run["digest"] for run in (known.teacher, known.init)]
        return [settings, text, parents]

    def _has_same_tokenizer(self, folder: Path) -> bool:
        """Compares tokenizers, since two can give the same tokens and so the same text digest."""
        stored = storage.open_without_weights(folder, self.experiment.code).tokenizer
        planned = self.planned.tokenizer
        return stored.content == planned.content or stored.digest() == planned.digest()

    @functools.cached_property
    def _usual_folder(self) -> Path:
        return self.workdir / f"{self._name}-{files.fingerprint(self._key(self.planned.metadata))}"

    @functools.cached_property
    def candidates(self) -> dict[Path, Manifest]:
        """The stored runs of the same settings, text and parents, by their folders."""
        if (self._usual_folder / manifest.FILENAME).is_file():
            manifest.read(self._usual_folder)  # If this very run is damaged, that is an error.
        wanted, found = self._key(self.planned.metadata), {}
        for folder in sorted(self.workdir.glob(f"{self._name}-*")):
            known = manifest.read_if_sound(folder)
            if not (known and known.config) or known.rounded:
                continue
            is_original = (known.id, known.name) == (folder.name, self._name)
            if is_original and self._key(known) == wanted and self._has_same_tokenizer(folder):
                found[folder] = known
        return found

    @functools.cached_property
    def _source(self) -> Json:
        has_own_code = self.experiment.has_own_code(self._name)
        return {
            "package": fingerprints.of_package(),
            "own": self.experiment.source.fingerprint if has_own_code else "",
            "versions": manifest.versions(),
        }

    @functools.cached_property
    def _program(self) -> str:
        return _program(self.experiment, self._name, self.vocab_size)

    def _is_untouched(self, stored: Fingerprint) -> bool:
        """Tells whether tracing can be skipped. A user's code can depend on more than its files.

        Such code is therefore always traced.
        """
        is_same = all(getattr(stored, key) == value for key, value in self._source.items())
        return is_same and not stored.own and not fingerprints.is_package_edited()

    def _is_only_upgraded(self, stored: Fingerprint) -> bool:
        is_new_release = stored.versions.get("fixedpoint_flow") != __version__
        is_unedited = is_new_release or stored.package == self._source["package"]
        return is_unedited and stored.own == self._source["own"]

    def _by_fingerprint(self, stored: dict[Path, Fingerprint]) -> Path | None:
        for folder, known in stored.items():
            if self._is_untouched(known):
                self._program = known.program
                return folder
        for folder, known in stored.items():
            if known.program == self._program:
                return folder
        # Once a run of this source has been carried over an upgrade, any difference is an edit.
        current = [k.own for k in stored.values() if k.versions == self._source["versions"]]
        for folder, known in stored.items():
            is_older = known.versions != self._source["versions"]
            is_free = known.package == self._source["package"] or known.own not in current
            if is_older and is_free and self._is_only_upgraded(known):
                if known.package != self._source["package"]:
                    _say_it_is_kept(folder)
                return folder
        return None

    def folder(self) -> Path:
        """Returns the folder of the run to use or to resume, or else a free one to train in."""
        traced = {folder: known for folder in self.candidates if (known := read(folder))}
        last_used = sorted(traced, key=lambda f: (f / FILENAME).stat().st_mtime, reverse=True)
        if folder := self._by_fingerprint({folder: traced[folder] for folder in last_used}):
            return folder
        for folder, stored in self.candidates.items():
            if folder not in traced and _stamps(stored) == _stamps(self.planned.metadata):
                _say_it_is_kept(folder)
                return folder
        folder = self._usual_folder
        while (folder / manifest.FILENAME).is_file():
            folder = folder.with_name(
                f"{self._name}-{files.fingerprint([folder.name, self._program])}"
            )
        if last_used:
            _log.info(
                "the code that trained %s has changed, so %s is a new run. To keep the old one, "
                "give it as --config.%s.run",
                *(last_used[0].name, folder.name, self._name),
            )
        return folder

    def record(self, folder: Path) -> None:
        """Stores that a run agrees with today's code.

        Args:
          folder: the result of `folder()`.
        """
        first = self._program
        if (folder / manifest.FILENAME).is_file():
            first = stored.first_program if (stored := read(folder)) else ""
        now = Fingerprint(program=self._program, first_program=first, **self._source)
        if fingerprints.is_package_edited():  # Then it is not known which source has been traced.
            now = dataclasses.replace(now, package="")
        if jax.process_index() == 0:
            files.write_json(folder / FILENAME, dataclasses.asdict(now))


def _say_it_is_kept(folder: Path) -> None:
    _log.warning(
        "%s comes from another version of fixedpoint_flow, and is kept. CHANGELOG.md says where "
        "training has changed; to train it again, delete it or use another workdir",
        folder.name,
    )
