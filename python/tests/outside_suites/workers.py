"""Runs every shard of every suite in every variant, side by side."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from . import journal

HERE = Path(__file__).resolve().parent

ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # cuBLAS gives the same bits on each run only with a fixed workspace.
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}


@dataclass(frozen=True)
class Suite:
    name: str
    module: str
    """The worker's program."""
    shards: int
    variants: tuple[str, ...]
    fewest: int
    """How many cases must pass, and be compared."""


def run(suites, folder, seconds):
    """Returns, for each suite, each shard's journals by variant.

    Workers are stopped after `seconds`. Their journals and their output stay in `folder`.
    """
    started, workers = time.time(), {}
    try:
        for suite in suites:
            for shard in range(suite.shards):
                for variant in suite.variants:
                    path = folder / f"{suite.name}-{shard}-{variant}.jsonl"
                    workers[suite, shard, variant] = path, _start(suite, shard, variant, path)
        for _, process in workers.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(started + seconds - time.time())
        statuses, ended = {key: it.poll() for key, (_, it) in workers.items()}, time.time()
    finally:
        _stop([process for _, process in workers.values()])
    journals = {suite: [{} for _ in range(suite.shards)] for suite in suites}
    for key, (path, _) in workers.items():
        suite, shard, variant = key
        journals[suite][shard][variant] = journal.read(path, statuses[key], started, ended)
    return journals


def _start(suite, shard, variant, path):
    command = [sys.executable, "-m", suite.module, variant, path, str(shard), str(suite.shards)]
    if variant in journal.WITH_DROP_IN:
        command = [sys.executable, "-m", "relight", "run", "--", *command]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    search = [HERE / "startup", HERE.parent, *map(os.path.abspath, filter(None, inherited))]
    path.write_text("")
    with path.with_suffix(".log").open("w") as output:
        return subprocess.Popen(
            command,
            cwd=path.parent,
            env=os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, search))},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def _stop(processes):
    """Ends the workers that are still running, with the processes that they have started."""
    for number in signal.SIGTERM, signal.SIGKILL:
        running = [it for it in processes if it.poll() is None]
        for process in running:
            os.killpg(process.pid, number)
        for process in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
