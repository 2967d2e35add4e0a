"""ELF*: the teacher's fixed point in one call."""

from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.methods.samplers import FLOW_SAMPLER
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.objectives.cdeq import cdeq_loss
from fixedpoint_flow.objectives.regression import regression_loss
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.support import options
from fixedpoint_flow.support.options import Json, Positive


def cdeq(key: Array, student: Model, teacher: Model, batch: Batch, **options: Tree) -> Loss:
    """Consistency along the teacher's iterates."""
    options = student.flow.loss_options() | options
    return cdeq_loss(key, student.denoise, teacher.denoise, batch, **options)


def regression(
    key: Array,
    student: Model,
    teacher: Model,
    batch: Batch,
    *,
    tol: Positive | None = None,
    **options: Tree,
) -> Loss:
    """Plain regression. It drops the preset's options for CDEQ, so that one flag chooses it."""
    flow = student.flow.loss_options()
    read = {k: v for k, v in options.items() if k in (*flow, "max_evals", "solver")}
    return regression_loss(key, student.denoise, teacher.denoise, batch, tol=tol, **flow | read)


def _passes(objective: str, loss: Json) -> float:
    return float(loss["max_evals"] + (9 if objective == "cdeq" else 3))


def _unused_options(objective: str, loss: Json, teacher: Model) -> dict[str, str]:
    unread = loss.keys() - options.of(regression_loss).keys() if objective == "regression" else ()
    return dict.fromkeys(sorted(unread), "only the objective cdeq reads it")


ELF_STAR = Method(
    kind="elf_star",
    loss=cdeq,
    options_of=cdeq_loss,
    alternatives=(regression,),
    sampler=FLOW_SAMPLER,
    adapt=lambda model: model.with_phase(),
    pins=True,
    passes=_passes,
    teacher_samplers={"cold": {"warm_start": False}},
    recipe="elf_star",
    unused_options=_unused_options,
)
