"""`generate`, and what it refuses."""

import dataclasses

import jax
import numpy as np
import pytest
from conftest import ROOT

import fixedpoint_flow as fpf
from fixedpoint_flow.runs.generation import sample_tokens
from fixedpoint_flow.runs.sampler_settings import sampler_settings

KEY = jax.random.key(5)


def imported(kind):
    file = ROOT / "tests" / "reference" / f"{kind}.safetensors"
    return fpf.import_checkpoint(file, kind=kind, length=8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, options",
    [("online", {"renoise": 0.5}), ("teacher", {"churn": 1.0, "random_grid": True})],
)
def test_a_sample_depends_on_the_seed_and_its_number_alone(kind, options):
    many = fpf.generate(KEY, imported(kind), 11, num_steps=4, **options)
    few = fpf.generate(KEY, imported(kind), 5, num_steps=4, batch_size=1, **options)
    np.testing.assert_array_equal(few, many[:5])
    assert len(np.unique(few, axis=0)) > 1


def test_a_solve_in_sampling_stops_at_its_tolerance(teacher):
    options = {"num_steps": 2, "max_evals": 50, "solver": "anderson", "tol": 1e-2}
    _, passes = sample_tokens(KEY, fpf.load_run(teacher), 4, **options)
    assert passes.min() > 3 and passes.max() < 101


def test_two_steps_have_a_default_of_their_own():
    run = imported("online")
    assert [sampler_settings(run, num_steps=n)["renoise"] for n in (1, 2, 4)] == [1, 0.75, 1]
    assert sampler_settings(run, num_steps=np.int64(2), renoise=0)["renoise"] == 0


@pytest.mark.parametrize(
    "kind, name, value",
    [
        ("online", "renoise", 1.5),
        ("online", "guidance", float("nan")),
        ("online", "guidance", np.float32("inf")),
        ("online", "churn", 1.0),
        ("online", "num_steps", 2.5),
        ("online", "length", 0),
        ("online", "batch_size", -1),
        ("teacher", "churn", -1),
        ("teacher", "solver", "newton"),
        ("teacher", "solver", fpf.anderson),
        ("teacher", "warm_start", "no"),
        ("teacher", "temperature", 1.0),
    ],
)
def test_a_bad_option_is_refused_by_name(kind, name, value):
    with pytest.raises(ValueError, match=f"^{name} (must be|does not apply)"):
        fpf.generate(KEY, imported(kind), 2, **{name: value})


def test_a_state_that_is_not_finite_never_passes_for_tokens():
    run = imported("online")
    broken = run.model.replace(params=jax.tree.map(lambda a: a * np.nan, run.model.params))
    with pytest.raises(ValueError, match="not finite"):
        fpf.generate(KEY, dataclasses.replace(run, model=broken), 11, num_steps=4, renoise=0.5)


def test_a_teacher_is_no_flow_map_until_it_has_other_weights():
    model = imported("teacher").model
    x, grid = np.zeros((1, 4, model.latent_dim), np.float32), fpf.time_grid(1)
    with pytest.raises(ValueError, match="needs a flow map"):
        fpf.sample_flow_map(KEY, model.two_time, x, grid, noise_scale=1.0)
    student = model.replace(params=model.params)
    assert jax.eval_shape(student.two_time, x, 0.0, 1.0).shape == x.shape


def test_samples_are_the_tokenizers_tokens_and_not_the_models_ids():
    run = imported("online")
    shifted = dataclasses.replace(run, constants={"vocabulary": 100 + run.constants["vocabulary"]})
    found, ids = (fpf.generate(KEY, r, 11, num_steps=4, renoise=0.5) for r in (shifted, run))
    np.testing.assert_array_equal(found, ids + 100)
    np.testing.assert_array_equal(shifted.ids(found), ids)
