"""The vocabulary and the latents of a run, from its text."""

import dataclasses
import logging

import numpy as np

from fixedpoint_flow.config.stage import Latents, Stage
from fixedpoint_flow.data import latents
from fixedpoint_flow.data.packing import Corpus
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.networks import gpt2
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json

_STATISTICS_TOKENS = 2**14
_log = logging.getLogger(__name__)


def vocabulary_of(stage: Stage, corpus: Corpus) -> np.ndarray:
    """Every token of the tokenizer, or only those that occur, as the stage asks."""
    if stage.full_vocabulary:
        return np.arange(corpus.store.tokenizer.size, dtype=np.int32)
    return corpus.vocabulary()


def check_encoder(stage: Stage, tokenizer: Tokenizer, length: int) -> None:
    """Refuses a new teacher's latents where their encoder cannot read this text."""
    settings = stage.latents
    if stage.run or stage.init or not settings or settings.kind == "random":
        return
    encoder, key = gpt2.architecture(settings.encoder), f"{stage.name}.latents"
    if encoder.vocab_size != tokenizer.size:
        raise UserError(
            f"{settings.encoder} reads {encoder.vocab_size:,} tokens, and this text's tokenizer "
            f"has {tokenizer.size:,}; set {key}.kind=random, or choose another {key}.encoder"
        )
    if settings.kind == "table" and settings.dim > encoder.width:
        raise UserError(f"{key}.dim must be at most {encoder.width} for this encoder")
    if settings.kind == "contextual" and length > encoder.context:
        raise UserError(f"data.length must be at most {encoder.context} for this encoder")


def latent_constants(
    settings: Latents, corpus: Corpus, vocabulary: np.ndarray
) -> dict[str, np.ndarray]:
    """The `table`, or the `mean` and `std` of contextual latents."""
    if settings.kind == "random":
        return {"table": latents.random_table(len(vocabulary), settings.dim)}
    if settings.kind == "table":
        embeddings = gpt2.input_embeddings(settings.encoder)[vocabulary]
        counts = corpus.store.train_counts[vocabulary]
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
    if not run.has_tokenizer:
        run = dataclasses.replace(run, tokenizer_json=tokenizer.definition)
        run = run.amended(end_token=tokenizer.end_token)
    if run.tokenizer.digest() != tokenizer.digest():
        raise UserError(f"{run.path} and {corpus.store.index['source']} use different tokenizers")
    vocabulary = run.constants["vocabulary"]
    if stage.run and len(unknown := np.setdiff1d(corpus.vocabulary(), vocabulary)):
        raise UserError(
            f"{corpus.store.index['source']} has {len(unknown):,} tokens that the vocabulary of "
            f"{run.path} lacks; use the text that it was trained on, or train it further by "
            f"{stage.name}.init, which adds them"
        )
    if run.metadata.latents["kind"] != "unknown":
        return run
    assumed = stage.latents or Latents(kind="random", dim=1)
    assumed = dataclasses.replace(assumed, dim=run.model.latent_dim)
    _log.warning(
        "%s does not say which latents it was trained on: assuming %s ones", run.path, assumed.kind
    )
    asked = dataclasses.replace(stage, run="", init="", latents=assumed)
    check_encoder(asked, tokenizer, corpus.length)
    constants = run.constants | latent_constants(assumed, corpus, vocabulary)
    model = run.model.replace(table=constants.get("table"))
    return dataclasses.replace(run, model=model, constants=constants).amended(
        latents=describe(assumed)
    )
