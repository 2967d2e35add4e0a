"""Importing and exporting the authors' checkpoints."""

import argparse
import collections
import json
import shutil

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy
from conftest import ROOT, STORED_TEACHER, cli
from train_only import train

import fixedpoint_flow as fpf

FOLDER = ROOT / "tests" / "reference"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def import_run(file, kind, run, *flags):
    return cli("--mode=import", f"--checkpoint={file}", f"--kind={kind}", f"--run={run}", *flags)


def refused(file, kind, tmp_path, *words):
    before = set(tmp_path.iterdir())
    outcome = import_run(file, kind, tmp_path / "run")
    return outcome.is_refusal(*words) and set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("kind", ["teacher", "elf_star", "offline", "online"])
def test_a_checkpoint_gives_its_ema_weights_and_exports_them_again(kind, torch, tmp_path):
    run = import_run(FOLDER / f"{kind}.ckpt", kind, tmp_path / "run").folder
    ema = fpf.import_checkpoint(FOLDER / f"{kind}.safetensors", kind=kind)
    chex.assert_trees_all_equal(fpf.load_run(run).model.params, ema.model.params)
    file = cli("--mode=export", f"--run={run}", f"--output={tmp_path / 'out.ckpt'}").folder
    exported = torch.load(file, weights_only=True)["ema"]["shadow"]
    official = safetensors.numpy.load_file(FOLDER / f"{kind}.safetensors")
    chex.assert_trees_all_equal({k: v.numpy() for k, v in exported.items()}, official)


def test_export_then_import_gives_the_same_bits_and_text(online, torch, tmp_path):
    file = cli("--mode=export", f"--run={online}", f"--output={tmp_path / 'a.ckpt'}").folder
    runs = fpf.load_run(online), fpf.import_checkpoint(file, kind="online")
    chex.assert_trees_all_equal(*(run.model.params for run in runs))
    first, second = (run.texts(fpf.generate(jax.random.key(0), run, 32)) for run in runs)
    assert first == second and runs[1].task.name == "windows"
    assert refused(file, "teacher", tmp_path, "of kind online")
    assert cli("--mode=export", f"--run={online}", f"--output={file}").is_refusal("exists")


@pytest.mark.parametrize(
    "source, kind", [("offline.safetensors", "offline"), ("langflow", "langflow")]
)
def test_an_imported_run_samples(source, kind, tmp_path):
    run = import_run(FOLDER / source, kind, tmp_path / "run", "--length=8").folder
    outcome = cli("--mode=sample", f"--run={run}", "--num_steps=2", "--num_samples=3")
    assert [len(json.loads(line)["tokens"]) for line in outcome.out.splitlines()] == [8] * 3


@pytest.mark.slow
def test_an_imported_teacher_is_distilled_like_ours(teacher, online, torch, tmp_path):
    file = cli("--mode=export", f"--run={teacher}", f"--output={tmp_path / 'a.ckpt'}").folder
    run = import_run(file, "teacher", tmp_path / "run").folder
    student = train("online:smoke", tmp_path, f"teacher.run={run}", "compute.watch.times=0")
    assert student.manifest["digest"] == fpf.load_run(online).manifest["digest"]


@pytest.mark.parametrize(
    "name, value, word",
    [
        ("blocks.1.norm2.weight", None, "missing"),
        ("blocks.0.extra.weight", np.zeros(3, np.float32), "surplus"),
        ("blocks.1.attn.qkv.bias", np.zeros(3, np.float32), "has shape"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(name, value, word, tmp_path):
    tensors = safetensors.numpy.load_file(FOLDER / "teacher.safetensors") | {name: value}
    tensors = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    safetensors.numpy.save_file(tensors, tmp_path / "a.safetensors")
    assert refused(tmp_path / "a.safetensors", "teacher", tmp_path, name, word)


@pytest.mark.parametrize("name", ["teacher.ckpt", "teacher.safetensors"])
def test_a_truncated_file_is_refused(name, torch, tmp_path):
    (tmp_path / name).write_bytes((FOLDER / name).read_bytes()[:20_000])
    assert refused(tmp_path / name, "teacher", tmp_path, "truncated")


def test_a_file_with_python_objects_is_refused(torch, tmp_path):
    content = torch.load(FOLDER / "teacher.ckpt", weights_only=True)
    torch.save({**content, "options": argparse.Namespace(a=1)}, tmp_path / "a.ckpt")
    assert refused(tmp_path / "a.ckpt", "teacher", tmp_path, "unsafe")


@pytest.mark.parametrize(
    "source, kind",
    [
        ("teacher.safetensors", "offline"),
        ("elf_star.safetensors", "online"),
        ("langflow", "teacher"),
    ],
)
def test_the_wrong_kind_is_refused(source, kind, tmp_path):
    assert refused(FOLDER / source, kind, tmp_path, f"not {kind}")


def test_an_existing_run_is_not_overwritten(tmp_path):
    run = shutil.copytree(STORED_TEACHER, tmp_path / "run")
    assert import_run(FOLDER / "teacher.safetensors", "teacher", run).is_refusal("exists")
    assert fpf.load_run(run).manifest == fpf.load_run(STORED_TEACHER).manifest


def test_a_checkpoint_whose_settings_hold_a_defaultdict_is_read(tmp_path):
    torch = pytest.importorskip("torch")
    content = torch.load(ROOT / "tests/reference/online.ckpt", weights_only=False)
    cache = collections.defaultdict(dict, {"now": {("%H",): "12"}})
    torch.save(content | {"hyper_parameters": {"resolver_cache": cache}}, tmp_path / "hydra.ckpt")
    found, expected = (
        fpf.import_checkpoint(file, kind="online")
        for file in (tmp_path / "hydra.ckpt", ROOT / "tests/reference/online.ckpt")
    )
    assert found.metadata.digest == expected.metadata.digest


def test_langflows_settings_are_downloaded_with_its_weights(tmp_path, monkeypatch):
    released = ROOT / "tests/reference/langflow"

    def download(model, filename, revision):
        return shutil.copy(released / filename, tmp_path)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    run = fpf.import_checkpoint("someone/langflow", kind="langflow")
    assert (
        run.manifest["length"] == json.loads((released / "config.json").read_text())["model_length"]
    )
