"""A run: a model with all that is needed to turn it into text, and its folder."""

import dataclasses
import functools
import hashlib
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from fixedpoint_flow.core.types import Array, Cond, Tree
from fixedpoint_flow.data import tokenizer as tokenizers
from fixedpoint_flow.data.latents import Encoder
from fixedpoint_flow.data.spelling import Speller
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.methods.base import CONTROLS, Method, Sampler
from fixedpoint_flow.methods.registry import Code
from fixedpoint_flow.models.absent import AbsentModel
from fixedpoint_flow.models.base import Model, count_params
from fixedpoint_flow.networks import gpt2
from fixedpoint_flow.runs import checkpoints, code, own_source, places
from fixedpoint_flow.runs import manifest as manifests
from fixedpoint_flow.runs.manifest import Manifest
from fixedpoint_flow.support import files, hub
from fixedpoint_flow.support.errors import UserError, brief
from fixedpoint_flow.support.options import Json

CONSTANTS, WEIGHTS = "constants.npz", "weights"
_log = logging.getLogger(__name__)


def _likeliest(shared: tuple[Model, Cond], x: Array) -> Array:
    return shared[0].likeliest(x, shared[1])


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """A trained or imported model.

    Attributes:
      model: `denoise`, `two_time` and `decode`, with the EMA weights bound.
      manifest: what `manifest.json` holds. `metadata` is the same as a typed record.
      constants: `vocabulary`, the tokenizer's id for each of the model's; and the latents' `table`,
        or their `mean` and `std`.
      tokenizer_json: the tokenizer's definition; empty if unknown.
      path: the run's folder; None until it is stored.
      own_method: a method that is not one of ours, if its code is at hand.
    """

    model: Model
    manifest: Json
    constants: dict[str, np.ndarray]
    tokenizer_json: str = ""
    path: Path | None = None
    own_method: Method | None = None

    def __repr__(self) -> str:
        known = self.metadata
        taught = f", from {known.teacher['id']}" if known.teacher else ""
        state = ", unfinished" * bool(known.unfinished)
        return (
            f"Run {known.id}: {known.kind}{taught}, {known.step:,} updates{state}\n"
            f"  {known.network['family']} network of {count_params(self.model.params):,} weights\n"
            f"  rows of {known.length} tokens, from a vocabulary of "
            f"{len(self.constants['vocabulary']):,}\n"
            f"  {f'in {self.path}' if self.path else 'not stored'}"
        )

    @property
    def metadata(self) -> Manifest:
        """The manifest's fields."""
        return Manifest.from_json(self.manifest)

    def amended(self, **fields: object) -> Self:
        """The run with these fields of its manifest changed."""
        return dataclasses.replace(
            self, manifest=Manifest.from_json(self.manifest | fields).to_json()
        )

    @property
    def kind(self) -> str:
        """The name of the method that trained it."""
        return self.metadata.kind

    @property
    def method(self) -> Method | None:
        """None where that is its author's code, and not at hand."""
        return self.own_method or code.find_method(self.metadata, ())

    @property
    def sampler(self) -> Sampler | None:
        """None where the method or the network is its author's code, and not at hand."""
        method = self.method
        return method.sampler if method and not isinstance(self.model, AbsentModel) else None

    @property
    def identity(self) -> list[object]:
        """All that decides what the model computes, as JSON."""
        known = self.metadata
        return [known.digest, known.network, known.flow, known.latents, *filter(None, [known.code])]

    @property
    def usual_cond(self) -> Json:
        """The controls at which the run samples."""
        names, stored = self.model.controls, self.metadata.sample
        return {name: np.float32(stored.get(name, CONTROLS[name].default)) for name in names}

    @property
    def has_tokenizer(self) -> bool:
        """False for an imported model that names none."""
        return bool(self.tokenizer_json or self.metadata.tokenizer)

    @functools.cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        """The run's tokenizer. A model that came without one writes its ids as numbers."""
        if self.tokenizer_json:
            return tokenizers.Tokenizer(
                self.tokenizer_json, self.metadata.end_token or tokenizers.END_OF_TEXT
            )
        if name := self.metadata.tokenizer:
            return tokenizers.Tokenizer.load(name)
        return tokenizers.Tokenizer.of_words([str(i) for i in self.constants["vocabulary"]])

    @functools.cached_property
    def speller(self) -> Speller:
        """Writes any text with the tokens of the run's vocabulary."""
        return Speller(self.tokenizer, self.constants["vocabulary"])

    def texts(self, tokens: ArrayLike) -> list[str]:
        """The text of each row of tokens from `generate`."""
        return self.tokenizer.decode(np.asarray(tokens))

    def ids(self, tokens: np.ndarray) -> np.ndarray:
        """The model's ids for tokens of its vocabulary."""
        vocabulary, order = self.constants["vocabulary"], self._order
        ids = order[np.searchsorted(vocabulary, tokens, sorter=order) % len(order)]
        if len(unknown := np.asarray(tokens)[vocabulary[ids] != tokens]):
            token = int(unknown[0])
            text = self.texts([[token]])[0] if 0 <= token < self.tokenizer.size else ""
            spelt = f" ({text!r})" if text else ""
            raise UserError(
                f"token {token}{spelt} is outside this run's vocabulary of {len(vocabulary):,}, "
                "which holds only the tokens of the text that it was trained on"
            )
        return np.asarray(ids, np.int32)

    @functools.cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.constants["vocabulary"])

    def encoder(self, dtype: DTypeLike = jnp.float32) -> Encoder | None:
        """The frozen encoder of contextual latents; None where `model.embed` gives them."""
        if not self.metadata.is_contextual:
            return None
        name, content = self.metadata.latents["encoder"], self.metadata.encoder_content
        if content and hub.content(name) != content:
            raise UserError(f"the encoder {name} has changed since {self.metadata.id} was trained")
        model = gpt2.load(name, dtype)
        return Encoder(model, *(self.constants[name] for name in ("mean", "std", "vocabulary")))

    def latents(self, ids: np.ndarray) -> np.ndarray:
        """The clean latents `[B, L, d]` of the model's ids."""
        return self._latents(ids, self.encoder())

    def _latents(self, ids: np.ndarray, encoder: Encoder | None) -> np.ndarray:
        if encoder is None:
            return np.asarray(self.model.embed(jnp.asarray(ids)))
        size = devices.rows_at_a_time(ids.shape[1])
        return np.asarray(devices.map_rows(Encoder.__call__, encoder, ids, size))

    def read(self, latents: np.ndarray) -> np.ndarray:
        """The model's likeliest ids `[B, L]` for latents `[B, L, d]`."""
        shared, size = (self.model, self.usual_cond), devices.rows_at_a_time(latents.shape[1])
        return np.asarray(devices.map_rows(_likeliest, shared, latents, size))

    def _require_latents(self) -> None:
        if self.metadata.latents["kind"] == "none":
            raise UserError(f"{self.metadata.id} works on tokens, and has no latents")

    def encode(self, texts: Sequence[str]) -> np.ndarray | list[np.ndarray]:
        """The texts' clean latents: `[B, L, d]`, or a list of `[L, d]` where lengths differ.

        A run that was trained on rows between two end-of-text tokens gets those here too.
        """
        self._require_latents()
        if self.metadata.latents["kind"] == "unknown":
            raise UserError(f"{self.metadata.id} was imported, and its file names no latents")
        if isinstance(texts, str) or not (
            len(texts) and all(isinstance(t, str) and t for t in texts)
        ):
            raise UserError("encode takes a list of texts, none of them empty")
        ends = [self.tokenizer.end] * (self.metadata.packing == "wrapped")
        rows = [self.ids(np.array(ends + row + ends)) for row in self.tokenizer.encode(list(texts))]
        longest, encoder = max(map(len, rows)), self.encoder()
        if encoder and longest > (most := encoder.model.network.context):
            raise UserError(f"a text has {longest} tokens, and the encoder reads at most {most}")
        # The encoder is causal, so padding on the right changes nothing before it.
        padded = np.stack([np.pad(row, (0, longest - len(row))) for row in rows])
        latents = self._latents(padded, encoder)
        cut = [found[: len(row)] for found, row in zip(latents, rows, strict=True)]
        return latents if all(len(row) == longest for row in rows) else cut

    def decode(self, latents: Iterable[ArrayLike]) -> list[str]:
        """The text of each `[L, d]` of the latents, such as `encode` or a sampler gives."""
        self._require_latents()
        rows = [np.asarray(row, np.float32) for row in latents]
        width = self.model.latent_dim
        if not all(
            r.ndim == 2 and len(r) and r.shape[1] == width and np.isfinite(r).all() for r in rows
        ):
            raise UserError(f"decode takes finite latents of the shape [B, L, {width}]")
        texts: dict[int, str] = {}
        for length in {len(row) for row in rows}:
            found = [i for i, row in enumerate(rows) if len(row) == length]
            ids = self.read(np.stack([rows[i] for i in found]))
            texts.update(zip(found, self.texts(self.constants["vocabulary"][ids]), strict=True))
        return [texts[i] for i in range(len(rows))]


