"""Mistakes in an experiment file: each is one line that names its setting, before any training."""

import pytest
from conftest import cli
from train_only import pipeline

FILE = """import functools
import flax.linen as nn
import jax.numpy as jnp
import fixedpoint_flow as fpf
from fixedpoint_flow import presets

class Flat(nn.Module):
    width: int = 3
    @nn.compact
    def __call__(self, x, z, s, t, cond):
        return nn.Dense(self.width)(x)

def loss(key, student, teacher, batch, *, weight=1.0):
    return {loss}

def sample(key, model, length, cond, *, num_steps=2):
    return {sample}

def get_config(preset="smoke"):
    flat = fpf.Family("flat", Flat)
    method = fpf.Method(kind="m", loss=loss, sampler=fpf.Sampler(sample))
    mine, first = presets.online(preset), [presets.teacher]
    {before}
    config = presets.experiment(preset, *first, mine=mine)
    {after}
    return config
"""
SOUND = dict(
    loss='weight * jnp.mean(student.two_time(batch["x1"], 0.0, 1.0)), {}',
    sample="fpf.Sample(jnp.zeros((1, length, model.latent_dim)), 1)",
    before="pass",
    after="pass",
)
OWN = 'mine = presets.stage(preset, method, parent="teacher")'
ON_LANGFLOW = "first = [presets.langflow]; "
MISTAKES = {
    "mine.parent cannot be 'langflow'": dict(
        before=ON_LANGFLOW + "mine = presets.elf_star(preset); mine.parent = 'langflow'"
    ),
    "mine.network.width must stay 32": dict(
        before=ON_LANGFLOW + "mine.parent = 'langflow'; mine.network.width = 16"
    ),
    "mine.parent cannot be 'teacher'": dict(before="first = []"),
    "mine.parent must name": dict(before="mine.parent = ''"),
    "mine.kind must be one of": dict(before="mine.kind = 'onlin'"),
    "mine.objective must be flow_map": dict(before="mine.objective = 'cdeq'"),
    "mine.loss.kl_scale is no option": dict(before="mine.loss.kl_scale = 0"),
    "mine.loss.max_evals must be a whole": dict(before="mine.loss.max_evals = 0"),
    "mine.loss.solver must hold": dict(before="mine.loss = dict(solver=fpf.anderson())"),
    "mine.sample.renoise_two_steps must be": dict(before="mine.sample.renoise_two_steps = 1.5"),
    "mine.network.width must be a multiple": dict(before="mine.network.width = 30"),
    "mine.network.size must be one of": dict(before="mine.network.size = 'XL'"),
    "mine.network.layers is not a field of elf": dict(before="mine.network.layers = 2"),
    "two sections named teacher": dict(before="first *= 2"),
    "give a stage that is already built a name": dict(before="first.append(mine)"),
    "a stage has no key step": dict(before="presets.stage(preset, method, step=3)"),
    "must return presets.experiment": dict(after="config = None"),
    "mine.objective must hold": dict(
        before="mine = presets.online(preset, objective=functools.partial(loss))"
    ),
    "is no option of its loss, which takes weight": dict(
        before="mine = presets.online(preset, objective=loss); mine.loss.max_evals = 2"
    ),
    "mine.loss.weight must be finite": dict(before=OWN, after="mine.loss.weight = 1e999"),
    "mine.rounds must divide": dict(before=OWN, after="mine.rounds = 7"),
    "mine.rounds needs a student": dict(
        before=OWN, after="mine.rounds = 2; mine.network.depth = 2"
    ),
    "mine.objective fails at mine.py, line 14: NameError": dict(before=OWN, loss="wieght, {}"),
    "a loss returns": dict(before=OWN, loss="weight"),
    "two_time needs a flow map": dict(before=OWN, loss="teacher.two_time(batch['x1'], 0, 1), {}"),
    "mine.sample fails: ValueError: a sampler returns": dict(before=OWN, sample="key"),
    "the network gives": dict(before="mine = presets.stage(preset, 'online', family=flat)"),
    "not an instance": dict(before="fpf.Family('flat', Flat())"),
    "must be a Sampler": dict(before="fpf.Method(kind='m', loss=loss, sampler=sample)"),
    "*, num_steps": dict(before="fpf.Sampler(loss)"),
}


def written(folder, **parts):
    (folder / "mine.py").write_text(FILE.format(**SOUND | parts))
    return folder / "mine.py"


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_before_any_training(message, tmp_path):
    file, workdir = written(tmp_path, **MISTAKES[message]), tmp_path / "runs"
    assert cli(f"--config={file}", f"--workdir={workdir}").is_refusal(message)
    assert {path.name for path in workdir.glob("*")} <= {"data"}


def test_what_nothing_reads_is_named(tmp_path, caplog):
    experiment = pipeline(str(written(tmp_path, after="mine.muon_rat = 0.1")), tmp_path).experiment
    with pytest.raises(ValueError, match="mine.muon_rat; did you mean muon_rate"):
        experiment.refuse_unknown_keys()
    after = "config.spare = presets.online(preset)"
    pipeline(str(written(tmp_path, after=after)), tmp_path).experiment.refuse_unknown_keys()
    assert "spare is not in stages" in caplog.text


def test_every_student_is_needed_and_a_given_run_needs_no_teacher(tmp_path):
    file = str(written(tmp_path, before="first += [presets.elf_star, presets.offline]"))
    assert pipeline(file, tmp_path).experiment.needed == ["teacher", "elf_star", "offline", "mine"]
    assert pipeline(file, tmp_path, "offline.run=x").experiment.needed == [
        "teacher",
        "offline",
        "mine",
    ]
