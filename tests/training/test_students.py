"""What a student starts from, and which weights a run keeps."""

import dataclasses
import json

import chex
import jax
import numpy as np
import pytest
from conftest import STORED_TEACHER
from train_only import pipeline

import fixedpoint_flow as fpf
from fixedpoint_flow.core.schedule import Flow
from fixedpoint_flow.models.base import count_params
from fixedpoint_flow.runs import checkpoints
from fixedpoint_flow.training import building, inputs


def start(stages, name):
    """The untrained student, and the weights that it is given."""
    stage = stages.experiment.stages[name]
    teacher = stages.run(stage.parent)
    run = building.build(stages.experiment, stage, teacher, None, 0)
    return run.model, inputs.first_params(stage, run, teacher, None, None)


def test_a_student_of_its_teachers_size_starts_as_its_teacher(teacher):
    model, given = start(
        pipeline("online:smoke", teacher.parent, "online.network.width=32"), "online"
    )
    chex.assert_trees_all_equal(given, fpf.load_run(teacher).model.params)
    chex.assert_trees_all_equal_shapes(given, model.abstract_params())


def test_a_smaller_student_starts_afresh_in_a_run_of_its_own(teacher, online):
    stages = pipeline("online:smoke", teacher.parent, "online.network.width=16")
    model, given = start(stages, "online")
    assert given == {} and stages.finished("online") is None
    assert (
        count_params(model.abstract_params()) < count_params(fpf.load_run(online).model.params) / 2
    )


def test_a_smaller_elf_keeps_its_mlps_ratio_and_its_decoders_prior(tmp_path):
    experiment = pipeline("online:quick", tmp_path, "online.network.width=48").experiment
    teacher, student = (
        building.abstract(experiment, name, 9)[0].model for name in experiment.order
    )
    assert (student.network.mlp_width, student.network.depth) == (96, 3)
    assert list(teacher.kept_params(student)) == ["unembed_bias"]


def test_a_run_keeps_the_average_of_its_weights(teacher):
    step = json.loads((teacher / "manifest.json").read_text())["step"]
    ema, state = (
        checkpoints.load_weights(teacher / "checkpoints" / str(step) / part, None)
        for part in ("ema", "state")
    )
    kept = fpf.load_run(teacher).model.params
    chex.assert_trees_all_equal(kept, ema)
    gaps = jax.tree.map(lambda a, b: np.abs(a - b).max(), kept, state["params"])
    assert 0 < max(jax.tree.leaves(gaps)) < 0.01


def test_each_kind_and_each_continuation_draws_its_own_rows():
    def seed(name, init=None, *settings):
        experiment = pipeline("online:smoke", "unused", *settings).experiment
        return inputs.seed_of(experiment, experiment.stages[name], init)

    init = fpf.load_run(STORED_TEACHER)
    others = seed("teacher", None, "seed=1"), seed("online"), seed("teacher", init)
    assert len({seed("teacher"), *others}) == 4


@pytest.mark.parametrize("field", ["digest", "network", "flow", "latents"])
def test_all_that_a_teacher_computes_decides_its_students_run(field, tmp_path):
    stages, run = pipeline("online:smoke", tmp_path), fpf.load_run(STORED_TEACHER)
    other = {
        "digest": run.amended(digest="0"),
        "network": dataclasses.replace(run, model=run.model.resized(time_scale=3.0)),
        "flow": dataclasses.replace(run, model=run.model.replace(flow=Flow(warp=True))),
        "latents": run.amended(latents={"kind": "table", "encoder": "other"}),
    }[field]
    folders = [stages._search("online", parent, None).folder() for parent in (run, run, other)]
    assert folders[0] == folders[1] != folders[2]


def test_a_job_samples_a_finished_run_with_its_own_settings(teacher):
    stages = pipeline("teacher:smoke", teacher.parent, "teacher.sample.guidance=2.0")
    run = stages.finished("teacher")
    assert (run.path, run.usual_cond) == (teacher, {"guidance": 2.0})


def test_a_table_decoder_starts_from_the_tokens_frequencies(tmp_path):
    stages = pipeline("teacher:smoke", tmp_path, "teacher.network.decoder=nearest")
    stage, counts = stages.experiment.stages["teacher"], stages.corpus.train_counts[:-1]
    run = stages._in_folder(stages._search("teacher", None, None).planned, tmp_path / "run")
    given = inputs.first_params(stage, run, None, None, stages.corpus)
    np.testing.assert_allclose(np.exp(given["unembed_bias"]), counts / counts.sum(), atol=1e-4)
