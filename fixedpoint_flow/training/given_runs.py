"""Fitting a run that the settings name, as `run` or `init`, to the experiment's text."""

import dataclasses
import logging

import jax
import numpy as np

from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.spaces import base as spaces
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.tasks.corpus import Corpus

_log = logging.getLogger(__name__)


def adopted(run: Run, stage: Stage, corpus: Corpus) -> Run:
    """Checks a run against a corpus, and supplies what an imported file has left open.

    Args:
      run: the run that the stage names.
      stage: the stage.
      corpus: the experiment's text.

    Returns:
      The run in memory, with a tokenizer and a latent space. For `init`, its vocabulary has grown
      by the corpus's new tokens.
    """
    tokenizer, source = corpus.store.tokenizer, corpus.store.index["source"]
    if not run.has_tokenizer:
        run = dataclasses.replace(run, tokenizer_json=tokenizer.definition)
        run = run.amended(end_token=tokenizer.end_token)
    if run.tokenizer.digest() != tokenizer.digest():
        raise UserError(f"{run.path} and {source} use different tokenizers")
    new = np.setdiff1d(corpus.vocabulary(), run.vocabulary.tokens)
    if stage.run and len(new):
        raise UserError(
            f"{source} has {len(new):,} tokens that the vocabulary of {run.path} lacks; use the "
            f"text that it was trained on, or add them by training it further as {stage.name}.init"
        )
    if not run.space.is_known:
        run = _with_assumed_space(run, stage, corpus)
    return _grown(run, new, corpus) if len(new) else run


def _with_assumed_space(run: Run, stage: Stage, corpus: Corpus) -> Run:
    space = (stage.latents or spaces.resolve({"kind": "random"})).with_dim(run.model.latent_dim)
    _log.warning(
        "%s does not say which latents it was trained on: assuming %s ones", run.path, space.name
    )
    space.check(f"{stage.name}.latents", corpus.store.tokenizer, corpus.length)
    constants = space.constants(corpus, run.vocabulary.tokens)
    return run.with_constants(constants).amended(latents=space.describe())


def _grown(run: Run, new: np.ndarray, corpus: Corpus) -> Run:
    """Appends new tokens to a run's vocabulary. The known tokens keep their parameters."""
    known, params = run.vocabulary.tokens, run.model.params
    _log.info("the vocabulary of %s grows from %d by %d", run.metadata.id, len(known), len(new))
    vocabulary = np.concatenate([known, new]).astype(known.dtype)
    run = run.with_constants(
        {"vocabulary": vocabulary} | run.space.grown(run.constants, vocabulary)
    )
    model = run.model.replace(params=None)
    if hasattr(model.network, "vocab_size"):
        model = model.resized(vocab_size=len(vocabulary))
    fresh = jax.jit(lambda m: m.fresh_params(jax.random.key(0), corpus.length))(model)
    fresh |= model.params_from_counts(corpus.train_counts[vocabulary])

    def joined(old: Array, fresh: Array) -> np.ndarray:
        """Copies `old` into `fresh`. Rows after the vocabulary's, such as a mask's, stay last."""
        places = [
            np.arange(size) + (np.arange(size) >= len(known)) * (grown_size - size)
            for size, grown_size in zip(old.shape, fresh.shape, strict=True)
        ]
        weight = np.array(fresh)
        weight[np.ix_(*places)] = old
        return weight

    return dataclasses.replace(run, model=model.replace(params=jax.tree.map(joined, params, fresh)))
