"""Finding the stored run that today's code would train, given that the code may have been edited.

A run's name covers its settings. Beside its manifest, a fingerprint records the program that
trained it. The run is used again as long as the code still traces to that program.
"""

import contextlib
import dataclasses
import functools
import logging
from pathlib import Path

import jax
import numpy as np

from fixedpoint_flow import __version__
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.hardware import chips, devices
from fixedpoint_flow.runs import fingerprints, manifest
from fixedpoint_flow.support import files, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.training import building
from fixedpoint_flow.training.step import TrainStep

FILENAME = "fingerprint.json"
# Code that shapes training outside the traced program: in NumPy, or on some chips only.
_NOT_TRACED = (
    *("data/latents.py", "data/packing.py", "networks/attention.py"),
    *("training/growth.py", "training/inputs.py", "training/spaces.py"),
)
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """What a run was last found to agree with. All but `versions` are hashes.

    Attributes:
      settings: its settings, data and parents, in which a user's code stands by its name alone.
      program: its initialisation and its update, as traced.
      first_program: the same when its training began, which no upgrade changes; empty if unknown.
      package: the source of this package.
      own: the source of the user's own code; empty without any.
      versions: those of this package and its libraries.
    """

    settings: str
    program: str
    first_program: str
    package: str
    own: str
    versions: Json


def read(folder: Path) -> Fingerprint | None:
    """A run's fingerprint; None for an imported run, or one from before version 0.3.0."""
    with contextlib.suppress(OSError, UserError):
        return options.record(Fingerprint, files.read_json(folder / FILENAME))
    return None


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
    return files.fingerprint([traced, numbers, fingerprints.of_package(only=_NOT_TRACED)])


@dataclasses.dataclass
class Search:
    """The search for one stage's run. `settings` is the field of that name in a `Fingerprint`."""

    experiment: Experiment
    name: str
    settings: str
    vocab_size: int

    @functools.cached_property
    def _source(self) -> Json:
        has_own_code = self.experiment.has_own_code(self.name)
        return {
            "package": fingerprints.of_package(),
            "own": self.experiment.source.fingerprint if has_own_code else "",
            "versions": manifest.versions(),
        }

    @functools.cached_property
    def _program(self) -> str:
        return _program(self.experiment, self.name, self.vocab_size)

    def _is_untouched(self, stored: Fingerprint) -> bool:
        """A user's code can depend on more than its files, so it is always traced."""
        is_same = all(getattr(stored, key) == value for key, value in self._source.items())
        return is_same and not stored.own and not fingerprints.is_package_edited()

    def _is_only_upgraded(self, stored: Fingerprint) -> bool:
        is_new_release = stored.versions.get("fixedpoint_flow") != __version__
        is_unedited = is_new_release or stored.package == self._source["package"]
        return is_unedited and stored.own == self._source["own"]

    def _among(self, stored: dict[Path, Fingerprint]) -> Path | None:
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

    def folder(self, named: Path) -> Path:
        """The folder of the run to use or to train. `named` is the one that its settings name."""
        found = (file.parent for file in named.parent.glob(f"{self.name}-*/{FILENAME}"))
        by_last_use = sorted(found, key=lambda f: (f / FILENAME).stat().st_mtime, reverse=True)
        stored = {f: k for f in by_last_use if (k := read(f)) and k.settings == self.settings}
        if folder := self._among(stored):
            return folder
        while read(named):
            named = named.with_name(f"{self.name}-{files.fingerprint([named.name, self._program])}")
        if (named / manifest.FILENAME).is_file():
            _say_it_is_kept(named)
        elif stored:
            _log.info(
                "the code that trained %s has changed, so %s is a new run. To keep the old one, "
                "give it as --config.%s.run",
                *(next(iter(stored)).name, named.name, self.name),
            )
        return named

    def record(self, folder: Path) -> None:
        """Stores that the run in `folder` agrees with today's code."""
        first = "" if (folder / manifest.FILENAME).is_file() else self._program
        first = stored.first_program if (stored := read(folder)) else first
        now = Fingerprint(
            settings=self.settings, program=self._program, first_program=first, **self._source
        )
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
