"""Growing a run's vocabulary, to train it further on text with tokens that it has not seen."""

import dataclasses
import logging

import jax
import numpy as np

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.data import latents
from fixedpoint_flow.data.packing import Corpus
from fixedpoint_flow.networks import gpt2
from fixedpoint_flow.runs.run import Run

_log = logging.getLogger(__name__)


def _grown_table(run: Run, vocabulary: np.ndarray) -> np.ndarray:
    table, space = run.constants["table"], run.metadata.latents
    if space["kind"] == "table":
        return latents.extended_table(table, gpt2.input_embeddings(space["encoder"])[vocabulary])
    more = latents.random_table(len(vocabulary), table.shape[1])[len(table) :]
    return np.concatenate([table, more])


def grown(run: Run, corpus: Corpus) -> Run:
    """The run in memory, with the corpus's new tokens after its own. Old weights are unchanged."""
    known = run.constants["vocabulary"]
    if not len(new := np.setdiff1d(corpus.vocabulary(), known)):
        return run
    _log.info("the vocabulary of %s grows from %d by %d", run.metadata.id, len(known), len(new))
    vocabulary = np.concatenate([known, new]).astype(known.dtype)
    constants = run.constants | {"vocabulary": vocabulary}
    if "table" in constants:
        constants["table"] = _grown_table(run, vocabulary)
    model = run.model.replace(params=None, table=constants.get("table"))
    if hasattr(model.network, "vocab_size"):
        model = model.resized(vocab_size=len(vocabulary))
    fresh = jax.jit(lambda m: m.fresh_params(jax.random.key(0), corpus.length))(model)
    fresh |= model.params_from_counts(corpus.store.train_counts[vocabulary])

    def joined(old: Array, fresh: Array) -> np.ndarray:
        """Rows after the vocabulary's, such as a mask's, stay last."""
        places = [
            np.arange(size) + (np.arange(size) >= len(known)) * (grown_size - size)
            for size, grown_size in zip(old.shape, fresh.shape, strict=True)
        ]
        weight = np.array(fresh)
        weight[np.ix_(*places)] = old
        return weight

    model = model.replace(params=jax.tree.map(joined, run.model.params, fresh))
    return dataclasses.replace(run, model=model, constants=constants)
