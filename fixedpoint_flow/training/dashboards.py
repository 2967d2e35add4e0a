"""Where a run's log goes besides metrics.jsonl: TensorBoard, and Weights & Biases if asked."""

import importlib.util
import secrets
import textwrap

import tensorboardX

from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError, brief
from fixedpoint_flow.support.options import Json


def require_wandb(project: str) -> None:
    """Refuses a project where the library is missing."""
    if project and importlib.util.find_spec("wandb") is None:
        raise UserError("compute.watch.wandb needs the extra: pip install '.[wandb]'")


def _wandb_id(run: Run, step: int) -> str:
    """A run that resumes keeps its id. One that is trained again gets a new one."""
    assert run.path
    file = run.path / "wandb" / "id"
    if step == 0:
        files.write_text(file, f"{run.metadata.id}-{secrets.token_hex(4)}")
    return file.read_text(encoding="utf-8") if file.is_file() else run.metadata.id


class Dashboards:
    """Those of a run that starts or resumes after `step` updates."""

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
        self._events = tensorboardX.SummaryWriter(str(run.path / "events"), purge_step=step + 1)

    def write(self, step: int, scalars: dict[str, float], samples: list[str]) -> None:
        """One line of the log."""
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
        """Writes out what is waiting."""
        self._events.close()
        if self._wandb:
            self._wandb.finish()
