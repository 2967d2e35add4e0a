"""Where a run's log goes besides metrics.jsonl: TensorBoard, and Weights & Biases if asked."""

import importlib.util
import secrets
import textwrap

from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError, brief
from fixedpoint_flow.support.options import Json


def require_wandb(project: str) -> None:
    """Checks that the Weights & Biases library is installed, if a project is named.

    Args:
      project: the setting `compute.watch.wandb`.

    Raises:
      UserError: if the library is needed and missing.
    """
    if project and importlib.util.find_spec("wandb") is None:
        raise UserError("compute.watch.wandb needs the extra: pip install '.[wandb]'")


def _wandb_id(run: Run, step: int) -> str:
    """Returns the run's W&B id, which is kept on resuming and is new when training restarts."""
    assert run.path
    file = run.path / "wandb" / "id"
    if step == 0:
        files.write_text(file, f"{run.metadata.id}-{secrets.token_hex(4)}")
    return file.read_text(encoding="utf-8") if file.is_file() else run.metadata.id


class Dashboards:
    """The TensorBoard and W&B logs of a run that starts or resumes after `step` updates."""

    def __init__(self, run: Run, step: int, project: str = ""):
        assert run.path
        self._wandb = None
        if project:
            import wandb

            known, quiet = run.metadata, wandb.Settings(silent=True, console="off")
            names: Json = dict(project=project, name=known.id, job_type=known.name)
            names["id"] = _wandb_id(run, step)
            try:
                self._wandb = wandb.init(
                    **names, config=known.config, dir=run.path, resume="allow", settings=quiet
                )
            except wandb.Error as error:
                raise UserError(f"compute.watch.wandb cannot start: {brief(error)}") from error
        import tensorboardX  # It imports PyTorch where that is installed, which takes seconds.

        self._events = tensorboardX.SummaryWriter(str(run.path / "events"), purge_step=step + 1)

    def write(self, step: int, scalars: dict[str, float], samples: list[str]) -> None:
        """Sends one line of the log to each dashboard.

        Args:
          step: the number of updates made.
          scalars: the metrics, by name.
          samples: the texts to show.
        """
        for name, value in scalars.items():
            self._events.add_scalar(name, value, step)
        for number, text in enumerate(samples):
            # TensorBoard reads Markdown, in which indented lines stay as they are.
            self._events.add_text(f"samples/{number}", textwrap.indent(text, "    "), step)
        if self._wandb:
            import wandb

            rows = [[text] for text in samples]
            table = {"samples": wandb.Table(["text"], rows)} if samples else {}
            self._wandb.log({**scalars, **table}, step=step)

    def close(self) -> None:
        """Flushes and closes the dashboards."""
        self._events.close()
        if self._wandb:
            self._wandb.finish()
