"""What training tells the user: the progress bar and metrics.jsonl."""

import dataclasses
import json
import logging
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
from tqdm import tqdm

from fixedpoint_flow.config.sections import Compute
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support import files, notices
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.training import watching
from fixedpoint_flow.training.dashboards import Dashboards

METRICS = "metrics.jsonl"
_log = logging.getLogger(__name__)


def read_metrics(run: Path) -> list[Json]:
    """Reads a run's metrics.jsonl.

    Args:
      run: the run's folder.

    Returns:
      A dict for each complete line; an empty list if there is no log.
    """
    text = (run / METRICS).read_text(encoding="utf-8") if (run / METRICS).is_file() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


@dataclasses.dataclass
class ProgressState:
    """The progress of a run, which is stored with each checkpoint.

    Attributes:
      step: the number of steps taken.
      pending: the metrics of each finite step since the last line of the log.
      skipped: the number of steps that were skipped for a loss or gradient that was not finite.
      streak: how many of the latest steps in a row were skipped.
      seconds: the time spent on updates.
      watch_seconds: the time spent on validation, samples and writing the log.
      first_loss: the absolute value of the first finite loss.
      last_loss: the absolute value of the latest finite loss.
    """

    step: int = 0
    pending: list[dict[str, float]] = dataclasses.field(default_factory=list)
    skipped: int = 0
    streak: int = 0
    seconds: float = 0.0
    watch_seconds: float = 0.0
    first_loss: float | None = None
    last_loss: float = 0.0


class Progress:
    """Averages each step's metrics into a log line every `compute.log_every` steps.

    Its `state`, stored with a checkpoint, makes the log of a resumed run equal to that of an
    undisturbed one. Only the first process writes.
    """

    def __init__(self, run: Run, steps: int, compute: Compute, tokens: int, state: ProgressState):
        assert run.path
        self._run, self._steps, self._tokens = run.path, steps, tokens
        self.state, self._every, self._overfits = state, compute.log_every, False
        self._writes, self._clock, step = jax.process_index() == 0, math.nan, self.state.step
        if self._writes:
            kept = (line for line in read_metrics(run.path) if line["step"] <= step)
            files.write_text(run.path / METRICS, "".join(json.dumps(line) + "\n" for line in kept))
            self._dashboards = Dashboards(run, step, compute.watch.wandb)
        self._bar = tqdm(
            desc=run.path.name,
            total=steps,
            initial=step,
            disable=not (self._writes and notices.shows_progress()),
            mininterval=0.5 if sys.stderr.isatty() else 15,
            maxinterval=math.inf,
            bar_format="{desc} {percentage:3.0f}%|{bar:15}| {n}/{total}{postfix}, {remaining} left",
        )

    def record(
        self, metrics: dict[str, float], finite: bool, look: Callable[[], Json] = dict
    ) -> None:
        """Counts one step, and writes a line of the log if one is due.

        The first step of a process only starts the clock.

        Args:
          metrics: the step's metrics, with its `loss`.
          finite: False if the step was skipped.
          look: gives further keys for the line. Its time is not counted as training time.
        """
        state, now = self.state, time.perf_counter()
        state.step += 1
        state.skipped += not finite
        state.streak = 0 if finite else state.streak + 1
        state.pending += [metrics] * finite
        if finite:
            state.last_loss = abs(metrics["loss"])
            state.first_loss = state.last_loss if state.first_loss is None else state.first_loss
        if math.isnan(self._clock):
            self._bar.unpause()
        else:
            state.seconds += now - self._clock
        self._clock = now
        if state.step % self._every == 0 or state.step == self._steps:
            self._flush(look())
            self._clock = time.perf_counter()
            state.watch_seconds += self._clock - now
        self._bar.update()

    def _flush(self, seen: Json) -> None:
        state = self.state
        pending, state.pending = state.pending, []
        if not (pending and self._writes):
            return
        means = {k: math.fsum(m[k] for m in pending) / len(pending) for k in sorted(pending[0])}
        line = {"step": state.step, "loss": means["loss"], **means, "skipped": state.skipped}
        line |= seen
        with (self._run / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        speed = self._tokens * (state.step - 1) / max(state.seconds, 1e-9)
        scalars = {name: value for name, value in seen.items() if isinstance(value, float)}
        scalars |= {**means, "tokens_per_second": speed}
        self._dashboards.write(state.step, scalars, seen.get("samples", []))
        if seen and not self._overfits and (sign := watching.overfitting(read_metrics(self._run))):
            self._overfits = True
            _log.warning("warning: %s is %s", self._run.name, sign)
        status = f"loss {means['loss']:.4f}, {speed:,.0f} tokens/s"
        skipped = f", {state.skipped} skipped" if state.skipped else ""
        self._bar.set_postfix_str(status + skipped, refresh=False)

    def close(self) -> None:
        """Closes the progress bar and the dashboards."""
        self._bar.close()
        if self._writes:
            self._dashboards.close()
