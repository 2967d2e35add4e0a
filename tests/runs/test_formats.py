"""What a release has stored must open in every later one. Never rewrite `tests/stored`."""

import json
import shutil

import jax
import numpy as np
import pytest
from conftest import ROOT, UNMATCHED, UNWATCHED, cli, unfinish

import fixedpoint_flow as fpf
from fixedpoint_flow.data import splits
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.runs import checkpoints

STORED = ROOT / "tests" / "stored" / "format_1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_a_stored_token_store_opens():
    store = stores.open_store(STORED / "store")
    assert store.tokenizer.decode([store.tokens[:8]]) == [EXPECTED["first_words"]]
    split = splits.at_end(store)
    assert (len(split.train), len(split.test)) == tuple(EXPECTED["split"])


@pytest.mark.slow
def test_a_stored_run_computes_what_it_did():
    run = fpf.load_run(STORED / EXPECTED["run"])
    x = np.linspace(-1, 1, 16, dtype=np.float32).reshape(1, 4, 4)
    np.testing.assert_allclose(run.model.denoise(x, 0.3, -x), EXPECTED["denoise"], atol=1e-5)
    assert len(run.texts(fpf.generate(jax.random.key(0), run, 2, num_steps=1))) == 2


@pytest.mark.slow
@pytest.mark.cpu
def test_a_stored_unfinished_run_is_found_and_resumed(tmp_path):
    folder = unfinish(shutil.copytree(STORED, tmp_path / "runs") / EXPECTED["run"])
    step = checkpoints.saved_steps(folder)[0]
    flags = f"--workdir={folder.parent}", f"--config.data.source={folder.parent / 'store'}"
    outcome = cli(*EXPECTED["flags"], *flags, UNWATCHED, UNMATCHED)
    assert outcome.folder == folder and f"at step {step}" in outcome.err
    ours, stored = (fpf.load_run(path).model.params for path in (folder, STORED / folder.name))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), ours, stored)


@pytest.mark.parametrize(
    "folder, file", [("store", "store.json"), (EXPECTED["run"], "manifest.json")]
)
def test_a_later_format_asks_for_an_upgrade(folder, file, tmp_path):
    record = json.loads((STORED / folder / file).read_text())
    (tmp_path / file).write_text(json.dumps(record | {"format": 99}))
    with pytest.raises(ValueError, match="format 99.*upgrade"):
        (stores.open_store if folder == "store" else fpf.load_run)(tmp_path)


def test_a_url_is_no_run():
    with pytest.raises(ValueError, match="is a URL"):
        fpf.load_run("gs://bucket/runs/online")


def test_a_damaged_manifest_names_its_field(tmp_path):
    record = json.loads((STORED / EXPECTED["run"] / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(record | {"length": "long"}))
    with pytest.raises(ValueError, match="is damaged: the manifest's length must be"):
        fpf.load_run(tmp_path)
