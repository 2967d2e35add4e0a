"""An experiment's settings as frozen records, which refuse what cannot work."""

import dataclasses
import difflib
import functools
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Self

from fixedpoint_flow import configs, presets
from fixedpoint_flow.config.sections import Compute, Data, Scoring, Watching
from fixedpoint_flow.config.stage import SECTIONS, AuxiliarySettings, Stage
from fixedpoint_flow.methods import registry, two_steps
from fixedpoint_flow.presets.shared import merged
from fixedpoint_flow.runs import own_source
from fixedpoint_flow.runs.code import Offered
from fixedpoint_flow.spaces import base as spaces
from fixedpoint_flow.support import files, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json, OneOf, Seed

_log = logging.getLogger(__name__)


_RECORDS = {"data": Data, "compute": Compute, "eval": Scoring}


def _after_choices(name: str, section: Json, flagged: Sequence[str]) -> Json:
    """Returns the section, with each flagged sampler option holding in two-step sampling too."""
    if section["kind"] not in presets.RECIPES:
        return section
    prefix, paper = f"{name}.sample.", presets.RECIPES[section["kind"]]("paper")["sample"]
    keys = [key.removeprefix(prefix) for key in flagged if key.startswith(prefix)]
    return section | {"sample": two_steps.after_choices(section.get("sample", {}), paper, keys)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """The checked settings of a whole config.

    Attributes:
      order: the key `stages`: the names of the stages to train, each after its parent.
      stages: every section that is a stage, by its name.
      study: the section `study`, or None.
      given: the config as it came.
      origin: the fields of a manifest that say how the job was started.
      is_ours: the config came from one of our experiment files, so only flags are a user's choice.
      source: the user's files behind any code in the config, as they were when it was read.
    """

    seed: Seed
    precision: Annotated[str, OneOf(("auto", "float32", "bfloat16"))]
    data: Data
    compute: Compute
    eval: Scoring
    order: Sequence[str]
    stages: Mapping[str, Stage]
    study: Json | None = None
    given: Json
    origin: Json
    is_ours: bool
    source: own_source.OwnSource

    @classmethod
    def parse(cls, given: Json, origin: Json | None = None, config: str = "") -> Self:
        """Checks a config and turns it into records.

        Args:
          given: the config, as nested dicts.
          origin: the fields of a manifest that say how the job was started.
          config: the name of the file that `given` came from; empty if there is none.

        Returns:
          The experiment.

        Raises:
          UserError: for the first bad setting, which it names.
        """
        origin = origin or {}
        for _, value in configs.flatten(given):
            if isinstance(value, str):
                files.require_local(value)
        sections = {k: v for k, v in given.items() if isinstance(v, dict) and "kind" in v}
        if given["stages"] or "study" not in given:
            known = tuple[Annotated[str, OneOf(tuple(sections))], ...]  # type: ignore[valid-type]
            options.check("stages", given["stages"], known)
        compute = given.get("compute", {})
        watch = options.record(Watching, compute.get("watch", {}), "compute.watch.")
        nested = given | {"compute": compute | {"watch": watch}}
        records: Json = {
            name: options.record(record, nested.get(name, {}), f"{name}.")
            for name, record in _RECORDS.items()
        }
        stages = {
            name: Stage.parse(
                name,
                _after_choices(name, section, origin.get("overridden", ())),
                records["data"].length,
            )
            for name, section in sections.items()
        }
        parts = dict(records, order=tuple(given["stages"]), stages=stages, given=given)
        parts |= dict(origin=origin, source=own_source.collect(given, config))
        parts["is_ours"] = bool(config) and configs.is_ours(config)
        return options.record(cls, given | parts)

    def __post_init__(self) -> None:
        if not self.eval.uses_judge(self.data.task) and (self.study or self.compute.watch.scored):
            asker = "a study" if self.study else "compute.watch.scored"
            raise UserError(f"{asker} needs a judge, and this task has none; see eval.use_judge")
        if self.study and self.eval.scores:
            raise UserError("a study does not read eval.scores; use --mode=compare on its runs")
        for place, name in enumerate(self.order):
            stage = self.stages[name]
            if stage.parent and stage.parent not in self.order[:place]:
                raise UserError(
                    f"{name}.parent cannot be {stage.parent!r}: a student's parent is an earlier "
                    f"stage, and {' and '.join(self.order[:place]) or 'nothing'} comes before it"
                )
            if stage.method.parents_teacher and not (stage.parent and self.teacher_of(stage)):
                raise UserError(f"{name}.parent must be a student, whose teacher it learns from")
            if stage.prompts:
                self.data.task.check_masks(f"{name}.prompts.masks", stage.prompts.masks)
            if stage.batch_size % (at_once := stage.group_size * self.compute.accumulate):
                raise UserError(
                    f"{name}.batch_size must be a multiple of {at_once}, which is "
                    f"{name}.group_size times compute.accumulate"
                )

    def lineage(self, name: str = "") -> list[str]:
        """Lists the stages that lead to a stage.

        Args:
          name: the name of the stage. The default is the last in `order`.

        Returns:
          Their names, parents first and `name` last. A stage given as `run` needs no earlier stage.
        """
        stage = self.stages[name or self.order[-1]]
        needs = () if stage.run else filter(None, (self.teacher_of(stage), stage.parent))
        return [*dict.fromkeys(link for need in needs for link in self.lineage(need)), stage.name]

    def teacher_of(self, stage: Stage) -> str:
        """Finds the stage whose frozen parameters a stage's losses get.

        Args:
          stage: the stage's settings.

        Returns:
          The name of its parent, or of its parent's parent if the method asks for that; empty
          without a parent.
        """
        return self.stages[stage.parent].parent if stage.method.parents_teacher else stage.parent

    @property
    def goals(self) -> list[str]:
        """The names of the stages that are no other stage's parent."""
        return [
            name for name in self.order if all(self.stages[n].parent != name for n in self.order)
        ]

    @property
    def needed(self) -> list[str]:
        """The stages that lead to any goal, in order."""
        needed = {name for goal in self.goals for name in self.lineage(goal)}
        return [name for name in self.order if name in needed]

    def variant(self, **changes: object) -> Self:
        """Changes some settings.

        Args:
          **changes: new values by top-level key. A dict is merged into the section of that name.

        Returns:
          A new experiment, which is checked again.
        """
        changed = self.parse(merged(self.given, changes), self.origin)
        return dataclasses.replace(changed, source=self.source, is_ours=self.is_ours)

    @functools.cached_property
    def code(self) -> Offered:
        """The user's code in the settings, which a stored run may need."""
        return Offered(self.given)

    @property
    def flagged(self) -> Sequence[str]:
        """The dotted keys that the job's flags have set."""
        return list(self.origin.get("overridden", ()))

    def has_own_code(self, name: str) -> bool:
        """Tells whether a user's code has a part in training a stage.

        Args:
          name: the name of the stage.

        Returns:
          True if the stage, or one that leads to it, has a user's family, loss or method.
        """
        return any(
            callable(stage.objective)
            or not registry.is_ours(stage.method)
            or (stage.family and not registry.is_ours(stage.family))
            for stage in map(self.stages.__getitem__, self.lineage(name))
        )

    def refuse_unknown_keys(self) -> None:
        """Raises a `UserError` for a key that nothing reads, and warns of a stage that is unused.

        A file can add any key to a config, and a misspelt one would do nothing.
        """
        top = ["seed", "precision", "stages", "study", *_RECORDS, *self.stages]
        refuse_unknown("", self.given, top)
        for name, record in _RECORDS.items():
            refuse_unknown(f"{name}.", self.given[name], options.of(record))
        watch = self.given["compute"].get("watch", {})
        refuse_unknown("compute.watch.", watch, options.of(Watching))
        for name, stage in self.stages.items():
            refuse_unknown(f"{name}.", stage.given, [*options.of(Stage), *stage.auxiliaries])
            refuse_unknown(f"{name}.sample.", stage.sample, stage.sample_keys)
            refuse_unknown(f"{name}.latents.", stage.given.get("latents", {}), spaces.keys())
            sections = SECTIONS | dict.fromkeys(stage.auxiliaries, AuxiliarySettings)
            for key, record in sections.items():
                refuse_unknown(f"{name}.{key}.", stage.given.get(key, {}), options.of(record))
            if name not in (*self.order, *(self.study or {}).get("models", ())):
                _log.warning("warning: %s is not in stages, so it is not trained", name)


def refuse_unknown(prefix: str, section: Json, known: Collection[str]) -> None:
    """Checks that a section has only known keys.

    Args:
      prefix: the section's dotted key with its final dot, for the message.
      section: the settings to check.
      known: the keys that are allowed.

    Raises:
      UserError: for the first unknown key.
    """
    for key in (key for key in section if key not in known):
        near = "".join(f"; did you mean {n}?" for n in difflib.get_close_matches(key, known, 1))
        raise UserError(f"nothing reads the setting {prefix}{key}{near}")
