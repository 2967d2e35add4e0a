"""The vocabulary and the latents of a run, from its text."""

import dataclasses
import logging

import numpy as np

from fixedpoint_flow.data import latents
from fixedpoint_flow.data.packing import Corpus
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.networks import gpt2
from fixedpoint_flow.options import Json
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.training.stage import Latents, Stage

_STATISTICS_TOKENS = 2**14
_log = logging.getLogger(__name__)


def vocabulary_of(stage: Stage, corpus: Corpus) -> np.ndarray:
    """Every token of the tokenizer, or only those that occur, as the stage asks."""
    if stage.full_vocabulary:
        return np.arange(corpus.store.tokenizer.size, dtype=np.int32)
    return corpus.vocabulary()


def _require_encoder_fits(name: str, corpus: Corpus) -> None:
    size = gpt2.architecture(name).vocab_size
    if size != corpus.store.tokenizer.size:
        raise UserError(
            f"{name} reads {size:,} tokens, and this text's tokenizer has "
            f"{corpus.store.tokenizer.size:,}; choose other latents or another source"
        )


def latent_constants(
    settings: Latents, corpus: Corpus, vocabulary: np.ndarray
) -> dict[str, np.ndarray]:
    """The `table`, or the `mean` and `std` of contextual latents."""
    if settings.kind == "random":
        return {"table": latents.random_table(len(vocabulary), settings.dim)}
    _require_encoder_fits(settings.encoder, corpus)
    if settings.kind == "table":
        embeddings = gpt2.input_embeddings(settings.encoder)[vocabulary]
        if settings.dim > embeddings.shape[1]:
            raise UserError(f"latents.dim must be at most {embeddings.shape[1]} for this encoder")
        counts = corpus.store.counts[vocabulary]
        return {"table": latents.whitened_table(embeddings, counts, settings.dim)}
    if settings.std is not None:
        return {name: np.asarray(getattr(settings, name), np.float32) for name in ("mean", "std")}
    rows = corpus.train.read(corpus.train.choose(0, 0, -(-_STATISTICS_TOKENS // corpus.length)))
    mean, std = latents.channel_statistics(gpt2.load(settings.encoder), rows)
    return {"mean": mean, "std": std}


def describe(settings: Latents) -> Json:
    """A manifest's `latents`."""
    encoder = {} if settings.kind == "random" else {"encoder": settings.encoder}
    return {"kind": settings.kind, **encoder}


def adopt(run: Run, stage: Stage, corpus: Corpus) -> Run:
    """An existing run, checked against this corpus, and given latents if its file named none."""
    tokenizer = corpus.store.tokenizer
    if not (run.tokenizer_json or run.metadata.tokenizer):
        run = dataclasses.replace(run, tokenizer_json=tokenizer.definition)
    if run.tokenizer.digest() != tokenizer.digest():
        raise UserError(f"{run.path} and {corpus.store.index['source']} use different tokenizers")
    vocabulary = run.constants["vocabulary"]
    if len(unknown := np.setdiff1d(corpus.vocabulary(), vocabulary)):
        raise UserError(
            f"{corpus.store.index['source']} has {len(unknown):,} tokens that the vocabulary of "
            f"{run.path} lacks; use the text that it was trained on"
        )
    if run.metadata.latents["kind"] != "unknown":
        return run
    assumed = stage.latents or Latents(kind="random", dim=1)
    assumed = dataclasses.replace(assumed, dim=run.model.latent_dim)
    _log.warning(
        "%s does not say which latents it was trained on: assuming %s ones", run.path, assumed.kind
    )
    constants = run.constants | latent_constants(assumed, corpus, vocabulary)
    model = run.model.replace(table=constants.get("table"))
    return dataclasses.replace(run, model=model, constants=constants).amended(
        latents=describe(assumed)
    )
