"""The baselines as stages: their networks, imports, memory and study."""

import collections
import json
import re
import shutil
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from conftest import ROOT, cli
from train_only import pipeline

import fixedpoint_flow as fpf
from fixedpoint_flow.core import chips, pinning, readout
from fixedpoint_flow.data import markov
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.methods.registry import METHODS
from fixedpoint_flow.models.base import count_params
from fixedpoint_flow.models.dit import DIT
from fixedpoint_flow.training import building
from fixedpoint_flow.training.step import TrainStep

FOLDER, KEY = ROOT / "tests" / "reference" / "baselines", jax.random.key(0)
TEACHERS = ("autoregressive", "mdlm", "duo", "flm", "dfm")
STUDENTS = ("sdtt", "dcd", "mdlm_di4c", "duo_di4c", "fmlm", "dfm_psd", "dfm_esd")


def imported(file, kind):
    return fpf.import_checkpoint(FOLDER / f"{file}.safetensors", kind=kind, length=6)


def test_the_full_network_has_the_published_count_of_weights():
    assert count_params(DIT.build({}, {}).abstract_params()) == 169_627_218


def test_the_cache_gives_the_logits_of_a_whole_pass():
    model = imported("teacher", "mdlm").model.resized(causal=True)
    ids, cache = jax.random.randint(KEY, (2, 6), 0, model.size), model.empty_cache(2, 6)
    whole, step = jax.jit(model.classify)(ids, 0.0).logits(), jax.jit(model.next_token)
    for at in range(6):
        logits, cache = step(cache, ids[:, at, None], at)
        np.testing.assert_allclose(logits.logits()[:, 0], whole[:, at], atol=1e-4)


def test_a_prompt_read_in_one_pass_fills_the_cache():
    model = imported("teacher", "mdlm").model.resized(causal=True)
    ids = jax.random.randint(KEY, (2, 6), 0, model.size)
    whole = jax.jit(model.classify)(ids, 0.0).logits()
    logits, cache = jax.jit(model.read_prompt)(ids.at[:, 3:].set(0))
    np.testing.assert_allclose(logits.logits()[:, :3], whole[:, :3], atol=1e-4)
    logits, _ = jax.jit(model.next_token)(cache, ids[:, 3, None], 3)
    np.testing.assert_allclose(logits.logits()[:, 0], whole[:, 3], atol=1e-4)


def test_left_to_right_counts_only_the_passes_from_its_prompt_to_its_end():
    model = imported("teacher", "mdlm").model.resized(causal=True)
    sample = jax.jit(lambda cond: fpf.METHODS["autoregressive"].sampler.sample(KEY, model, 8, cond))
    free = sample(None)
    prompt = pinning.prompt_of(free.x, jnp.arange(8)[None] < 3)
    prompted, ended = sample(prompt), sample(prompt | {pinning.END: free.x[:, 5]})
    np.testing.assert_array_equal(prompted.x, free.x)
    written = 1 + free.x[0, 3:].tolist().index(free.x[0, 5])
    np.testing.assert_array_equal(ended.x[:, : 3 + written], free.x[:, : 3 + written])
    assert [int(own.num_evals[0]) for own in (free, prompted, ended)] == [8, 5, written]


def test_dropout_needs_a_key():
    model, ids = imported("teacher", "mdlm").model, jnp.zeros((1, 6), int)
    run = jax.jit(lambda m, key: m.classify(ids, 0.0, key=key).features)
    plain = run(model, None)
    np.testing.assert_allclose(run(model.resized(dropout=0.0), KEY), plain, atol=1e-6)
    assert jnp.abs(run(model, KEY) - plain).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["duo", "duo_di4c", "fmlm", "dfm_esd"])
def test_a_few_positions_at_a_time_give_the_same_loss(kind, monkeypatch):
    file, read_as = {"duo": ("teacher", kind), "duo_di4c": ("di4c", kind)}.get(
        kind, ("fmlm", "fmlm")
    )
    model, batch = imported(file, read_as).model, {"tokens": jax.random.randint(KEY, (2, 5), 0, 9)}
    options = {"duo": {"progress": jnp.zeros(())}, "duo_di4c": {"latents": 2}}.get(kind, {})
    if kind == "dfm_esd":
        adapted = model.resized(weighted=True, plain_time=True)
        model = adapted.replace(params=jax.jit(adapted.fresh_params)(KEY) | model.params)

    def loss():
        return float(jax.jit(lambda: METHODS[kind].loss(KEY, model, model, batch, **options)[0])())

    whole = loss()
    monkeypatch.setattr(readout, "CHUNK_LOGITS", 4 * model.size)
    assert loss() == pytest.approx(whole, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["duo", "fmlm", "dfm_psd", "dfm_esd"])
