"""Sorting runs into groups that differ only by seed, and naming what tells the groups apart."""

import collections
import dataclasses
import json
from collections.abc import Mapping, Sequence

from fixedpoint_flow.options import Json
from fixedpoint_flow.runs import generation, workdir
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.training.identity import without_neutral

_NO_DIFFERENCE = ("seed", "eval_steps", "parent")


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs of one setting. `changes` are the settings in which other groups differ from it."""

    runs: list[Run]
    changes: Json

    @property
    def model(self) -> str:
        """The name of its stage."""
        return self.runs[0].metadata.name

    @property
    def setting(self) -> str:
        """The changes, as flags would give them."""
        return spell(self.changes)

    @property
    def name(self) -> str:
        """Its stage, and its changes."""
        return f"{self.model} ({self.setting})" if self.changes else self.model


def spell(settings: Mapping[str, object]) -> str:
    """`KEY=VALUE, ...`."""
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def _settings(run: Run, neutral: bool) -> Json:
    """Those of the run's whole chain. A teacher that is not at hand stands as its id."""
    assert run.path
    known, chain = run.metadata, list(workdir.lineage(run.path).values())
    found: Json = {}
    for link in chain:
        config = link.config or {link.name: {"run": link.id}}
        sections = {key: config[key] for key in ("precision", link.name) if key in config}
        kept = sections if neutral else without_neutral(sections)
        found |= workdir.settings_of(dataclasses.replace(link, config=kept))
        found[f"{link.name}.teacher"] = link.teacher and link.teacher["id"].rpartition("-")[0]
    if missing := chain[0].teacher:
        found[f"{chain[0].name}.teacher"] = missing["id"]
    found = {k: v for k, v in found.items() if ".sample." not in k and v is not None}
    found = {k: v for k, v in found.items() if k.partition(".")[2] not in _NO_DIFFERENCE}
    sampler = generation.sampler_settings(run) | known.sample
    found |= {f"{known.name}.sample.{k}": v for k, v in sampler.items() if v is not None}
    return found | ({f"{known.name}.stopped_at": known.step} if known.unfinished else {})


def by_setting(runs: Sequence[Run]) -> list[Group]:
    """In the order of their first runs. The same run given twice counts once."""
    members: dict[str, dict[str | None, Run]] = collections.defaultdict(dict)
    for run in runs:
        key = json.dumps(_settings(run, neutral=False), sort_keys=True, default=repr)
        members[key].setdefault(run.metadata.digest, run)
    groups = [list(seeds.values()) for seeds in members.values()]
    settings = [_settings(group[0], neutral=True) for group in groups]

    def differs(key: str, value: object) -> bool:
        stage = key.partition(".")[0]
        if ".sample." in key:
            rivals = [
                s for s, g in zip(settings, groups, strict=True) if g[0].metadata.name == stage
            ]
        else:
            rivals = [s for s in settings if any(k.partition(".")[0] == stage for k in s)]
        return any(rival.get(key) != value for rival in rivals)

    return [
        Group(group, {key: value for key, value in own.items() if differs(key, value)})
        for group, own in zip(groups, settings, strict=True)
    ]
