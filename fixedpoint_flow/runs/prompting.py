"""From the prompts that users type to rows with known positions, and back to text."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fixedpoint_flow.data import formats
from fixedpoint_flow.data.spelling import Spelling
from fixedpoint_flow.data.tokenizer import BROKEN
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support.errors import UserError

Texts = str | Sequence[str]
_REMEDY = "train it with prompts, as experiments/prompted.py does"
_BEFORE_A_WORD, _AFTER_A_WORD = "(“$", " \t.,;:!?)”"
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


class Ends(NamedTuple):
    """The model's ids before and after what it writes, and the typed characters that have none."""

    before: list[int]
    after: list[int]
    lost: str


class Canvas(NamedTuple):
    """The model's ids `[N, length]`, which are 0 where they are not `known`."""

    ids: np.ndarray
    known: np.ndarray


def masks_of(run: Run) -> tuple[str, ...]:
    """The kinds of prompt that the run takes: "prefix", "gap" or "source"."""
    if run.sampler is None:
        return ()
    return (*(run.metadata.prompts or {}).get("masks", ()), *run.sampler.masks)


def _spells(run: Run, tokens: Sequence[int]) -> bool:
    return bool(len(tokens) and np.isin(tokens, run.constants["vocabulary"]).all())


def edge_of(run: Run) -> int:
    """The count of end-of-text tokens at either end of the run's rows."""
    return int(run.metadata.packing == "wrapped" and _spells(run, [run.tokenizer.end]))


def end_of(run: Run) -> int:
    """The model's id of end-of-text."""
    return int(run.ids(np.array([run.tokenizer.end]))[0])


def _require(run: Run, mask: str) -> None:
    masks, name = masks_of(run), run.metadata.id or "this run"
    if mask in masks:
        return
    if masks and mask == "prefix":
        raise UserError(f"{name} was trained only to fill a gap; give a suffix too")
    if masks:
        raise UserError(f"{name} takes a prompt and no suffix; leave the suffix out")
    if run.method and run.method.pins:
        raise UserError(f"{name} was not trained for prompts; {_REMEDY}")
    raise UserError(f"{run.kind} takes no prompt; use a flow method, and {_REMEDY}")


def _spelt(run: Run, text: str, is_prompt: bool) -> Spelling:
    """A line break is end-of-text, where the run has that token and none for the break."""
    tokenizer = run.tokenizer
    is_parted = _spells(run, [tokenizer.end]) and not _spells(run, tokenizer.encode(["\n"])[0])
    is_parted &= "source" not in masks_of(run)
    lines = [
        run.speller.spell(line, may_add_space=is_prompt or number > 0)
        for number, line in enumerate(text.split("\n") if is_parted else [text])
    ]
    tokens = [token for line in lines for token in [tokenizer.end, *line.tokens]][1:]
    return Spelling(run.ids(np.array(tokens, int)).tolist(), "".join(line.lost for line in lines))


def _is_of_a_word(character: str) -> bool:
    """Whether it is a letter or digit of a script that puts spaces between its words."""
    return character.isalnum() and not unicodedata.name(character, "").startswith(_UNSPACED)


def _ends_a_word(run: Run, prompt: str) -> bool:
    last = prompt[-1:]
    return (
        bool(last) and (_is_of_a_word(last) or last in _AFTER_A_WORD) and run.speller.joins_spaces
    )


def _as_read(run: Run, prompt: str, suffix: str) -> tuple[str, str]:
    """Where a space is part of the next token, it moves from a prompt's end to a suffix's start."""
    prompt, suffix = formats.as_text(prompt, "the prompt"), formats.as_text(suffix, "the suffix")
    if not ((prompt or suffix) and run.speller.joins_spaces):
        return prompt, suffix
    starts_a_word = _is_of_a_word(suffix[:1]) or suffix.startswith(tuple(_BEFORE_A_WORD))
    return prompt.rstrip(" \t"), " " * starts_a_word + suffix


def each_of(texts: Texts, count: int, what: str) -> Sequence[str]:
    """A text for each sample."""
    each = [texts] * count if isinstance(texts, str) else texts
    if not isinstance(each, Sequence) or not all(isinstance(text, str) for text in each):
        raise UserError(f"a {what} is a text, or a list of texts")
    if len(each) != count:
        raise UserError(f"{len(each)} {what}s were given for {count} samples; give one for each")
    return each


