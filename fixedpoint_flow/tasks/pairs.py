"""The task of writing a target for each source, as in translation."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.data import formats, packing
from fixedpoint_flow.data.examples import Examples
from fixedpoint_flow.data.vocabulary import Vocabulary
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks import overlap
from fixedpoint_flow.tasks.base import SOURCE, ScoreFunction, Task
from fixedpoint_flow.tasks.prompting import Ends, PaddedPrompting, Prompting


def _source(key: Array, ids: Array) -> Array:
    """Marks the positions up to the first end-of-text, the token that a row also ends with."""
    is_end = ids == ids[:, -1:]
    return jnp.cumsum(is_end, axis=1) == is_end


class Sources(PaddedPrompting):
    """The prompting rules where a prompt is a whole source, and the model writes its target."""

    needs_prompt = True

    def mask_for(self, prompt: str, suffix: str) -> str:
        return SOURCE

    def _source(self, prompt: str, suffix: str) -> str:
        if suffix:
            raise UserError("this run writes the target of a source, so leave the suffix out")
        if not prompt.strip():
            raise UserError("this run was trained on pairs, so give each source as a prompt")
        return formats.as_text(prompt, "the prompt").strip()

    def _read(self, prompt: str, suffix: str, length: int) -> Ends:
        source = self.vocabulary.speller.spell(self._source(prompt, suffix), may_add_space=True)
        ids = self.vocabulary.ids(np.array(source.tokens, int)).tolist()
        return Ends([*ids, self.vocabulary.end], [], source.lost)

    def is_glued(self, prompt: str, token: int) -> bool:
        return False

    def _target(self, tokens: np.ndarray, ends: Ends) -> np.ndarray:
        return tokens[len(ends.before) :]

    def record(self, tokens: np.ndarray, prompt: str, suffix: str, length: int) -> Json:
        target = self._target(tokens, self.ends(prompt, suffix, length))
        (written,) = self.vocabulary.tokenizer.decode([target])
        return {"text": f"{prompt}\n{written}", "written": written}


class Pairs(Task):
    """The task whose rows hold a source, end-of-text and the target. The source is the prompt."""

    name = "pairs"
    rows = packing.Pairs
    masks = {**Task.masks, SOURCE: _source}
    implied = {**Task.implied, "prefix": SOURCE}
    has_examples = has_targets = reads_language = True
    ranked_by = "chrf"

    def lengths(self, examples: Examples) -> np.ndarray:
        return np.asarray(examples.stops - examples.starts)

    def prompting(self, vocabulary: Vocabulary, length: int, masks: Sequence[str]) -> Prompting:
        """Treats prompts as sources if the model can follow those, and otherwise as plain text."""
        return (Sources if SOURCE in masks else Prompting)(vocabulary, length, self.has_edges)

    def scores(self, references: Sequence[str], language: str) -> list[ScoreFunction]:
        of_language = overlap.Overlap(references, language)
        return [overlap.exact_match, of_language.of_corpus, of_language.of_sentences]
