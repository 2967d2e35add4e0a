"""Generating tokens from a run, after any typed prompts."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.methods.base import BY_SCORE
from fixedpoint_flow.runs import records
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.sampler_settings import as_plain
from fixedpoint_flow.runs.writer import Writer, Written, best_of
from fixedpoint_flow.scores import of_task
from fixedpoint_flow.support import options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json, Option, Samples
from fixedpoint_flow.tasks.exam import Questions
from fixedpoint_flow.tasks.prompting import Canvas

Texts = str | Sequence[str]
_MOST_TOKENS, _MOST_DRAWS = 2**27, 8
_REMEDY = "train it with prompts, as experiments/prompted.py does"
_log = logging.getLogger(__name__)


def require_few_enough(num_samples: int, length: int) -> None:
    """Refuses more tokens than one call may hold.

    Args:
      num_samples: the number of texts.
      length: the number of tokens in each.
    """
    if num_samples * length > _MOST_TOKENS:
        raise UserError(
            f"num_samples={num_samples} of length={length} is past the limit of "
            f"{_MOST_TOKENS:,} tokens; write them in parts, with other seeds"
        )


def _for_each_sample(texts: Texts, count: int, what: str) -> Sequence[str]:
    each = [texts] * count if isinstance(texts, str) else texts
    if not isinstance(each, Sequence) or not all(isinstance(text, str) for text in each):
        raise UserError(f"a {what} is a text, or a list of texts")
    if len(each) != count:
        raise UserError(f"{len(each)} {what}s were given for {count} samples; give one for each")
    return each


def _require_mask(run: Run, mask: str) -> None:
    name = run.metadata.id or "this run"
    if not mask or mask in run.masks:
        return
    if run.task.has_targets:
        raise UserError(
            f"{name} cannot follow a {mask} prompt; it takes {', '.join(run.masks) or 'none'}"
        )
    if run.masks and mask == "prefix":
        raise UserError(f"{name} was trained only to fill a gap; give a suffix too")
    if run.masks:
        raise UserError(f"{name} takes a prompt and no suffix or gap; leave the suffix out")
    if run.method and run.method.pins:
        raise UserError(f"{name} was not trained for prompts; {_REMEDY}")
    raise UserError(f"{run.kind} takes no prompt, since its Method does not pin one")


def _after_prompts(
    key: Array, writer: Writer, prompts: Sequence[str], suffixes: Sequence[str], may_cut: bool
) -> Written:
    """Samples texts that fit their prompts and suffixes.

    A text that extends its prompt's last word is drawn again. That is rejection sampling, so it
    keeps the model's distribution over the other texts.
    """
    prompting, length, count = writer.run.prompting, writer.settings["length"], len(prompts)
    for mask in dict.fromkeys(map(prompting.mask_for, prompts, suffixes)):
        _require_mask(writer.run, mask)
    whole = [prompting.ends(*request, length) for request in zip(prompts, suffixes, strict=True)]
    if lost := "".join(dict.fromkeys("".join(ends.lost for ends in whole))):
        _log.warning(
            "the run has no token for any of %r, so it reads its prompts without them", lost[:60]
        )
    seen = list(map(prompting.within_a_row, whole)) if may_cut else whole
    if seen != whole:
        require_few_enough(count, length + max(len(e.before) + len(e.after) for e in whole))
    canvas, size = prompting.lay_out(seen, length), writer.batch_size(length)
    tokens, passes = writer.fill(key, canvas)
    for attempt in range(1, _MOST_DRAWS):
        first = tokens[
            np.arange(count), [min(len(ends.before), length - 1) for ends in seen]
        ].tolist()
        if not len(again := np.flatnonzero(list(map(prompting.is_glued, prompts, first)))):
            break
        # Padding to whole batches reuses the compiled program.
        rows = np.resize(again, min(count, -(-len(again) // size) * size))
        numbers = attempt * options.MOST_SAMPLES + rows
        found, more = writer.fill(key, Canvas(canvas.ids[rows], canvas.known[rows]), numbers)
        tokens[again], passes[again] = found[: len(again)], passes[again] + more[: len(again)]
    return prompting.restored(tokens, whole, seen), passes


class _Request(NamedTuple):
    """The checked arguments of one call. `may_cut` says whether a long prompt may be shortened."""

    writer: Writer
    prompts: Sequence[str]
    suffixes: Sequence[str]
    may_cut: bool

    @classmethod
    def of(cls, run: Run, count: int, prompt: Texts, suffix: Texts, given: Json) -> "_Request":
        size = given.pop("batch_size", None)
        options.check("num_samples", as_plain(count, Option(int)), Samples)
        options.check("batch_size", as_plain(size or 1, Option(int)), Samples)
        writer = Writer(run, size, **given)
        require_few_enough(count, writer.settings["length"])
        texts = _for_each_sample(prompt, count, "prompt"), _for_each_sample(suffix, count, "suffix")
        return cls(writer, *texts, may_cut=given.get("length") is None)

    def records(self, samples: Written) -> list[Json]:
        run, length = self.writer.run, self.writer.settings["length"]
        return records.of_samples(run, samples, self.prompts, self.suffixes, length)

    def _draw(self, key: Array) -> Written:
        writer, prompts, suffixes, _ = self
        run, length = writer.run, writer.settings["length"]
        is_prompted = any(prompts) or any(suffixes) or run.prompting.needs_prompt
        if is_prompted or writer.writes_in_parts(length):
            return _after_prompts(key, *self)
        ids, passes = writer.write(key, np.arange(len(prompts)), length)
        return run.vocabulary.tokens[run.prompting.finished(ids, np.zeros(ids.shape, bool))], passes

    def _scored_draw(self, key: Array) -> tuple[Written, np.ndarray]:
        """Rates samples by the user's first score. Showing it a reference would be a leak."""
        run, samples = self.writer.run, self._draw(key)
        assert run.scores
        sources = [prompt * run.prompting.needs_prompt for prompt in self.prompts]
        texts = [records.answer(run, record) for record in self.records(samples)]
        try:
            found = of_task.call(run.scores, Questions(sources, [[] for _ in texts], []), texts)
        except UserError as error:
            raise UserError(f"{error}; under choose_by=score it gets no references") from error
        name, merit = next(iter(found.items()))
        if not isinstance(merit, np.ndarray):
            raise UserError(
                f"choose_by=score needs a value for each sample, and {name} has just one"
            )
        return samples, merit.astype(float)

    def sample(self, key: Array) -> Written:
        count, choose_by = (self.writer.settings[name] for name in ("best_of", "choose_by"))
        if choose_by == BY_SCORE and count > 1:
            return best_of(key, count, self._scored_draw)
        return self._draw(key)


