"""Scores of how far samples agree with their references: exact match, BLEU, chrF and ROUGE."""

import dataclasses
import functools
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fixedpoint_flow.support.errors import UserError, brief
from fixedpoint_flow.tasks.prompting import UNSPACED

if TYPE_CHECKING:
    import sacrebleu

_ROUGES, _SURVEYED_TEXTS = ("rouge1", "rouge2", "rougeL"), 1000
PERCENTAGES = ("bleu", "chrf", *_ROUGES)


def one_line(text: str) -> str:
    """Puts a text on one line, as it stands in the files that the `sacrebleu` command reads.

    Args:
      text: any text.

    Returns:
      The text, with a space for each line break and none at its ends.
    """
    return " ".join(text.splitlines()).strip()


def reference_files(references: Sequence[Sequence[str]]) -> list[list[str]]:
    """Arranges references as sacreBLEU takes them.

    Args:
      references: the references of each of N samples.

    Returns:
      Lists of N lines. A sample with fewer references repeats its first, which changes no score.
    """
    numbers = range(max(map(len, references)))
    return [[one_line(own[n if n < len(own) else 0]) for own in references] for n in numbers]


def exact_match(
    prompts: list[str], samples: list[str], references: list[list[str]]
) -> dict[str, object]:
    """Tells for each sample whether it is one of its references.

    Args:
      prompts: unused.
      samples: what the model wrote.
      references: the true answers for each sample.

    Returns:
      The score `exact_match`.
    """
    pairs = zip(samples, references, strict=True)
    return {"exact_match": [sample.strip() in own for sample, own in pairs]}


def _tokenizer_for(references: Sequence[str]) -> str | None:
    """Names sacreBLEU's tokenizer for text without spaces, on which its default scores 0."""
    letters = [c for text in references[:_SURVEYED_TEXTS] for c in text if c.isalpha()]
    scripts = [unicodedata.name(letter, "?").split()[0] for letter in letters]
    unspaced = [script for script in scripts if script.startswith(UNSPACED)]
    if 3 * len(unspaced) <= len(letters):
        return None
    return "zh" if unspaced.count("CJK") > 0.95 * len(unspaced) else "char"


@dataclasses.dataclass(frozen=True)
class Overlap:
    """BLEU, chrF and ROUGE for one language.

    Attributes:
      references: texts in that language.
      language: its code, such as "de". If it is empty, the script of `references` decides.
    """

    references: Sequence[str]
    language: str

    @functools.cached_property
    def _bleu(self) -> "sacrebleu.BLEU":
        import sacrebleu  # It takes a second to import.

        tokenizer = None if self.language else _tokenizer_for(self.references)
        try:
            return sacrebleu.BLEU(tokenize=tokenizer, trg_lang=self.language, force=True)
        except RuntimeError as error:  # Japanese and Korean need further packages.
            raise UserError(
                f"sacreBLEU cannot tokenise {self.language} ({brief(error)}); pip install "
                f"'sacrebleu[{self.language}]'"
            ) from error

    def of_corpus(
        self, prompts: list[str], samples: list[str], references: list[list[str]]
    ) -> dict[str, object]:
        """Computes sacreBLEU's BLEU and chrF, with its defaults.

        Args:
          prompts: unused.
          samples: what the model wrote.
          references: the true answers for each sample.

        Returns:
          `bleu` and `chrf`, and the signature of each.
        """
        import sacrebleu

        lines, found = list(map(one_line, samples)), dict[str, object]()
        for name, metric in (("bleu", self._bleu), ("chrf", sacrebleu.CHRF())):
            found[name] = metric.corpus_score(lines, reference_files(references)).score
            found[f"{name}_signature"] = str(metric.get_signature())
        return found

    def tokenize(self, text: str) -> list[str]:
        """Cuts a text into ROUGE's words. Its own tokenizer would drop all but ASCII.

        Args:
          text: a sample or a reference.

        Returns:
          The words in lower case. Those in ASCII are cut and stemmed as `rouge-score` does.
        """
        return [piece for word in self._bleu.tokenizer(text).split() for piece in _pieces(word)]

    def of_sentences(
        self, prompts: list[str], samples: list[str], references: list[list[str]]
    ) -> dict[str, object]:
        """Computes each sample's ROUGE F-measures, in percent, against its nearest reference.

        Args:
          prompts: unused.
          samples: what the model wrote.
          references: the true answers for each sample.

        Returns:
          `rouge1`, `rouge2` and `rougeL`.
        """
        from rouge_score import rouge_scorer

        scorer = rouge_scorer.RougeScorer(_ROUGES, tokenizer=self)
        found = list(map(scorer.score_multi, references, samples))
        return {name: [100.0 * own[name].fmeasure for own in found] for name in _ROUGES}


@functools.lru_cache(maxsize=2**16)
def _pieces(word: str) -> list[str]:
    from rouge_score import tokenizers

    if word.isascii():
        return list(tokenizers.DefaultTokenizer(use_stemmer=True).tokenize(word))
    return [word.lower()] * any(map(str.isalnum, word))
