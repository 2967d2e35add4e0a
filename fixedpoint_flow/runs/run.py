"""A run: a model with all that is needed to turn its samples into text."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from fixedpoint_flow.core import chips
from fixedpoint_flow.core.types import Array, Cond, Tree
from fixedpoint_flow.data.tokenizer import END_OF_TEXT, Tokenizer
from fixedpoint_flow.data.vocabulary import Vocabulary
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.methods.base import Method, Sampler
from fixedpoint_flow.models.absent import AbsentModel
from fixedpoint_flow.models.base import Model, count_params
from fixedpoint_flow.runs.manifest import Manifest
from fixedpoint_flow.spaces import base as spaces
from fixedpoint_flow.spaces.base import Constants, Encoder, Space
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.base import ScoreFunction, Task
from fixedpoint_flow.tasks.prompting import Prompting


def _likeliest(shared: tuple[Model, Cond], x: Array) -> Array:
    return shared[0].likeliest(x, shared[1])


def _encode(encoder: Encoder, rows: tuple[Array, Array | None]) -> Array:
    return encoder(*rows)


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """A trained or imported model.

    *Tokens* are the tokenizer's numbers, and *ids* are the model's, which count through its own
    vocabulary.

    Attributes:
      model: `denoise`, `two_time` and `decode`, with the EMA parameters bound.
      manifest: what `manifest.json` holds. `metadata` gives it as a typed record.
      constants: `vocabulary`, the token of each id; and the constants of the latent space.
      method: the method that trained it; None if that is its author's code, and not at hand.
      tokenizer_json: the tokenizer's definition; empty if unknown.
      path: the run's folder; None until it is stored.
      own_sampler: a sampler in place of the method's, from `with_sampler`.
      scores: the user's function `eval.scores`, if it is at hand.
    """

    model: Model
    manifest: Json
    constants: Constants
    method: Method | None
    tokenizer_json: str = ""
    path: Path | None = None
    own_sampler: Sampler | None = None
    scores: ScoreFunction | None = None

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

    @functools.cached_property
    def metadata(self) -> Manifest:
        """The manifest, as a typed record."""
        return Manifest.from_json(self.manifest)

    @functools.cached_property
    def space(self) -> Space:
        """The latent space."""
        return spaces.resolve(self.metadata.latents)

    @functools.cached_property
    def task(self) -> Task:
        """The task that the run was trained on."""
        return self.metadata.task

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        """The tokens that the model knows."""
        return Vocabulary(self.constants["vocabulary"], lambda: self.tokenizer)

    @functools.cached_property
    def prompting(self) -> Prompting:
        """The rules by which the run reads typed prompts."""
        return self.task.prompting(self.vocabulary, self.metadata.length, self.masks)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The run's tokenizer. A model that came without one writes its ids as numbers."""
        if self.tokenizer_json:
            return Tokenizer(self.tokenizer_json, self.metadata.end_token or END_OF_TEXT)
        if name := self.metadata.tokenizer:
            return Tokenizer.load(name)
        return Tokenizer.of_words([str(i) for i in self.constants["vocabulary"]])

    @property
    def has_tokenizer(self) -> bool:
        """Whether the run names a tokenizer. An imported model may not."""
        return bool(self.tokenizer_json or self.metadata.tokenizer)

    @property
    def kind(self) -> str:
        """The name of the method that trained the run."""
        return self.metadata.kind

    @property
    def sampler(self) -> Sampler | None:
        """The sampler; None if the method or the network is a user's code that is not at hand."""
        if self.method is None or isinstance(self.model, AbsentModel):
            return None
        return self.own_sampler or self.method.sampler

    @property
    def masks(self) -> tuple[str, ...]:
        """The names of the prompts that the run follows, by its training or by its sampler."""
        trained = (self.metadata.prompts or {}).get("masks", ())
        own = [*trained, *self.sampler.masks] if self.sampler else []
        for mask, further in self.task.implied.items():
            own += [further] * (mask in own)
        return tuple(dict.fromkeys(own))

    @property
    def identity(self) -> list[object]:
        """All that decides what the model computes, as JSON."""
        known = self.metadata
        return [known.digest, known.network, known.flow, known.latents, *filter(None, [known.code])]

    @property
    def usual_cond(self) -> Json:
        """The controls of the head, at the values with which the run samples."""
        controls, stored = self.model.head.sampling_controls, self.metadata.sample
        return {name: np.float32(stored.get(name, c.default)) for name, c in controls.items()}

    def amended(self, **fields: object) -> Self:
        """Changes fields of the manifest, in memory.

        Args:
          **fields: their new values.

        Returns:
          A new run.
        """
        manifest = Manifest.from_json(self.manifest | fields)
        return dataclasses.replace(self, manifest=manifest.to_json())

    def with_params(self, params: Tree) -> Self:
        """Binds parameters that the run's method has trained.

        Args:
          params: the parameters, or their shapes.

        Returns:
          A new run. If its method trains no flow map, its model refuses `two_time`.
        """
        one_time = bool(self.method and self.method.sampler.one_time)
        is_abstract = any(isinstance(a, jax.ShapeDtypeStruct) for a in jax.tree.leaves(params))
        model = self.model.with_base(None) if is_abstract else self.with_base().model
        return dataclasses.replace(self, model=model.replace(params=params, one_time=one_time))

    def with_base(self) -> Self:
        """Loads any pretrained model that the network is built on, and checks that it is unchanged.

        Returns:
          A run whose model has its `base`.
        """
        known = self.metadata
        if (content := self.model.base_content()) is None:
            return self
        if known.encoder_content not in (None, content):
            raise UserError(f"{known.network['base']} has changed since {known.id} was trained")
        return dataclasses.replace(self, model=self.model.with_base(self.vocabulary))

    def with_constants(self, constants: Constants) -> Self:
        """Adds or replaces constants.

        Args:
          constants: the new arrays.

        Returns:
          A new run, whose model has the `table` among its constants.
        """
        constants = self.constants | constants
        model = self.model.replace(table=constants.get("table"))
        return dataclasses.replace(self, model=model, constants=constants)

    def with_sampler(self, sampler: Sampler | None) -> Self:
        """Tries another sampler on the trained model.

        Args:
          sampler: the sampler, or None for the method's own. It takes those of the run's settings
            that it has keywords for.

        Returns:
          A new run, for `generate` or `compare`. Nothing is stored.
        """
        if not isinstance(sampler, Sampler | None):
            raise UserError("with_sampler takes a Sampler: fpf.Sampler(function)")
        return dataclasses.replace(self, own_sampler=sampler)

    def texts(self, tokens: ArrayLike) -> list[str]:
        """Decodes tokens.

        Args:
          tokens: rows `[N, L]`, such as `generate` gives.

        Returns:
          The text of each row.
        """
        return self.tokenizer.decode(np.asarray(tokens))

    def ids(self, tokens: np.ndarray) -> np.ndarray:
        """Converts tokens to the model's ids.

        Args:
          tokens: tokens of its vocabulary, in any shape.

        Returns:
          The ids, in the same shape.
        """
        return self.vocabulary.ids(tokens)

    @property
    def training_dtype(self) -> np.dtype:
        """The dtype in which the run trains on the current chip."""
        return chips.compute_dtype(self.metadata.precision, getattr(self.model.network, "width", 0))

    def encoder(self, dtype: DTypeLike = jnp.float32) -> Encoder | None:
        """Loads the frozen encoder of the latent space.

        Args:
          dtype: the precision to compute in.

        Returns:
          The encoder, or None where `model.embed` gives the latents.
        """
        known = self.metadata
        if known.encoder_content and self.space.content() not in (None, known.encoder_content):
            name = known.latents["encoder"]
            raise UserError(f"the encoder {name} has changed since {known.id} was trained")
        return self.space.load_encoder(self.constants, dtype)

    def latents(self, ids: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
        """Computes clean latents.

        Args:
          ids: the model's ids, `[B, L]`.
          known: a boolean mask `[B, L]` of a prompt's positions, which then read only each other.

        Returns:
          Their latents, `[B, L, d]`.
        """
        return self._latents(ids, self.encoder(), known)

    def _latents(
        self, ids: np.ndarray, encoder: Encoder | None, known: np.ndarray | None = None
    ) -> np.ndarray:
        if encoder is None:
            return np.asarray(self.model.embed(jnp.asarray(ids)))
        size = devices.rows_at_a_time(ids.shape[1])
        return np.asarray(devices.map_rows(_encode, encoder, (ids, known), size))

    def read(self, latents: np.ndarray) -> np.ndarray:
        """Decodes latents to ids.

        Args:
          latents: an array `[B, L, d]`.

        Returns:
          The likeliest ids, `[B, L]`.
        """
        shared, size = (self.model, self.usual_cond), devices.rows_at_a_time(latents.shape[1])
        return np.asarray(devices.map_rows(_likeliest, shared, latents, size))

    def _require_latents(self) -> None:
        if not self.model.has_latents:
            raise UserError(f"{self.metadata.id} works on tokens, and has no latents")

    def encode(self, texts: Sequence[str]) -> np.ndarray | list[np.ndarray]:
        """Computes the clean latents of texts.

        A run that was trained on rows between two end-of-text tokens gets those here too.

        Args:
          texts: texts in the run's vocabulary, none of them empty.

        Returns:
          An array `[B, L, d]`; or a list of `[L, d]`, where the texts' lengths differ.
        """
        self._require_latents()
        if not self.space.is_known:
            raise UserError(f"{self.metadata.id} was imported, and its file names no latents")
        if isinstance(texts, str) or not (
            len(texts) and all(isinstance(t, str) and t for t in texts)
        ):
            raise UserError("encode takes a list of texts, none of them empty")
        ends = [self.tokenizer.end] * self.task.has_edges
        rows = [self.ids(np.array(ends + row + ends)) for row in self.tokenizer.encode(list(texts))]
        if (longest := max(map(len, rows))) > (most := self.space.most_tokens()):
            raise UserError(f"a text has {longest} tokens, and the encoder reads at most {most}")
        encoder = self.encoder()
        latents = _by_length(lambda ids: self._latents(ids, encoder), rows)
        return np.stack(latents) if all(len(row) == longest for row in rows) else latents

    def decode(self, latents: Iterable[ArrayLike]) -> list[str]:
        """Decodes latents to text.

        Args:
          latents: an `[L, d]` for each text, such as `encode` or a sampler gives.

        Returns:
          The texts.
        """
        self._require_latents()
        rows, width = [np.asarray(row, np.float32) for row in latents], self.model.latent_dim
        if not all(
            r.ndim == 2 and len(r) and r.shape[1] == width and np.isfinite(r).all() for r in rows
        ):
            raise UserError(f"decode takes finite latents of the shape [B, L, {width}]")
        ids = _by_length(self.read, rows)
        return self.tokenizer.decode([self.vocabulary.tokens[row] for row in ids])


def _by_length(
    function: Callable[[np.ndarray], np.ndarray], rows: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Applies a function of batches to rows of several lengths, with no padding."""
    results: dict[int, np.ndarray] = {}
    for length in {len(row) for row in rows}:
        places = [i for i, row in enumerate(rows) if len(row) == length]
        results.update(zip(places, function(np.stack([rows[i] for i in places])), strict=True))
    return [results[i] for i in range(len(rows))]


def digest(params: Tree) -> str:
    """Hashes parameters.

    Args:
      params: a tree of arrays.

    Returns:
      The SHA-256 of their names and bits.
    """
    total = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(params):
        total.update(jax.tree_util.keystr(path).encode())
        total.update(np.ascontiguousarray(leaf).data)
    return total.hexdigest()
