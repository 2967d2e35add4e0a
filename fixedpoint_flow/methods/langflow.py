"""LangFlow, the paper's second teacher."""

from ml_collections import ConfigDict

from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.methods import stages
from fixedpoint_flow.methods.base import Method, same_options_as
from fixedpoint_flow.methods.samplers import FLOW_SAMPLER
from fixedpoint_flow.models.langflow import LANGFLOW, LangFlowModel
from fixedpoint_flow.objectives.cross_entropy import cross_entropy_loss
from fixedpoint_flow.objectives.rows import Batch, Loss


@same_options_as(cross_entropy_loss)
def cross_entropy(
    key: Array, student: LangFlowModel, teacher: None, batch: Batch, **options: Tree
) -> Loss:
    """With the model's own noise and times."""
    options = student.flow.loss_options() | options
    return cross_entropy_loss(key, student.classify, student.denoise, batch, **options)


def langflow(preset: str) -> ConfigDict:
    """LangFlow, trained on the text by cross-entropy, with a table that it learns."""
    paper = dict(
        steps=stages.PAPER_STEPS,
        loss=dict(self_cond_share=0.5),
        network=dict(size="B", **stages.sizes(), cond_width=128),
        flow=dict(noise_scale=1.0, times="gumbel", time_loc=4.723, time_scale=0.852),
        sample=dict(num_steps=64, temperature=1.0, warm_start=True, max_evals=1),
    )
    settings = stages.choose(
        preset,
        paper,
        smoke=dict(
            steps=200,
            network=dict(size="XXS", cond_width=16),
            flow=dict(time_loc=2.2),
            sample=dict(num_steps=8),
        ),
        quick=dict(
            steps=1500,
            network=dict(size="XS", cond_width=64, width=64, heads=2),
            flow=dict(time_loc=2.0),
            sample=dict(num_steps=32),
        ),
        gpu=dict(steps=40_000),
    )
    settings["eval_steps"] = (1, 2, 4, settings["sample"]["num_steps"])
    return stages.stage(preset, "langflow", "", "cross_entropy", settings)


LANGFLOW_TEACHER = Method(
    kind="langflow",
    loss=cross_entropy,
    sampler=FLOW_SAMPLER,
    family=LANGFLOW,
    pins=True,
    passes=lambda objective, loss: 3.0 + loss["self_cond_share"],
    stage=langflow,
)
