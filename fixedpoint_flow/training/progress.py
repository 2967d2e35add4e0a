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

from fixedpoint_flow.config.experiment import Compute
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support import files, notices
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.training import watching
from fixedpoint_flow.training.dashboards import Dashboards

METRICS = "metrics.jsonl"
_log = logging.getLogger(__name__)


def read_metrics(run: Path) -> list[Json]:
    """The complete lines of a run's log."""
    text = (run / METRICS).read_text(encoding="utf-8") if (run / METRICS).is_file() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


@dataclasses.dataclass
class ProgressState:
    """`pending` are the metrics since the last line, and `streak` the latest skipped steps."""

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
        """Counts one step. The first of a process starts the clock, which `look` is outside of."""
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
        """Ends the bar and the dashboards."""
        self._bar.close()
        if self._writes:
            self._dashboards.close()
