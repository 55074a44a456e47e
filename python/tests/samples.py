"""Choosing the manual's samples for a test, and the fixtures that run them."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from textwrap import dedent

import gpu
import manual
import pytest
from manual import ROOT

from relight._dropin import NATIVE

# These blocks are output, diagrams and other programs' settings. The crate's tests have the samples
# in Rust and C, and .ci/ship builds the README's.
OTHER_LANGUAGES = {"text", "mermaid", "yaml", "ini", "rust", "c", "cpp"}

SAMPLES = [sample for page in manual.MANUAL for sample in manual.samples(page)]
COVERED = set()
CPU_FOR_CUDA = Path(__file__).with_name("cpu_for_cuda.py")


def covers(page, *snippets):
    """Runs a test with each `sample` of the page that has one of the snippets in it."""
    page = page if page == "README.md" else f"docs/{page}"
    cases = []
    for snippet in snippets:
        found = [it for it in SAMPLES if it.page == page and snippet in it.text]
        found = [it for it in found if it.language not in OTHER_LANGUAGES]
        COVERED.update(found)
        cases += [it.text for it in found] or [LookupError(f"{page} has no sample with {snippet}")]
    ids = [Path(page).stem.lower()] * len(cases)
    return pytest.mark.parametrize("sample", cases, ids=ids, indirect=True)


def commands(page, *snippets):
    """The commands that a test runs beside its own sample."""
    page = [it for it in manual.samples(f"docs/{page}") if it.language == "sh"]
    found = [it for it in page if any(snippet in it.text for snippet in snippets)]
    COVERED.update(found)
    return [it.text for it in found]


@pytest.fixture
def sample(request):
    if isinstance(request.param, LookupError):
        raise request.param
    return request.param


def needs_a_gpu():
    if gpu.is_simulated():
        pytest.skip("it needs a GPU")


def needs_packages(*names):
    for name in names:
        if not importlib.util.find_spec(name):
            pytest.skip(f"it needs {name}")


def needs_program(name):
    if not shutil.which(name):
        pytest.skip(f"it needs {name}")


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs a command in a folder that looks like a built checkout, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    Path("examples").symlink_to(ROOT / "examples")
    Path("target/release").mkdir(parents=True)
    Path("target/release/relight").symlink_to(NATIVE / "relight")

    def run(command, status=0, typed=""):
        done = subprocess.run(
            ["sh", "-c", command],
            input=typed,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
            check=False,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    return run


@pytest.fixture(params=["tensors-on-cpu", "gpu"])
def pytorch(request):
    """The command that runs a PyTorch program. Only one of the two cases runs on any machine."""
    needs_packages("torch")
    if request.param == "gpu":
        needs_a_gpu()
        return [sys.executable]
    request.getfixturevalue("simulator")
    return [sys.executable, str(CPU_FOR_CUDA)]


@pytest.fixture
def run(shell):
    """Runs a Python sample between the code that gives it its names and the code that checks it."""

    def run(*parts, python=(sys.executable,)):
        Path("sample.py").write_text("".join(map(dedent, parts)))
        # Only the sample's own output is wanted, and not the driver's lines or any warnings.
        return shell(f"{shlex.join(python)} sample.py 2>errors || {{ cat errors; false; }}")

    return run
