"""Training further on text whose tokens the run has not seen."""

import json

import jax
import numpy as np
import pytest
from conftest import ROOT
from train_only import pipeline

import fixedpoint_flow as fpf
from fixedpoint_flow.spaces.table import extended_table, whitened_table
from fixedpoint_flow.training import given_runs

STORED = ROOT / "tests" / "stored" / "release_1"
RUNS = json.loads((STORED / "runs.json").read_text())


def further(name, folder):
    """The stored runs never saw an end of text, which a file of short lines has."""
    (folder / "a.txt").write_text("ba be\nro ka li\n" * 40)
    changes = f"data.source={folder / 'a.txt'}", f"{name}.init={STORED / RUNS[name]['folder']}"
    kept = (setting for setting in RUNS[name]["settings"] if "source" not in setting)
    return pipeline(f"{name}:smoke", folder, *kept, *changes)


@pytest.mark.parametrize("name", ["teacher", "langflow"])
def test_old_rows_keep_their_values(name, tmp_path):
    old = fpf.load_run(STORED / RUNS[name]["folder"])
    stages = further(name, tmp_path)
    new = given_runs.adopted(old, stages.experiment.stages[name], stages.corpus)
    count = len(old.constants["vocabulary"])
    assert new.constants["vocabulary"].tolist() == [*old.constants["vocabulary"], old.tokenizer.end]
    for before, after in zip(*map(jax.tree.leaves, (old.model, new.model)), strict=True):
        np.testing.assert_array_equal(after[tuple(map(slice, before.shape))], before)
    assert new.model.embed(np.array([count])).std() > 0.1


@pytest.mark.slow
def test_the_new_run_has_the_new_token_and_its_parent_is_as_it_was(tmp_path):
    parent = STORED / RUNS["teacher"]["folder"]
    before = {file: file.read_bytes() for file in parent.rglob("*") if file.is_file()}
    stages = further("teacher", tmp_path).variant(
        teacher={"steps": 150}, compute={"checkpoint_every": 150, "watch": {"times": 0}}
    )
    run, old = stages.run("teacher"), fpf.load_run(parent)
    assert run.manifest["init"]["digest"] == old.manifest["digest"]
    np.testing.assert_array_equal(run.constants["table"][:-1], old.constants["table"])
    assert run.tokenizer.end in fpf.generate(jax.random.key(0), run, 32, num_steps=2)
    assert before == {file: file.read_bytes() for file in parent.rglob("*") if file.is_file()}


def test_a_frozen_teacher_cannot_grow(tmp_path):
    stages = further("teacher", tmp_path)
    given = stages.variant(teacher={"init": "", "run": stages.experiment.stages["teacher"].init})
    with pytest.raises(ValueError, match="training it further as teacher.init"):
        given.check_given_runs()


def test_new_rows_of_a_table_lie_where_its_own_projection_puts_them():
    embeddings = np.random.RandomState(0).normal(size=(500, 12)) * np.arange(1, 13)
    table = whitened_table(embeddings, np.ones(500), 6)
    extended = extended_table(table[:450], embeddings)
    np.testing.assert_array_equal(extended[:450], table[:450])
    assert np.mean(extended[450:] * table[450:], axis=1).min() > 0.98


def test_a_student_goes_on_only_beside_a_teacher_of_its_vocabulary(tmp_path):
    (tmp_path / "a.txt").write_text("ba be\nro ka li\n" * 40)
    init = f"online.init={STORED / RUNS['online']['folder']}"
    settings = "online:smoke", tmp_path, init, f"data.source={tmp_path / 'a.txt'}", "data.length=8"
    with pytest.raises(ValueError, match="on new text as teacher.init"):
        pipeline(*settings).check_given_runs()
    pipeline(*settings, f"teacher.init={STORED / RUNS['teacher']['folder']}").check_given_runs()