def test_the_papers_update_holds_no_row_over_the_whole_vocabulary(kind, tmp_path):
    root = {"fmlm": "flm", "duo": "duo"}.get(kind, "dfm")
    experiment = pipeline(f"{kind}:paper", tmp_path, f"{root}.network.depth=1").experiment
    with chips.assume(chips.Chip("cpu")):
        _, networks = building.abstract(experiment, kind, 50257)
        step = TrainStep(experiment.stages[kind], networks, 1024, devices.make_mesh())
        shapes = set(re.findall(r"\[([\d,]*,50258)\]", str(step.trace().jaxpr)))
    assert shapes and not [shape for shape in shapes if "1024" in shape.split(",")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "file, kind",
    [("teacher", "mdlm"), ("student", "sdtt"), ("teacher", "duo"), ("student", "dcd")]
    + [("di4c", "mdlm_di4c"), ("teacher", "flm"), ("fmlm", "fmlm")],
)
def test_an_imported_run_writes_only_the_texts_ids(file, kind, tmp_path):
    source = f"--checkpoint={FOLDER / file}.safetensors"
    run = cli("--mode=import", source, f"--kind={kind}", f"--run={tmp_path}/a", "--length=6").folder
    lines = cli("--mode=sample", f"--run={run}", "--num_steps=2", "--num_samples=32").out
    tokens = np.array([json.loads(line)["tokens"] for line in lines.splitlines()])
    assert tokens.shape == (32, 6) and 0 < tokens.max() < fpf.load_run(run).model.vocab_size


def test_a_file_of_another_kind_is_refused_with_its_own():
    with pytest.raises(ValueError, match="mdlm or sdtt or duo or dcd or flm, not langflow"):
        imported("teacher", "langflow")
    with pytest.raises(ValueError, match="of kind fmlm, not flm"):
        imported("fmlm", "flm")


@pytest.mark.parametrize("file, kind, chosen", [("teacher", "duo", 1), ("di4c", "mdlm_di4c", 2)])
def test_a_lightning_file_gives_its_ema_or_for_di4c_its_live_weights(
    file, kind, chosen, tmp_path, monkeypatch
):
    torch = pytest.importorskip("torch")
    settings = type("DictConfig", (), {"__module__": "omegaconf"})
    tensors = safetensors.numpy.load_file(FOLDER / f"{file}.safetensors")
    content = {
        "state_dict": {f"backbone._orig_mod.{k}": 2 * torch.tensor(v) for k, v in tensors.items()},
        "ema": {"shadow_params": [torch.tensor(v) for k, v in tensors.items() if "freq" not in k]},
        "hyper_parameters": [settings(), collections.defaultdict(dict)],
        "global_step": 7,
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "omegaconf", types.SimpleNamespace(DictConfig=settings))
        torch.save(content, tmp_path / "a.ckpt")
    run, plain = fpf.import_checkpoint(tmp_path / "a.ckpt", kind=kind), imported(file, kind)
    pairs = zip(*(jax.tree.leaves(r.model.params) for r in (run, plain)), strict=True)
    assert run.metadata.step == 7 and all(np.array_equal(a, chosen * b) for a, b in pairs)


def test_a_student_refuses_a_teacher_of_other_noise(tmp_path):
    job = "--config=baselines:smoke", f"--workdir={tmp_path}"
    assert cli(*job, "--config.sdtt.parent=duo").is_refusal("sdtt is distilled from mdlm")
    assert cli(*job, "--config.online.parent=mdlm").is_refusal("online", "mdlm")


@pytest.mark.draws
@pytest.mark.fingerprints
@pytest.mark.slow
def test_the_study(trained, tmp_path):
    """The students are brief and use Adam, as in `paper`. Other tests train our own methods."""
    for folder in map(trained, ("autoregressive", "mdlm")):
        shutil.copytree(folder, tmp_path / folder.name)
    models = (*TEACHERS, *STUDENTS)
    settings = [f"study.models={models}", "compute.watch.times=0", "eval.match_entropy=False"]
    settings += [f"{name}.eval_steps=(2,)" for name in models if name != "autoregressive"]
    settings += [f"{name}.{key}" for name in STUDENTS for key in ("steps=8", "optimizer=adam")]
    settings += ["dfm.steps=8", "dfm.optimizer=adam"]  # No score of its chain is judged.
    job = "--config=baselines:smoke", f"--workdir={tmp_path}", *(f"--config.{s}" for s in settings)
    study, chain = cli(*job).folder, markov.chain()
    rows = {row["model"]: row for row in json.loads((study / "results.json").read_text())}
    assert all(rows[name]["seconds"] > 0 < rows[name]["train_seconds"] for name in models)
    assert all(rows[name]["gppl"] < rows["unigram"]["gppl"] for name in ("sdtt", "dcd", "fmlm"))
    passes = [round(rows[name]["passes"]) for name in ("autoregressive", "sdtt", "dcd", "fmlm")]
    assert passes == [16, 2, 3, 2] and "sdtt" in (study / "tables/table1.tex").read_text()

    found = {(n, k): v for n, row in rows.items() for k, v in row.items() if "perplexity" in k}
    bounds = {("mdlm", "perplexity_bound"), ("duo", "perplexity_bound")}
    assert set(found) == bounds | {("autoregressive", "perplexity")}
    rate = -(chain.start[:, None] * chain.transitions * np.log(chain.transitions)).sum()
    true = np.exp((15 * rate - chain.start @ np.log(chain.start)) / 16)
    assert all(0.9 * true < value < 2 * true for value in found.values()), (true, found)
    assert rows["autoregressive"]["gppl"] == pytest.approx(rows["data"]["gppl"], rel=0.25)
    with pytest.raises(ValueError, match="give length"):
        fpf.generate(KEY, fpf.load_run(tmp_path / rows["autoregressive"]["run"]), 1, num_steps=4)