def sample_tokens(
    key: Array,
    run: Run,
    num_samples: int,
    *,
    prompt: Texts = "",
    suffix: Texts = "",
    **given: object,
) -> Written:
    """Does the work of `generate`, and also counts network passes.

    Args:
      key: a JAX random key.
      run: the run.
      num_samples: N, the number of texts.
      prompt: as for `generate`.
      suffix: as for `generate`.
      **given: the other arguments of `generate`.

    Returns:
      The tokens `[N, L]`, and the passes that each sample took `[N]`, decoding included.
    """
    return _Request.of(run, num_samples, prompt, suffix, given).sample(key)


def generate_texts(
    key: Array,
    run: Run,
    num_samples: int,
    *,
    prompt: Texts = "",
    suffix: Texts = "",
    **given: object,
) -> list[Json]:
    """Writes samples as records of text, which are the lines of `--mode=sample`.

    Args:
      key: a JAX random key.
      run: the run.
      num_samples: the number of texts.
      prompt: as for `generate`.
      suffix: as for `generate`.
      **given: the other arguments of `generate`.

    Returns:
      For each sample, its whole `text`, the network `passes` that it took, and its `tokens`. After
      a prompt it also has that `prompt`, what the model has `written`, and the text of any `gaps`.
    """
    request = _Request.of(run, num_samples, prompt, suffix, given)
    return request.records(request.sample(key))


def generate(
    key: Array,
    run: Run,
    num_samples: int,
    *,
    num_steps: int | None = None,
    guidance: float | None = None,
    prompt: Texts = "",
    suffix: Texts = "",
    **sampler_options: Tree,
) -> np.ndarray:
    """Writes samples as tokens, which `run.texts` turns into text.

    Sample i depends on the key and on i alone. What is not given comes from the run's manifest.
    Without a `length`, a prompt that fills a row makes the rows longer, and end-of-text pads them.

    Args:
      key: a JAX random key.
      run: a run from `load_run` or `import_checkpoint`.
      num_samples: how many rows to write.
      num_steps: the number of sampling steps.
      guidance: ELF's guidance weight. LangFlow and a posterior head take `temperature` instead.
      prompt: text to start with, or the source of a pair; or a list, with one for each sample.
        It may have gaps, marked as `___`.
      suffix: text to end with; or a list, with one for each sample.
      **sampler_options: `length`, `batch_size` for each device, and the options of the run's
        sampler. A flow's are `churn`, `warm_start`, `max_evals`, `solver` and `tol`, as in
        `sample_flow`, and `random_grid`. Flows and flow maps take `renoise`, and `noise_factor`,
        which multiplies their noise. That moves the entropy, as does the `rarity` of an ELF that
        decodes by its table. Every run takes `best_of`, which draws that many samples and keeps the
        one of highest confidence, or with `choose_by="score"` that of the highest `eval.scores`.

    Returns:
      The tokenizer's tokens, `[num_samples, length]`.

    Raises:
      ValueError: for an option that the sampler lacks, a value outside its range, or a prompt
        that the run cannot take.
    """
    given = {"num_steps": num_steps, "guidance": guidance, **sampler_options}
    return sample_tokens(key, run, num_samples, prompt=prompt, suffix=suffix, **given)[0]
