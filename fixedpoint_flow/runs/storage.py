"""Writing a run to its folder, and opening it again."""

import dataclasses
import logging
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.data import tokenizer as tokenizers
from fixedpoint_flow.models.absent import AbsentModel
from fixedpoint_flow.runs import checkpoints, own_source, places
from fixedpoint_flow.runs import manifest as manifests
from fixedpoint_flow.runs.code import Offered
from fixedpoint_flow.runs.run import Run, digest
from fixedpoint_flow.spaces.base import Constants
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError, brief

CONSTANTS, WEIGHTS = "constants.npz", "weights"
_log = logging.getLogger(__name__)


def save_without_weights(run: Run, folder: Path) -> None:
    """Writes a run's constants and tokenizer, and last its manifest, which marks a run's folder.

    Args:
      run: the run.
      folder: where to write.
    """
    with files.staged(folder / CONSTANTS) as draft, draft.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **run.constants)
    if run.tokenizer_json:
        run.tokenizer.save(folder)
    files.write_json(folder / manifests.FILENAME, run.manifest)


def save_run(run: Run, folder: Path) -> Run:
    """Stores a finished run, whole or not at all.

    Args:
      run: the run.
      folder: a new or empty folder.

    Returns:
      The run, with that folder as its path.
    """
    files.require_vacant(folder)
    with files.staged(folder) as draft:
        save_without_weights(run, draft)
        checkpoints.save_weights(draft / WEIGHTS, run.model.params)
    return dataclasses.replace(run, path=folder)


def _read_constants(file: Path) -> Constants:
    try:
        with np.load(file, allow_pickle=False) as stored:
            return {**stored, "vocabulary": stored["vocabulary"]}
    except Exception as error:  # Damage shows as any of several types.
        raise UserError(f"{file} is missing or damaged: {brief(error)}") from error


def open_without_weights(folder: Path, offered: Offered = Offered()) -> Run:
    """Opens all of a run but its parameters.

    Args:
      folder: the run's folder.
      offered: the user's code, which a run of their own method or network needs.

    Returns:
      The run, whose `model.params` is None.
    """
    manifest = manifests.read(folder)
    constants, tokenizer = _read_constants(folder / CONSTANTS), folder / tokenizers.FILENAME
    if (manifest.data or manifest.end_token) and not tokenizer.is_file():
        raise UserError(
            f"{folder} has lost its {tokenizer.name}; copy it from the run's token store"
        )
    definition = tokenizer.read_text(encoding="utf-8") if tokenizer.is_file() else ""
    family = offered.family_of(manifest)
    network = (manifest.code or {}) if family.model is AbsentModel else manifest.network
    model = family.build(network, manifest.flow, constants.get("table"))
    method, scores = offered.method_of(manifest), offered.scores_of(manifest)
    return Run(model, manifest.to_json(), constants, method, definition, folder, scores=scores)


def open_run(folder: Path, offered: Offered = Offered()) -> Run:
    """Opens a run with its parameters, and checks them against their digest.

    Args:
      folder: the run's folder.
      offered: the user's code, which a run of their own method or network needs.

    Returns:
      The run. One that is still training has the EMA of its latest checkpoint.
    """
    run = open_without_weights(folder, offered)
    is_absent = isinstance(run.model, AbsentModel)
    shapes = None if is_absent else run.model.abstract_params(run.metadata.length)
    if run.metadata.digest is None:
        step, params = checkpoints.latest_ema(folder, shapes)
        _log.warning("%s is not finished: using its checkpoint at step %d", folder, step)
        run = run.amended(step=step, digest=digest(params), unfinished=True)
    else:
        params = checkpoints.load_weights(folder / WEIGHTS, shapes)
        if digest(params) != run.metadata.digest:
            raise UserError(f"the weights in {folder} are not those that its manifest names")
    return run.with_params(jax.tree.map(jnp.asarray, params))


def open_for_sampling(folder: Path, offered: Offered, trust_code: bool) -> Run:
    """Opens a run as the user's flags ask, with the sampler that their experiment gives its stage.

    Args:
      folder: the run's folder.
      offered: the code of `--config`. It comes before the run's own copy.
      trust_code: whether to run that copy where `offered` lacks something.

    Returns:
      The run.
    """
    with_copy, bare = offered, trust_code and open_without_weights(folder, offered)
    if bare and (bare.sampler is None or (bare.metadata.scores and not bare.scores)):
        with_copy = dataclasses.replace(offered, values=own_source.execute(folder))
    run = open_run(folder, with_copy)
    if run.sampler is None and (trust_code or offered.config):
        needed = (run.metadata.code or {})["file"]
        if trust_code:
            raise UserError(f"{folder} keeps no whole copy of its code; pass {needed} as --config")
        raise UserError(
            f"{offered.config} does not have the code of {folder}, which was in {needed}"
        )
    offered.warn_of_edits(run.metadata)
    stage = offered.settings.get(run.metadata.name)
    if isinstance(stage, dict) and stage.get("sampler"):
        return run.amended(sample=stage["sample"]).with_sampler(stage["sampler"])
    return run


def load_run(
    path: str | os.PathLike[str], *, config: str | os.PathLike[str] = "", trust_code: bool = False
) -> Run:
    """Opens a run's folder. A run that is still training gives its latest checkpoint's EMA.

    A run of a user's own method or network needs that code to generate. Without `config` or
    `trust_code` it opens with its parameters, and no code is imported.

    Args:
      path: the folder; `hf:OWNER/NAME` for one that was shared on the Hugging Face Hub; or "sotu",
        "sotu-teacher" or "sudoku", which come with the package.
      config: the experiment file that has the run's own code, or another sampler for its stage.
        This runs the file.
      trust_code: run the copy of the code in the run's `source` folder. It is ordinary Python,
        and can do whatever you can.

    Returns:
      The `Run`.
    """
    return open_for_sampling(places.locate(path), Offered.in_file(os.fspath(config)), trust_code)
