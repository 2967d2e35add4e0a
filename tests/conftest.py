"""What the tests share: two CPU devices, a command line, and runs that are trained once.

Training one of our stages takes ten seconds or more however few its steps, most of them in tracing
and compiling. So a test takes the first of these that serves it:

1. a stored run, which is tiny and has learnt nothing (`STORED_TEACHER`, the fixture `on_stored`);
2. the experiment `BIGRAM`, for what any stage goes through;
3. a shared run, which has learnt the Markov chain (`teacher`, `online`, `prompted`, `trained`);
4. a training of its own, with `UNWATCHED` and `UNMATCHED` unless it tests what they turn off.
"""

import contextlib
import gc
import importlib.metadata
import importlib.util
import io
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

# The networks here are tiny, so compiling is most of the time. Child processes inherit this.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later ones abort on the first.
    _FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", _FLAGS)
# Several workers, and their children, share each GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if not shutil.which("nvidia-smi") and importlib.util.find_spec("libtpu") is None:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")

import filelock
import hypothesis
import jax
import pytest
from matplotlib.figure import Figure

import fixedpoint_flow as fpf
from fixedpoint_flow import main
from fixedpoint_flow.training import reuse

ROOT = Path(__file__).parent.parent
BIGRAM = ROOT / "tests/bigram.py"
RELEASE_1 = ROOT / "tests/stored/release_1"
STORED_RUNS = json.loads((RELEASE_1 / "runs.json").read_text())
STORED_TEACHER = RELEASE_1 / STORED_RUNS["teacher"]["folder"]
STORED_ONLINE = RELEASE_1 / STORED_RUNS["online"]["folder"]
UNWATCHED, UNMATCHED = "--config.compute.watch.times=0", "--config.eval.match_entropy=False"
_PROGRAM = reuse._program

jax.config.update("jax_num_cpu_devices", 2)
gc.set_threshold(50_000, 20)  # Tracing makes millions of objects, and few of them are garbage.
hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks as slow every test that needs a shared run."""
    for item in items:
        if "once" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)


def _program_of_own_code(experiment, name, vocab_size):
    """Tracing a stage for its fingerprint takes seconds, and only an edit can change ours."""
    return _PROGRAM(experiment, name, vocab_size) if experiment.has_own_code(name) else "unedited"


def pytest_runtest_setup(item):
    reuse._program = _PROGRAM if item.get_closest_marker("fingerprints") else _program_of_own_code
    if item.get_closest_marker("cpu") and jax.default_backend() != "cpu":
        pytest.skip("run it with JAX_PLATFORMS=cpu")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def folder(self):
        assert self.status == 0, self.err
        return Path(self.out.splitlines()[-1])

    def is_refusal(self, *words):
        lines = self.err.splitlines()
        assert self.status == 1 and len(lines) == 1 and lines[0].startswith("error: "), self.err
        assert all(word in self.err for word in words), self.err
        return not self.out


def cli(*arguments):
    """Runs the command line in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main.main(["main", *map(str, arguments)])
    return Outcome(status, out.getvalue(), err.getvalue())


def as_flags(*settings):
    return [f"--config.{setting}" for setting in settings]


def spawn(*arguments, program=("-m", "fixedpoint_flow.main"), **environment):
    """Starts the command line, or another Python program, in a process of its own."""
    paths = environment.pop("PYTHONPATH", str(ROOT)), os.environ.get("PYTHONPATH")
    return subprocess.Popen(
        [sys.executable, *program, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    out, err = process.communicate(timeout=1800)
    return Outcome(process.returncode, out, err)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, finish(process).err
        time.sleep(0.002)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def unfinish(folder):
    """Makes a run as it would be had it been killed just after its last checkpoint."""
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"digest": None}))
    shutil.rmtree(folder / "weights")
    return folder


@pytest.fixture
def caplog(caplog, monkeypatch):
    """The command line sends our log to stderr alone."""
    monkeypatch.setattr(logging.getLogger("fixedpoint_flow"), "propagate", True)
    return caplog


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One folder for all the workers of a test run."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache(shared_folder):
    cache = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(shared_folder / "compiled"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.03"
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.03)


@pytest.fixture(autouse=True)
def _blank_figures(request, monkeypatch):
    """Rendering a report's figures takes seconds, so only tests marked `draws` do it."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


@pytest.fixture(scope="session")
def once(shared_folder):
    """Gives the path that `make(workdir)` returns, and calls it once for all the workers.

    Each name has its own workdir and lock. Tests read these workdirs, and train in copies.
    """

    def made(name, make):
        record = shared_folder / f"{name}.path"
        with filelock.FileLock(shared_folder / f"{name}.lock"):
            if not record.exists():
                record.write_text(str(make(shared_folder / name)))
        return Path(record.read_text())

    return made


@pytest.fixture(scope="session")
def online(once):
    """The folder of the smoke preset's online student, watched and scored as a user's would be."""
    return once("smoke", lambda path: cli("--config=online:smoke", f"--workdir={path}").folder)


@pytest.fixture(scope="session")
def teacher(online):
    """The folder of that student's teacher."""
    return online.parent / json.loads((online / "manifest.json").read_text())["teacher"]["id"]


@pytest.fixture(scope="session")
def prompted(once):
    """The folder of the default pipeline's last stage, trained with prompts."""
    brief = as_flags("teacher.eval_steps=(1,)", "online.eval_steps=(1,)")
    job = "--config=prompted:smoke", "--config.compute.checkpoint_every=190", UNWATCHED, *brief
    return once("prompted", lambda path: cli(*job, f"--workdir={path}").folder)


@pytest.fixture(scope="session")
def trained(once):
    """Gives the folder of an experiment's last stage in the smoke preset, without scores."""

    def folder(name):
        unwatched = {"compute.watch.times": 0}
        return once(name, lambda path: fpf.train(f"{name}:smoke", unwatched, workdir=path).path)

    return folder


@pytest.fixture
def smoke(online, tmp_path):
    """Runs an experiment's smoke preset in this test's own copy of the workdir of `online`."""
    workdir = shutil.copytree(online.parent, tmp_path / "runs")

    def run(experiment, *flags, reusing=()):
        for folder in reusing:
            shutil.copytree(folder, workdir / folder.name)
        return cli(f"--config={experiment}:smoke", f"--workdir={workdir}", UNWATCHED, *flags)

    return run


@pytest.fixture
def on_stored(tmp_path, monkeypatch):
    """Runs an experiment among copies of release 1's runs, with the settings of those named."""
    monkeypatch.chdir(shutil.copytree(RELEASE_1, tmp_path / "stored"))

    def run(experiment, names, *flags):
        settings = dict.fromkeys(s for name in names for s in STORED_RUNS[name]["settings"])
        job = f"--config={experiment}:smoke", "--workdir=.", UNWATCHED, UNMATCHED
        return cli(*job, *as_flags(*settings), *flags)

    return run
