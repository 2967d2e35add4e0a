"""Sorting runs into groups that differ only by seed, and naming what tells the groups apart."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Sequence

from fixedpoint_flow import configs
from fixedpoint_flow.config import identity
from fixedpoint_flow.config.stamps import as_json, without_stamps
from fixedpoint_flow.reports import privacy
from fixedpoint_flow.reports.findings import spell
from fixedpoint_flow.runs import history
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.sampler_settings import sampler_settings
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.training import reuse

_NO_DIFFERENCE = (
    "seed",
    "eval_steps",
    "parent",
    "sampler",
    "epoch_limit.epochs",
    "epoch_limit.if_steps",
)


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs that differ only by seed.

    Attributes:
      runs: one run for each seed.
      changes: the group's values of the settings in which other groups differ from it.
      sampler: the options of its sampler that the user has fixed.
    """

    runs: list[Run]
    changes: Json
    sampler: Json = dataclasses.field(default_factory=dict)

    def sampled_with(self, sampler: Json, others: Sequence[Json]) -> "Group":
        """Fixes some options of the group's sampler.

        Args:
          sampler: the options.
          others: the options of all the samplers that are compared.

        Returns:
          A group that is also named by the options in which those samplers differ.
        """
        own = {k: v for k, v in sampler.items() if any(other.get(k) != v for other in others)}
        return Group(self.runs, self.changes | own, sampler)

    @property
    def model(self) -> str:
        """The name of the group's stage."""
        return self.runs[0].metadata.name

    @property
    def setting(self) -> str:
        """The changes, as flags would give them."""
        return spell(self.changes)

    @property
    def name(self) -> str:
        """The name of the group's stage, followed by any changes."""
        return f"{self.model} ({self.setting})" if self.changes else self.model


def _settings(run: Run, for_display: bool) -> Json:
    """Returns the settings of a run's whole lineage. A missing teacher stands as its id."""
    assert run.path
    known, lineage = run.metadata, list(history.lineage(run.path).values())
    found: Json = {}
    for link in lineage:
        config = link.config or {link.name: {"run": link.id}}
        sections = {key: config[key] for key in ("precision", link.name) if key in config}
        if link.config and not for_display:
            sections = {link.name: identity.training_settings(link)}
        found |= configs.flatten(without_stamps(sections))
        found[f"{link.name}.teacher"] = link.teacher and link.teacher["id"].rpartition("-")[0]
        found[f"{link.name}.init"] = link.init and link.init["id"]
        found[f"{link.name}.rounded"] = link.rounded
    if missing := lineage[0].teacher:
        found[f"{lineage[0].name}.teacher"] = missing["id"]
    found = {k: v for k, v in found.items() if ".sample." not in k and v is not None}
    found = {k: v for k, v in found.items() if k.partition(".")[2] not in _NO_DIFFERENCE}
    sampler = sampler_settings(run) | known.sample
    found |= {f"{known.name}.sample.{k}": v for k, v in sampler.items() if v is not None}
    if run.own_sampler:
        found[f"{known.name}.sampler"] = without_stamps(as_json(run.own_sampler))
    return found | ({f"{known.name}.stopped_at": known.step} if known.unfinished else {})


def _code_and_seeds(run: Run) -> tuple[str, str]:
    """Returns the code that trained each run of a lineage, and each one's seed, as JSON."""
    assert run.path
    codes, seeds = [], []
    for folder, link in history.lineage(run.path).items():
        config, traced = link.config or {}, reuse.read(folder)
        stage = config.get(link.name, {})
        codes.append(traced and traced.first_program or [link.code, stage.get("objective")])
        seeds.append(config.get("seed") if stage.get("seed") is None else stage["seed"])
    return json.dumps(codes), json.dumps(seeds)


def _seeds_together(runs: Sequence[Run]) -> list[list[Run]]:
    """Groups runs by settings and code. A second run of the same seed goes in another group."""
    groups: dict[tuple[str, str, int], dict[str, Run]] = collections.defaultdict(dict)
    seen = set()
    for run in runs:
        settings = json.dumps(_settings(run, for_display=False), sort_keys=True, default=repr)
        if (settings, run.metadata.digest) not in seen:
            seen.add((settings, run.metadata.digest))
            code, seeds = _code_and_seeds(run)
            number = next(n for n in itertools.count() if seeds not in groups[settings, code, n])
            groups[settings, code, number][seeds] = run
    return [[group[seeds] for seeds in sorted(group)] for group in groups.values()]


def by_setting(runs: Sequence[Run]) -> list[Group]:
    """Sorts runs into groups that differ only by seed.

    Args:
      runs: stored runs. The same run given twice counts once.

    Returns:
      The groups, in the order of their first runs.
    """
    groups = _seeds_together(runs)
    settings = [_settings(group[0], for_display=True) for group in groups]

    def differs(key: str, value: object) -> bool:
        stage = key.partition(".")[0]
        if ".sample." in key:
            rivals = [
                s for s, g in zip(settings, groups, strict=True) if g[0].metadata.name == stage
            ]
        else:
            rivals = [s for s in settings if any(k.partition(".")[0] == stage for k in s)]
        return any(rival.get(key) != value for rival in rivals)

    changes = [{k: v for k, v in own.items() if differs(k, v)} for own in settings]
    named = list(map(Group, groups, privacy.without_folders(changes)))
    counts = collections.Counter(group.name for group in named)
    return [
        Group(g.runs, g.changes | {"run": g.runs[0].metadata.id}) if counts[g.name] > 1 else g
        for g in named
    ]