def known_ends(run: Run, prompt: str, suffix: str) -> Ends:
    """The ids that a text starts and ends with. Raises a `UserError` if the run takes none."""
    if "source" in masks_of(run) and not suffix:
        if not prompt.strip():
            raise UserError("this run was trained on pairs, so give each source as a prompt")
        source = _spelt(run, formats.as_text(prompt, "the prompt").strip(), True)
        return Ends([*source.tokens, end_of(run)], [], source.lost)
    if prompt or suffix:
        _require(run, "gap" if suffix else "prefix")
    edge, (start, end) = [end_of(run)] if edge_of(run) else [], _as_read(run, prompt, suffix)
    before, after = _spelt(run, start, True), _spelt(run, end, False)
    return Ends(
        before.tokens and edge + before.tokens,
        after.tokens and after.tokens + edge,
        before.lost + after.lost,
    )


def _leaves_room(run: Run, ends: Ends, length: int) -> bool:
    return len(ends.before) + len(ends.after) < length - edge_of(run) * (not ends.after)


def within_a_row(run: Run, ends: Ends) -> Ends:
    """Ends that leave nothing of a row to write are cut to the half row nearest the gap."""
    length, edge, (before, after, _) = run.metadata.length, edge_of(run), ends
    if "source" in masks_of(run) or _leaves_room(run, ends, length):
        return ends
    kept_after = min(len(after), max(length // 2 - len(before), length // 4))
    kept_before = min(len(before), length // 2 - kept_after)
    return ends._replace(
        before=before[:edge] + before[len(before) - kept_before + edge :],
        after=after and after[: kept_after - edge] + after[len(after) - edge :],
    )


def lay_out(run: Run, each: Sequence[Ends], length: int) -> Canvas:
    """Rows `[N, length]`, each with its prompt at the start and its suffix at the end."""
    canvas = Canvas(np.zeros((len(each), length), np.int32), np.zeros((len(each), length), bool))
    for ids, known, ends in zip(*canvas, each, strict=True):
        before, after, _ = ends
        if not _leaves_room(run, ends, length):
            taken = len(before) + len(after)
            more = "" if "source" in masks_of(run) else ", or raise the length (--length)"
            start = run.texts([run.constants["vocabulary"][before or after]])[0].strip()[:40]
            raise UserError(
                f"the prompt {start!r}{' with its suffix' * bool(after)} takes {taken} of a text's "
                f"{length} tokens, which leaves none to write; shorten it{more}"
            )
        for place, given in [
            (slice(len(before)), before),
            (slice(length - len(after), None), after),
        ]:
            ids[place], known[place] = given, True
    return canvas


def is_glued(run: Run, prompt: str, token: int) -> bool:
    """Whether this token, written after the prompt, would run on in the prompt's last word."""
    if "source" in masks_of(run) or not _ends_a_word(run, prompt):
        return False
    return _runs_on(prompt, run.speller.pieces.get(token, "")[:1])


def _runs_on(prompt: str, first: str) -> bool:
    return bool(first.strip()) if prompt[-1].isspace() else first.isalnum() or first == BROKEN


def restored(run: Run, rows: np.ndarray, whole: Sequence[Ends], seen: Sequence[Ends]) -> np.ndarray:
    """Rows of tokens with their whole ends put back. End-of-text pads the shorter ones."""
    vocabulary, texts = run.constants["vocabulary"], []
    for row, own, cut in zip(rows, whole, seen, strict=True):
        middle = row[len(cut.before) : len(row) - len(cut.after)]
        texts.append(np.concatenate([vocabulary[own.before], middle, vocabulary[own.after]]))
    longest, end = max(map(len, texts)), run.tokenizer.end
    return np.stack([np.pad(row, (0, longest - len(row)), constant_values=end) for row in texts])


def written(run: Run, tokens: np.ndarray, prompt: str, suffix: str, ends: Ends) -> str:
    """What the model wrote between a row's prompt and suffix; or the target of a pair."""
    if "source" in masks_of(run):
        return run.texts([tokens[len(ends.before) :]])[0]
    vocabulary = run.constants["vocabulary"]
    head, tail, whole = run.tokenizer.decode(
        [vocabulary[ends.before], vocabulary[ends.after], tokens]
    )
    # The spaces and line breaks between two parts show only when they are decoded together.
    middle = whole.removeprefix(head).removesuffix(tail)
    if prompt[-1:].isspace() and not head[-1:].isspace():
        middle = middle[1:] if middle[:1].isspace() else middle
    elif _ends_a_word(run, prompt) and _runs_on(prompt, middle[:1]):
        middle = f" {middle}"
    if suffix[:1].isspace() and not tail[:1].isspace():
        middle = middle[:-1] if middle[-1:].isspace() else middle
    elif tail[:1] == " " and suffix[:1] != " " and not middle[-1:].isspace():
        middle += " "
    return middle
