"""Choosing how an experiment's text is split, so that stored runs keep their held-out data."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from fixedpoint_flow.data import splits
from fixedpoint_flow.data.store import Store
from fixedpoint_flow.runs import manifest as manifests
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support.errors import UserError

_log = logging.getLogger(__name__)


def _stored_under_auto(workdir: Path) -> Iterator[manifests.Manifest]:
    """Yields the workdir's runs whose own settings left the split open."""
    for file in sorted(workdir.glob(f"*/{manifests.FILENAME}")):
        with contextlib.suppress(UserError):
            known = manifests.read(file.parent)
            if (known.config or {}).get("data", {}).get("split", splits.AUTO) == splits.AUTO:
                yield known


def choose(setting: str, store: Store, given: Sequence[Run], workdir: Path) -> str:
    """Resolves `data.split`.

    Another split would hold out text that a stored run has trained on. So a run that is given
    brings its split, and "auto" also follows the runs that the workdir has of the same text.

    Args:
      setting: the value of `data.split`.
      store: the experiment's text.
      given: the runs that its stages name as `run` or `init`.
      workdir: the folder of its runs.

    Returns:
      "hash" or "end"; "none" for a run that is given and was trained on all of the text; or "auto"
      if nothing decides.

    Raises:
      UserError: if the setting and the given runs do not all have one split.
    """
    digest, rule = store.index["digest"], setting
    for run in given:
        own = run.metadata.split_of(digest)
        if own and rule not in (splits.AUTO, own):
            raise UserError(
                f"{run.metadata.id} was trained with data.split={own}, so it has seen text that "
                f"data.split={rule} holds out; use one split for all the stages"
            )
        rule = own or rule
    if rule != splits.AUTO:
        return rule
    stored = {known.split_of(digest) for known in _stored_under_auto(workdir)}
    if stored - {None} != {splits.AT_END}:
        return rule
    _log.info("the end of the text is held out, as it is for the other runs in %s", workdir)
    return splits.AT_END
