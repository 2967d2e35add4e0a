"""What a study is: its settings, the runs that it needs, and what it does with them."""

import dataclasses
from collections.abc import Callable, Sequence

from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.reports.findings import Findings
from fixedpoint_flow.support.errors import UserError

Goal = tuple[Experiment, str]
"""A stage, in the experiment or in a variant of it."""


def require_stages(experiment: Experiment, key: str, names: Sequence[str]) -> None:
    """Checks that a setting names only stages of the experiment.

    Args:
      experiment: the experiment.
      key: the setting's dotted key, for the message.
      names: the stages that the setting names.

    Raises:
      UserError: if the experiment lacks one of them.
    """
    if unknown := [name for name in names if name not in experiment.stages]:
        raise UserError(f"{key} may hold {', '.join(experiment.stages)}, not {unknown[0]!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The section `study`."""

    name: str

    def goals(self, experiment: Experiment) -> Sequence[Goal]:
        """Lists the stages that the study measures.

        Args:
          experiment: the experiment.

        Returns:
          Each stage, with the variant of the experiment that it belongs to.

        Raises:
          UserError: if the study cannot use the experiment.
        """
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfModels(Settings):
    """The settings of a study of the stages that `models` names."""

    models: tuple[str, ...]

    def goals(self, experiment: Experiment) -> Sequence[Goal]:
        require_stages(experiment, "study.models", self.models)
        return [(experiment, name) for name in self.models]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfIterations(OfModels):
    """The settings of a study that changes the fixed-point solve within each sampling step."""

    def goals(self, experiment: Experiment) -> Sequence[Goal]:
        goals = super().goals(experiment)
        for name in self.models:
            if not {"max_evals", "warm_start"} <= experiment.stages[name].sample_keys.keys():
                raise UserError(f"study.models cannot hold {name}, whose sampler does not iterate")
        return goals


@dataclasses.dataclass(frozen=True)
class Study:
    """An entry in the catalogue of studies.

    Attributes:
      settings: the record that the section `study` is read into.
      carry_out: runs the study, given the pipeline, the evaluator and an instance of `settings`.
    """

    settings: type[Settings]
    carry_out: Callable[..., Findings]
