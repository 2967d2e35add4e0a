"""ELF, the paper's teacher: a self-conditioned flow model."""

from ml_collections import ConfigDict

from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.methods import stages
from fixedpoint_flow.methods.base import Method, same_options_as
from fixedpoint_flow.methods.samplers import FLOW_SAMPLER
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.models.elf import ELF, PosteriorModel
from fixedpoint_flow.objectives.cross_entropy import cross_entropy_loss
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.objectives.self_conditioned import self_conditioned_loss
from fixedpoint_flow.support.options import Json


def _conditioned(loss: Json) -> float:
    """The share of a posterior head's rows that get an estimate of their own."""
    return 0.5 if loss.get("plain") else float(loss.get("self_cond_share", 0.5))


@same_options_as(self_conditioned_loss)
def self_conditioned(
    key: Array, student: Model, teacher: None, batch: Batch, **options: Tree
) -> Loss:
    """With the model's own noise, times and guidance. A posterior head learns by cross-entropy."""
    if isinstance(student, PosteriorModel):
        flow: Json = {k: options.get(k, usual) for k, usual in student.flow.loss_options().items()}
        flow |= {"guidance": None, "self_cond_share": _conditioned(options)}
        listed, places = student.among(key, batch["tokens"])
        rows = {**batch, "tokens": places}
        return cross_entropy_loss(key, listed.classify, student.denoise, rows, **flow)
    return self_conditioned_loss(
        key, student.denoise, batch, **student.flow.loss_options() | options
    )


def _passes(objective: str, loss: Json) -> float:
    return 6.0 if loss["plain"] else 3.0 + 2 * loss["self_cond_share"]


def _unused_options(objective: str, loss: Json, model: Model) -> dict[str, str]:
    return {"self_cond_share": "loss.plain is set"} if loss["plain"] else {}


def teacher(preset: str) -> ConfigDict:
    """ELF, trained on the text."""
    paper = dict(
        steps=stages.PAPER_STEPS,
        loss=dict(self_cond_share=0.5, plain=False),
        network=stages.elf_network(preset),
        **stages.latent_space(preset),
        sample=stages.flow_sampling(preset, churn=1.5, warm_start=True),
        eval_steps=(1, 2, 4, 32),
    )
    settings = stages.choose(
        preset,
        paper,
        smoke=dict(steps=500, sample=dict(churn=0.0)),
        quick=dict(steps=3200, sample=dict(churn=0.05)),
        gpu=dict(steps=40_000),
    )
    return stages.stage(preset, "teacher", "", "self_conditioned", settings)


TEACHER = Method(
    kind="teacher",
    loss=self_conditioned,
    sampler=FLOW_SAMPLER,
    family=ELF,
    pins=True,
    passes=_passes,
    listed_passes=lambda loss: (_conditioned(loss), 3.0),
    stage=teacher,
    unused_options=_unused_options,
)
