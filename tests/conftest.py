"""What the tests share: two CPU devices, a command line, and smoke runs that are trained once."""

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
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later ones abort on this flag.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
# Several workers, and their children, share each GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if not shutil.which("nvidia-smi") and importlib.util.find_spec("libtpu") is None:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")

import filelock
import hypothesis
import jax
import pytest

from fixedpoint_flow import main

ROOT = Path(__file__).parent.parent
jax.config.update("jax_num_cpu_devices", 2)
gc.set_threshold(50_000, 20)  # Tracing makes millions of objects, and few of them are garbage.
hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_runtest_setup(item):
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


def spawn(*arguments, program=("-m", "fixedpoint_flow.main"), **environment):
    """Starts the command line, or another Python program, in a process of its own."""
    return subprocess.Popen(
        [sys.executable, *program, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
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
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(scope="session")
def smoke(shared_folder):
    """Runs an experiment's smoke preset in the workdir that all tests share."""

    def run(experiment, *arguments):
        with filelock.FileLock(shared_folder / "smoke.lock"):
            workdir = shared_folder / "smoke"
            return cli(f"--config={experiment}:smoke", f"--workdir={workdir}", *arguments)

    return run


@pytest.fixture(scope="session")
def online(smoke):
    """The folder of the smoke preset's online student."""
    return smoke("online").folder


@pytest.fixture(scope="session")
def teacher(smoke):
    """The folder of its teacher."""
    return smoke("teacher").folder


@pytest.fixture(scope="session")
def prompted(smoke):
    """The folder of the best chain's last stage, trained with prompts."""
    return smoke("prompted", "--config.compute.checkpoint_every=50").folder
