"""ELF*: the teacher's fixed point in one call."""

from ml_collections import ConfigDict

from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.methods import stages
from fixedpoint_flow.methods.base import Method, same_options_as
from fixedpoint_flow.methods.samplers import FLOW_SAMPLER
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.objectives.cdeq import cdeq_loss
from fixedpoint_flow.objectives.regression import regression_loss
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.support import options
from fixedpoint_flow.support.options import Json


@same_options_as(cdeq_loss)
def cdeq(key: Array, student: Model, teacher: Model, batch: Batch, **options: Tree) -> Loss:
    """Consistency along the teacher's iterates."""
    options = student.flow.loss_options() | options
    return cdeq_loss(key, student.denoise, teacher.denoise, batch, **options)


@same_options_as(cdeq_loss, regression_loss)
def regression(key: Array, student: Model, teacher: Model, batch: Batch, **options: Tree) -> Loss:
    """Plain regression. It drops the preset's options for CDEQ, so that one flag chooses it."""
    flow = student.flow.loss_options()
    read = {k: v for k, v in options.items() if k in (*flow, "max_evals", "solver", "tol")}
    return regression_loss(key, student.denoise, teacher.denoise, batch, **flow | read)


def _passes(objective: str, loss: Json) -> float:
    return float(loss["max_evals"] + (9 if objective == "cdeq" else 3))


def _unused_options(objective: str, loss: Json, teacher: Model) -> dict[str, str]:
    unread = loss.keys() - options.of(regression_loss).keys() if objective == "regression" else ()
    return dict.fromkeys(sorted(unread), "only the objective cdeq reads it")


def elf_star(preset: str) -> ConfigDict:
    """The teacher's fixed point in one call. `objective` is "cdeq" or "regression"."""
    paper = dict(
        steps=stages.PAPER_STEPS,
        loss=dict(
            max_evals=20, solver="anderson", cold_share=0.25, snap_share=0.1, local_weight=0.2
        ),
        sample=stages.flow_sampling(preset, churn=0.0, warm_start=False),
        eval_steps=(32,),
    )
    settings = stages.choose(
        preset,
        paper,
        smoke=dict(steps=60, loss=dict(max_evals=6)),
        quick=dict(steps=1000, sample=dict(churn=0.05)),
        gpu=dict(steps=10_000),
    )
    return stages.stage(preset, "elf_star", "teacher", "cdeq", settings)


ELF_STAR = Method(
    kind="elf_star",
    loss=cdeq,
    alternatives=(regression,),
    sampler=FLOW_SAMPLER,
    adapt=lambda model: model.with_phase(),
    pins=True,
    passes=_passes,
    teacher_samplers={"cold": {"warm_start": False}},
    stage=elf_star,
    unused_options=_unused_options,
)
