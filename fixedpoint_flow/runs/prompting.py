"""From the prompts that users type to rows with known positions, and back to text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fixedpoint_flow.data import formats
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.runs.run import Run

Texts = str | Sequence[str]
_REMEDY = "train it with prompts, as experiments/prompted.py does"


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
    if run.sampler is None:
        raise UserError(f"{name} needs its own code for a prompt: name its file by --config")
    if masks and mask == "prefix":
        raise UserError(f"{name} was trained only to fill a gap; give a suffix too")
    if masks:
        raise UserError(f"{name} takes a prompt and no suffix; leave the suffix out")
    if run.method and run.method.pins:
        raise UserError(f"{name} was not trained for prompts; {_REMEDY}")
    raise UserError(f"{run.kind} takes no prompt; use a flow method, and {_REMEDY}")


def _tokens(run: Run, text: str) -> list[int]:
    """A line break is end-of-text, where the run has that token and none for the break."""
    tokenizer = run.tokenizer
    is_parted = _spells(run, [tokenizer.end]) and not _spells(run, tokenizer.encode(["\n"])[0])
    is_parted &= "source" not in masks_of(run)
    lines = tokenizer.encode(text.split("\n") if is_parted else [text])
    if any(tokenizer.unknown in line for line in lines):
        raise UserError(f"{text[:60]!r} has a word that the run's tokenizer lacks; use other words")
    return [token for line in lines for token in [tokenizer.end, *line]][1:]


def _ids(run: Run, text: str, is_prompt: bool) -> np.ndarray:
    """Most tokenizers join a space to the word after it, and a small vocabulary has no others.

    So a prompt that cannot be spelt is read without a space after it, then with one before it.
    """
    text = formats.as_text(text, "the prompt" if is_prompt else "the suffix")
    ways = (
        [text, text.rstrip(" "), f" {text.rstrip(' ')}"] if is_prompt and text.strip() else [text]
    )
    for way in ways:
        if _spells(run, tokens := _tokens(run, way)):
            break
    try:
        return run.ids(np.array(tokens, int))
    except UserError as error:
        hint = "" if is_prompt or text[:1].isspace() else ", or start with a space"
        raise UserError(f"in {text[:60]!r}, {error}; use other words{hint}") from error


def each_of(texts: Texts, count: int, what: str) -> Sequence[str]:
    """A text for each sample."""
    each = [texts] * count if isinstance(texts, str) else texts
    if not isinstance(each, Sequence) or not all(isinstance(text, str) for text in each):
        raise UserError(f"a {what} is a text, or a list of texts")
    if len(each) != count:
        raise UserError(f"{len(each)} {what}s were given for {count} samples; give one for each")
    return each


def _known_ends(run: Run, prompt: str, suffix: str) -> tuple[np.ndarray, np.ndarray]:
    is_pair = "source" in masks_of(run)
    if is_pair and not suffix:
        if not prompt.strip():
            raise UserError("this run was trained on pairs, so give each source as a prompt")
        return np.append(_ids(run, prompt.strip(), True), end_of(run)), np.zeros(0, int)
    if prompt or suffix:
        _require(run, "gap" if suffix else "prefix")
    edge = np.array([end_of(run)] if edge_of(run) else [], int)
    before, after = _ids(run, prompt, True), _ids(run, suffix, False)
    return (
        np.concatenate([edge, before]) if len(before) else before,
        np.concatenate([after, edge]) if len(after) else after,
    )


def lay_out(run: Run, prompts: Sequence[str], suffixes: Sequence[str], length: int) -> Canvas:
    """Each prompt at the start of a row, and each suffix at its end."""
    canvas = Canvas(
        np.zeros((len(prompts), length), np.int32), np.zeros((len(prompts), length), bool)
    )
    pairs = list(zip(prompts, suffixes, strict=True))
    ends = {pair: _known_ends(run, *pair) for pair in dict.fromkeys(pairs)}
    for ids, known, pair in zip(*canvas, pairs, strict=True):
        before, after = ends[pair]
        if (taken := len(before) + len(after)) >= length - edge_of(run) * (not len(after)):
            more = "" if "source" in masks_of(run) else ", or raise the length (--length)"
            raise UserError(
                f"the prompt{' with its suffix' * bool(len(after))} takes {taken} of a text's "
                f"{length} tokens, which leaves none to write; shorten it{more}"
            )
        for place, given in [
            (slice(len(before)), before),
            (slice(length - len(after), None), after),
        ]:
            ids[place], known[place] = given, True
    return canvas


def written(run: Run, tokens: np.ndarray, prompt: str, suffix: str) -> str:
    """What the model wrote between a row's prompt and suffix; or the target of a pair."""
    before, after = map(len, _known_ends(run, prompt, suffix))
    if "source" in masks_of(run):
        return run.texts([tokens[before:]])[0]
    head, tail, whole = run.tokenizer.decode(
        [tokens[:before], tokens[len(tokens) - after :], tokens]
    )
    # The spaces and line breaks between two parts show only when they are decoded together.
    middle = whole.removeprefix(head).removesuffix(tail)
    if prompt[-1:].isspace() and not head[-1:].isspace():
        middle = middle[1:] if middle[:1].isspace() else middle
    if suffix[:1].isspace() and not tail[:1].isspace():
        middle = middle[:-1] if middle[-1:].isspace() else middle
    return middle
