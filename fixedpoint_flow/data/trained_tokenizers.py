"""Training a tokenizer on the user's own text: `bpe:COUNT` or `regex:PATTERN`."""

import re
from collections.abc import Callable, Iterable

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from fixedpoint_flow.data.tokenizer import END_OF_TEXT, Tokenizer
from fixedpoint_flow.support.errors import UserError, brief

_BPE, _REGEX, _UNKNOWN = "bpe:", "regex:", "<|unknown|>"
_SPECIAL = re.compile("|".join(map(re.escape, (END_OF_TEXT, _UNKNOWN))))
_FEWEST_SUBWORDS, _MOST_TOKENS = 257, 2**18

_Untrained = tuple[tokenizers.Tokenizer, trainers.Trainer]


def is_recipe(name: object) -> bool:
    """Tells whether a value of `data.tokenizer` asks for a tokenizer to be trained.

    Args:
      name: the value.

    Returns:
      True if it starts with `bpe:` or `regex:`.
    """
    return isinstance(name, str) and name.startswith((_BPE, _REGEX))


def _subwords(count: str) -> _Untrained:
    """Sets up byte-level BPE, which can spell any text."""
    if not (count.isdecimal() and _FEWEST_SUBWORDS <= int(count) <= _MOST_TOKENS):
        raise UserError(
            f"the tokenizer {_BPE}COUNT needs a count from {_FEWEST_SUBWORDS} to {_MOST_TOKENS}, "
            f"not {count!r}"
        )
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend, trainers.BpeTrainer(
        vocab_size=int(count),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[END_OF_TEXT],
        show_progress=False,
    )


def _pieces(pattern: str) -> _Untrained:
    """Sets up a token for each match of a pattern, and for each stretch between two matches."""
    try:
        regex = tokenizers.Regex(pattern)
    except Exception as error:  # The library raises bare Exception.
        raise UserError(f"the tokenizer's pattern {pattern!r} is broken: {brief(error)}") from error
    backend = tokenizers.Tokenizer(models.WordLevel(unk_token=_UNKNOWN))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.Split(regex, "isolated"),
        decoders.Fuse(),
    )
    return backend, trainers.WordLevelTrainer(
        vocab_size=_MOST_TOKENS + 1, special_tokens=[END_OF_TEXT, _UNKNOWN], show_progress=False
    )


def train(recipe: str, texts: Callable[[], Iterable[str]], end_token: str) -> Tokenizer:
    """Trains a tokenizer. The same texts always give the same one.

    Args:
      recipe: `bpe:COUNT` for at most that many subwords, or `regex:PATTERN` for a token for each
        different match.
      texts: gives the texts to learn from.
      end_token: the token that ends a document; empty for `<|endoftext|>`.

    Returns:
      The tokenizer, which decodes these texts exactly as they were written.

    Raises:
      UserError: if the count or the pattern cannot work.
    """
    setting = recipe.partition(":")[2]
    backend, trainer = _subwords(setting) if recipe.startswith(_BPE) else _pieces(setting)
    # A text that spells a special token would give that token a second id.
    stretches = (stretch for text in texts() for stretch in _SPECIAL.split(text))
    backend.train_from_iterator(stretches, trainer)
    if backend.get_vocab_size() > _MOST_TOKENS:
        raise UserError(f"{recipe} gives over {_MOST_TOKENS:,} tokens; match shorter pieces")
    return Tokenizer(backend.to_str(), end_token or END_OF_TEXT)
