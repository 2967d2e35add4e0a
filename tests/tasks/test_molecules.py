"""Molecules: their spelling, their scores, and the experiment."""

import json

import pytest
from conftest import cli

from fixedpoint_flow.data import sources
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.tasks.molecules import TOKENIZER, Molecules, molecule_scores, property_distance

pytest.importorskip("rdkit")
REAL = ["CCO", "c1ccccc1", "CC(=O)N", "C1CC1F"]
READING = Reading(tokenizer=TOKENIZER, column="smiles", **Molecules.reading_options())


def scores(samples):
    return molecule_scores([""] * len(samples), samples, [REAL] * len(samples))


def test_an_open_ring_a_fifth_bond_and_an_empty_text_are_invalid():
    found = scores(["OCC", "C1CC", "C(C)(C)(C)(C)C", ""])
    assert found["valid"] == [True, False, False, False]


def test_the_real_molecules_score_best_in_any_spelling():
    found = scores(["OCC", "C1=CC=CC=C1", "NC(C)=O", "FC1CC1"])
    assert (found["faithful"], found["property_distance"]) == (100, 0)
    assert scores([*REAL, *["C("] * 4])["faithful"] == 50 and scores(["C("])["faithful"] == 0


def test_the_distance_is_the_mean_gap_between_cumulative_distributions():
    """Two alkanes differ in atoms, weight and logP, and both have no ring and no polar area."""
    assert property_distance(["C"], ["CC"]) == pytest.approx(3 / 5)
    assert property_distance(["C", "CC"], ["CC"]) == pytest.approx(3 / 10)


def test_one_easy_molecule_loses_to_a_model_that_is_half_valid():
    assert scores(["C"] * 8)["faithful"] < scores([*REAL, *["C("] * 4])["faithful"]


@pytest.mark.parametrize(
    "name, content",
    [("a.txt", "OCC\r\n\r\n C1=CC=CC=C1 \r\n"), ("a.csv", "id,smiles\n1,OCC\n\n2,C1=CC=CC=C1\n")],
)
def test_a_file_is_read_in_canonical_smiles(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode("utf-8-sig"))
    found = sources.resolve(str(tmp_path / name), READING).documents()
    assert list(found) == [("CCO", True), ("c1ccccc1", True)]


def test_an_invalid_molecule_in_a_file_is_named(tmp_path):
    (tmp_path / "a.txt").write_text("CCO\nC1CC\n")
    with pytest.raises(UserError, match="example 2 .*'C1CC'"):
        list(sources.resolve(str(tmp_path / "a.txt"), READING).documents())


def test_a_distance_cannot_rank(tmp_path):
    job = "--config=qm9:smoke", f"--workdir={tmp_path}", "--config.eval.rank_by=property_distance"
    assert cli(*job).is_refusal("lower is better")


@pytest.mark.slow
def test_token_matching_writes_more_valid_molecules_in_two_passes_than_its_teacher(tmp_path):
    stages = "--config.stages=('teacher','token_matching')", "--config.compute.watch.times=0"
    steps = "--config.teacher.eval_steps=(2,)", "--config.token_matching.eval_steps=(2,)"
    folder = cli("--config=qm9:smoke", f"--workdir={tmp_path}", *stages, *steps).folder
    data, teacher, student = json.loads((folder / "results.json").read_text())
    assert data["valid"] == 100 and data["property_distance"] < student["property_distance"]
    assert student["passes"] == 2 and student["valid"] > teacher["valid"]
    assert 0 < student["unique"] <= 100 and 0 <= student["novel"] <= 100
