"""The model, latents and vocabulary that a stage starts with, before it has weights."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from fixedpoint_flow.data import latents
from fixedpoint_flow.data.packing import Corpus
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.networks import elf, gpt2
from fixedpoint_flow.runs import models
from fixedpoint_flow.runs.run import Run

_STATISTICS_TOKENS = 2**14
_log = logging.getLogger(__name__)


def architecture(stage: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """The description of a root stage's model, for `models.build`."""
    network = {name: value for name, value in stage["network"].items() if value is not None}
    network = {**elf.SIZES[network.pop("size")], **network, "vocab_size": vocab_size}
    if stage["kind"] == "langflow":
        return {"network": {"family": "langflow", **network}, "flow": stage["flow"]}
    settings = stage["latents"]
    contextual = settings["kind"] == "contextual"
    dim = gpt2.architecture(settings["encoder"]).width if contextual else settings["dim"]
    return {"network": {"family": "elf", **network, "latent_dim": dim}, "flow": stage["flow"]}


def vocabulary_of(stage: Mapping[str, Any], corpus: Corpus) -> np.ndarray:
    """Every token of the tokenizer, or only those that occur, as the stage asks."""
    if stage["full_vocabulary"]:
        return np.arange(corpus.store.tokenizer.size, dtype=np.int32)
    return corpus.vocabulary()


def _require_encoder_fits(name: str, corpus: Corpus) -> None:
    size = gpt2.architecture(name).vocab_size
    if size != corpus.store.tokenizer.size:
        raise UserError(
            f"{name} reads {size:,} tokens, and this text's tokenizer has "
            f"{corpus.store.tokenizer.size:,}; choose other latents or another source"
        )


def _latent_constants(
    settings: Mapping[str, Any], corpus: Corpus, vocabulary: np.ndarray
) -> dict[str, np.ndarray]:
    if settings["kind"] == "random":
        return {"table": latents.random_table(len(vocabulary), settings["dim"])}
    _require_encoder_fits(settings["encoder"], corpus)
    if settings["kind"] == "table":
        embeddings = gpt2.input_embeddings(settings["encoder"])[vocabulary]
        if settings["dim"] > embeddings.shape[1]:
            raise UserError(f"latents.dim must be at most {embeddings.shape[1]} for this encoder")
        counts = corpus.store.counts[vocabulary]
        return {"table": latents.whitened_table(embeddings, counts, settings["dim"])}
    if settings["std"] is not None:
        return {name: np.asarray(settings[name], np.float32) for name in ("mean", "std")}
    rows = corpus.train.read(corpus.train.choose(0, 0, -(-_STATISTICS_TOKENS // corpus.length)))
    mean, std = latents.channel_statistics(gpt2.load(settings["encoder"]), rows)
    return {"mean": mean, "std": std}


def _latents_entry(settings: Mapping[str, Any]) -> dict[str, Any]:
    encoder = {} if settings["kind"] == "random" else {"encoder": settings["encoder"]}
    return {"kind": settings["kind"], **encoder}


def root(stage: Mapping[str, Any], corpus: Corpus) -> Run:
    """A new teacher for this corpus."""
    vocabulary = vocabulary_of(stage, corpus)
    constants, entry = {"vocabulary": vocabulary}, {"kind": "learned"}
    if "latents" in stage:
        constants |= _latent_constants(stage["latents"], corpus, vocabulary)
        entry = _latents_entry(stage["latents"])
    model = models.build(architecture(stage, len(vocabulary)), None, constants.get("table"))
    return Run(model, {"latents": entry}, constants, corpus.store.tokenizer.definition)


def student(source: Run, kind: str) -> Run:
    """A model like `source`, with the inputs that its kind adds."""
    model = source.model.replace(params=None)
    if kind != source.kind:
        model = model.replace(network=model.student_network(kind))
    manifest = {"latents": source.manifest["latents"]}
    return Run(model, manifest, source.constants, source.tokenizer.definition)


def adopt(run: Run, stage: Mapping[str, Any], corpus: Corpus) -> Run:
    """An existing run, checked against this corpus, and given latents if its file named none."""
    tokenizer = corpus.store.tokenizer
    if not (run.tokenizer_json or run.manifest.get("tokenizer")):
        run = dataclasses.replace(run, tokenizer_json=tokenizer.definition)
    if run.tokenizer.digest() != tokenizer.digest():
        raise UserError(f"{run.path} and {corpus.store.index['source']} use different tokenizers")
    vocabulary = run.constants["vocabulary"]
    if len(unknown := np.setdiff1d(corpus.vocabulary(), vocabulary)):
        raise UserError(
            f"{corpus.store.index['source']} has {len(unknown):,} tokens that the vocabulary of "
            f"{run.path} lacks; use the text that it was trained on"
        )
    if run.manifest["latents"]["kind"] != "unknown":
        return run
    settings = {**stage.get("latents", {"kind": "random"}), "dim": run.model.network.latent_dim}
    _log.warning(
        "%s does not say which latents it was trained on: assuming %s ones",
        run.path,
        settings["kind"],
    )
    constants = run.constants | _latent_constants(settings, corpus, vocabulary)
    return dataclasses.replace(
        run,
        model=run.model.replace(table=constants.get("table")),
        manifest={**run.manifest, "latents": _latents_entry(settings)},
        constants=constants,
    )


def prior(run: Run, corpus: Corpus) -> dict[str, np.ndarray]:
    """The weights of a new teacher that start from the data: a table decoder's log frequencies."""
    if getattr(run.model.network, "decoder", None) not in ("tied", "nearest"):
        return {}
    counts = corpus.store.counts[run.constants["vocabulary"]] + 1
    return {"unembed_bias": np.log(counts / counts.sum()).astype(np.float32)}