def digest(params: Tree) -> str:
    """A hash of the weights' names and bits."""
    total = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(params):
        total.update(jax.tree_util.keystr(path).encode())
        total.update(np.ascontiguousarray(leaf).data)
    return total.hexdigest()


def with_weights(model: Model, params: Tree, method: Method | None) -> Model:
    """The model with the weights that this method trained."""
    return model.replace(params=params, one_time=bool(method and method.sampler.one_time))


def save_without_weights(run: Run, folder: Path) -> None:
    """The manifest comes last, and marks a run folder."""
    with files.staged(folder / CONSTANTS) as draft, draft.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **run.constants)
    if run.tokenizer_json:
        run.tokenizer.save(folder)
    files.write_json(folder / manifests.FILENAME, run.manifest)


def save_run(run: Run, folder: Path) -> Run:
    """Stores a finished run in a new folder, whole or not at all."""
    files.require_vacant(folder)
    with files.staged(folder) as draft:
        save_without_weights(run, draft)
        checkpoints.save_weights(draft / WEIGHTS, run.model.params)
    return dataclasses.replace(run, path=folder)


def _read_constants(file: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(file, allow_pickle=False) as stored:
            return {**stored, "vocabulary": stored["vocabulary"]}
    except Exception as error:  # Damage shows as any of several types.
        raise UserError(f"{file} is missing or damaged: {brief(error)}") from error


def open_without_weights(folder: Path, offered: Sequence[Code] = ()) -> Run:
    """`offered` are the user's methods and families that the run may need."""
    manifest = manifests.read(folder)
    constants, tokenizer = _read_constants(folder / CONSTANTS), folder / tokenizers.FILENAME
    if (manifest.data or manifest.end_token) and not tokenizer.is_file():
        raise UserError(
            f"{folder} has lost its {tokenizer.name}; copy it from the run's token store"
        )
    definition = tokenizer.read_text(encoding="utf-8") if tokenizer.is_file() else ""
    family, network = code.find_family(manifest, offered), manifest.network
    if family.model is AbsentModel:
        network = manifest.code or {}
    model = family.build(network, manifest.flow, constants.get("table"))
    own = code.find_method(manifest, offered) if manifest.code else None
    return Run(model, manifest.to_json(), constants, definition, folder, own)


def open_run(folder: Path, offered: Sequence[Code] = (), trust_code: bool = False) -> Run:
    """`load_run`, with the user's code already at hand. It comes before the run's own copy."""
    if trust_code and open_without_weights(folder, offered).sampler is None:
        offered = [*offered, *code.among(own_source.execute(folder))]
        if (bare := open_without_weights(folder, offered)).sampler is None:
            needed = (bare.metadata.code or {})["file"]
            raise UserError(f"{folder} keeps no whole copy of its code; pass {needed} as --config")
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
    model = with_weights(run.model, jax.tree.map(jnp.asarray, params), run.method)
    return dataclasses.replace(run, model=model)


def load_run(
    path: str | os.PathLike[str], *, config: str | os.PathLike[str] = "", trust_code: bool = False
) -> Run:
    """Opens a run folder. A run that is still training gives its latest checkpoint's EMA.

    A run of a user's own method or network needs that code to generate. Without `config` or
    `trust_code` it opens with its weights, and no code is imported.

    Args:
      path: the folder; `hf:OWNER/NAME` for one that was shared on the Hugging Face Hub; or "sotu"
        or "sotu-teacher", which come with the package.
      config: the experiment file that has the run's own code. This runs the file.
      trust_code: run the copy of that code in the run's `source` folder. It is ordinary Python,
        and can do whatever you can.
    """
    offered = code.in_file(os.fspath(config))
    run = open_run(places.locate(path), offered, trust_code)
    if config and run.sampler is None:
        needed = (run.metadata.code or {})["file"]
        raise UserError(f"{config} does not have the code of {path}, which was in {needed}")
    code.warn_of_edits(run.metadata, offered)
    return run
