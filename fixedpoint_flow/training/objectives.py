"""The losses in the one form that the loop calls.

An objective is `objective(key, student, teacher, batch, **stage.loss) -> (loss, metrics)`, where
the two models have their weights bound and `teacher` is None for a stage without a parent.
"""

from collections.abc import Callable, Mapping
from typing import Any

from fixedpoint_flow.core.solvers import SOLVERS
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.objectives.cdeq import cdeq_loss
from fixedpoint_flow.objectives.cross_entropy import cross_entropy_loss
from fixedpoint_flow.objectives.decoder import decoder_loss
from fixedpoint_flow.objectives.flow_map import flow_map_loss
from fixedpoint_flow.objectives.regression import regression_loss
from fixedpoint_flow.objectives.self_conditioned import self_conditioned_loss

Objective = Callable[..., rows.Loss]


def _options(student: Any, options: dict[str, Any]) -> dict[str, Any]:
    solver = {"solver": SOLVERS[options["solver"]]} if "solver" in options else {}
    return {**student.flow.loss_options(), **options, **solver}


def _self_conditioned(key: Array, student: Any, teacher: Any, batch: Any, **options: Any) -> Any:
    return self_conditioned_loss(key, student.denoise, batch, **_options(student, options))


def _cross_entropy(key: Array, student: Any, teacher: Any, batch: Any, **options: Any) -> Any:
    options = _options(student, options)
    return cross_entropy_loss(key, student.classify, student.denoise, batch, **options)


def _cdeq(key: Array, student: Any, teacher: Any, batch: Any, **options: Any) -> Any:
    return cdeq_loss(key, student.denoise, teacher.denoise, batch, **_options(student, options))


def _regression(key: Array, student: Any, teacher: Any, batch: Any, **options: Any) -> Any:
    options = _options(student, {name: options[name] for name in ("max_evals", "solver")})
    return regression_loss(key, student.denoise, teacher.denoise, batch, **options)


def _flow_map(key: Array, student: Any, teacher: Any, batch: Any, **options: Any) -> Any:
    options = _options(student, options)
    return flow_map_loss(key, student.two_time, teacher.denoise, batch, **options)


OBJECTIVES: dict[str, Objective] = {
    "self_conditioned": _self_conditioned,
    "cross_entropy": _cross_entropy,
    "cdeq": _cdeq,
    "regression": _regression,
    "flow_map": _flow_map,
}


def stage_objective(stage: Mapping[str, Any]) -> Objective:
    """The stage's whole loss: its objective on some rows, and the decoder's loss on the others."""
    main = stage["objective"] if callable(stage["objective"]) else OBJECTIVES[stage["objective"]]

    def objective(keys: Array, student: Any, teacher: Any, batch: rows.Batch) -> rows.Loss:
        share = stage["decoder_share"] * student.decoder_passes
        decoded, others = rows.split_rows(batch, rows.count_rows(share, len(batch["x1"])))
        loss, metrics = main(keys[0], student, teacher, others, **stage["loss"])
        if not share:
            return loss, metrics
        options = {"noise_scale": stage["decoder_noise"], "guidance": student.flow.guidance}
        decoding, more = decoder_loss(keys[1], student.readout, decoded, **options)
        return (1 - share) * loss + share * decoding, {**metrics, **more}

    return objective
