"""An edit to any code gives a new result. A docstring or an upgrade trains nothing."""

import json
import shutil
import sys

import jax
import jax.numpy as jnp
import pytest
from conftest import ROOT, cli, finish, spawn

import fixedpoint_flow as fpf
from fixedpoint_flow.runs import fingerprints, manifest

pytestmark = pytest.mark.fingerprints

EXPERIMENT = '''
import flax.linen as nn
import jax
import jax.numpy as jnp
import my_helper

import fixedpoint_flow as fpf
from fixedpoint_flow import presets


class Unigram(nn.Module):
    vocab_size: int

    @nn.compact
    def __call__(self, ids, t):
        bias = self.param("bias", nn.initializers.zeros, (self.vocab_size,))
        return jnp.broadcast_to(bias, (*ids.shape, self.vocab_size))


def loss(key, student, teacher, batch):
    """Cross-entropy."""
    logits = jax.nn.log_softmax(my_helper.SHARPNESS * student.logits(batch["tokens"], 0.0))
    return -jnp.take_along_axis(logits, batch["tokens"][..., None], -1).mean(), {}


def draw(key, model, length, cond, *, num_steps=1):
    logits = model.logits(jnp.zeros((1, length), int), 0.0)
    return fpf.Sample(my_helper.chosen(jax.random.categorical(key, logits)), 1)


def get_config(preset="smoke"):
    family = fpf.Family("unigram", Unigram, fpf.TokenModel)
    method = fpf.Method(kind="mine", loss=loss, sampler=fpf.Sampler(draw), family=family)
    mine = presets.stage(preset, method, steps=4, eval_steps=(1,))
    config = presets.experiment(preset, mine=mine)
    config.compute.watch.times = 0
    return config
'''
HELPER = "SHARPNESS = 1.0\n\n\ndef chosen(ids):\n    return ids\n"


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Trains the user's experiment as a new process would, which imports its helper afresh."""
    (tmp_path / "mine.py").write_text(EXPERIMENT)
    (tmp_path / "my_helper.py").write_text(HELPER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(**overrides):
        sys.modules.pop("my_helper", None)
        return fpf.train(tmp_path / "mine.py", overrides, workdir=tmp_path / "runs").path

    yield run
    sys.modules.pop("my_helper", None)


@pytest.mark.slow
def test_an_edit_to_an_imported_file_gives_a_new_run_and_undoing_it_the_old(train, tmp_path):
    first = train()
    edit(tmp_path / "my_helper.py", "1.0", "1.0001")
    second = train()
    edit(tmp_path / "my_helper.py", "1.0001", "1.0")
    assert first != second and train() == first


@pytest.mark.slow
def test_a_docstring_trains_nothing(train, tmp_path):
    first = train()
    edit(tmp_path / "mine.py", "Cross-entropy.", "The mean cross-entropy.")
    assert train() == first and len(list(first.parent.glob("mine-*"))) == 1


@pytest.mark.slow
def test_an_upgrade_trains_nothing_and_a_later_edit_is_noticed(train, tmp_path, monkeypatch):
    first = train()
    stored = json.loads((first / "fingerprint.json").read_text())
    older = stored | {"program": "other", "versions": manifest.versions() | {"jax": "0.1"}}
    (first / "fingerprint.json").write_text(json.dumps(older))
    assert train() == first
    edit(tmp_path / "my_helper.py", "1.0", "2.0")
    assert train() != first


@pytest.mark.slow
def test_a_comparison_tells_edits_from_seeds_and_samples_by_todays_helper(train, tmp_path):
    def compared():
        sys.modules.pop("my_helper", None)
        flags = f"--workdir={tmp_path / 'runs'}", f"--config={tmp_path / 'mine.py'}"
        folder = cli("--mode=compare", *flags, "--num_samples=8").folder
        return json.loads((folder / "results.json").read_text())[4:]

    train(seed=0), train(seed=1)
    edit(tmp_path / "my_helper.py", "1.0", "3.0")
    train(seed=2)
    before = compared()
    assert sorted(row["seeds"] for row in before) == [1, 2] and before[0]["distinct"] > 2
    edit(tmp_path / "my_helper.py", "return ids", "return ids % 2")
    assert [row["distinct"] for row in compared()] == [2, 2]


@pytest.mark.slow
def test_an_edit_to_a_callback_gives_a_new_run(train, tmp_path):
    called = "jax.pure_callback(my_helper.sharpness, jnp.ones(()))"
    edit(tmp_path / "mine.py", "my_helper.SHARPNESS", called)
    with (tmp_path / "my_helper.py").open("a") as file:
        file.write("def sharpness():\n    return __import__('numpy').float32(SHARPNESS)\n")
    first = train()
    edit(tmp_path / "my_helper.py", "1.0", "2.0")
    assert train() != first


@pytest.mark.slow
def test_a_card_drops_the_scores_of_a_sampler_that_has_been_edited(train, tmp_path):
    def card(name):
        config = f"--config={tmp_path / 'mine.py'}"
        shared = cli("--mode=share", f"--run={run}", f"--output={tmp_path / name}", config).folder
        return (shared / "README.md").read_text()

    edit(tmp_path / "mine.py", "num_steps=1)", "num_steps=1, gain=1.0)")
    edit(tmp_path / "mine.py", "(key, logits)", "(key, gain * logits)")
    cli("--mode=evaluate", f"--run={(run := train())}", "--trust_code", "--num_samples=8")
    assert "| mine |" in card("before")
    edit(tmp_path / "mine.py", "gain * logits", "gain * logits * 9")
    assert "| mine |" not in card("after")


@pytest.mark.slow
def test_a_run_keeps_its_files_and_runs_them_only_when_trusted(train, tmp_path):
    mark = tmp_path / "ran"
    edit(tmp_path / "my_helper.py", "SHARPNESS =", f"open({str(mark)!r}, 'w').close()\nSHARPNESS =")
    job = "--mode=sample", f"--run={train()}"
    expected = cli(*job, f"--config={tmp_path / 'mine.py'}").out
    for file in (mark, tmp_path / "mine.py", tmp_path / "my_helper.py"):
        file.unlink()
    assert cli(*job).is_refusal("mine.py", "--trust_code") and not mark.exists()
    assert cli(*job, "--trust_code").out == expected != "" and mark.exists()


@pytest.mark.slow
def test_an_edit_to_one_of_our_losses_gives_a_new_run(tmp_path):
    ignored = shutil.ignore_patterns("pretrained")
    for name in ("fixedpoint_flow", "experiments"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=ignored)
    settings = (
        "mdlm.steps=2",
        "mdlm.network.depth=1",
        "mdlm.optimizer=adam",
        "compute.watch.times=0",
    )

    def train():
        arguments = "mdlm:smoke", tmp_path / "runs", *settings
        program = [ROOT / "tests/train_only.py"]
        return finish(spawn(*arguments, program=program, PYTHONPATH=str(tmp_path))).folder

    first, file = train(), tmp_path / "fixedpoint_flow/methods/mdlm.py"
    edit(file, "with dropout.", "with dropout in the network.")
    edit(file, "MDLM = Method(", "UNREAD = 1\nMDLM = Method(")
    assert train() == first
    edit(file, "return mdlm_loss(key, classify,", "return mdlm_loss(dropout_key, classify,")
    assert train() != first


def test_a_programs_hash_follows_its_operations_and_constants_alone():
    def hashed(function):
        return fingerprints.of_program(jax.jit(function).trace(jnp.ones(3)))

    def looped(body):
        return hashed(lambda x: jax.lax.fori_loop(0, 2, lambda i, y: body(y), x))

    def twice(value):
        return 2 * value

    assert looped(jax.jit(twice)) == looped(jax.jit(lambda x: 2 * x))
    tables = jnp.arange(3.0), jnp.ones(3)
    bodies = [twice, lambda x: 3 * x, lambda x: 2 + x, *(lambda x, t=t: t * x for t in tables)]
    bodies += [jnp.cumsum, lambda x: jax.lax.cumsum(x, reverse=True)]
    assert len(set(map(looped, bodies))) == len(bodies)


def test_a_sources_hash_ignores_docstrings_comments_and_layout():
    plain = fingerprints.of_source("def f(x):\n    return x[1:]\n")
    assert plain == fingerprints.of_source(
        '"""A."""\ndef f(x):\n  """B."""\n  return (x[1:])  # C\n'
    )
    assert plain != fingerprints.of_source("def f(x):\n    return x[:1]\n")
