"""Transactions on several ranks. ranks.py has the cases. On a GPU they cause about 80 faults."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import gpu
import pytest

if not importlib.util.find_spec("torch"):
    pytest.skip("it needs PyTorch", allow_module_level=True)

PROGRAM = Path(__file__).with_name("ranks.py")
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
# On a GPU, no collective may wait long for a lost peer.
DEADLINE = {"RELIGHT_DEADLINE_MS": "3000"}
BAD_BATCHES = "ddp", "fsdp"
PHASES = "ddp-phases", "fsdp-phases", "during-a-recovery"
SETTINGS = "ddp-views", "ddp-static", "fsdp-accumulated"
OTHERS = "freed-early", "communicators", "second-try", "other-exception", "between-steps", "hang"
TRAINERS = "hugging-face", "lightning"


def run(command, cases, ranks, **environment):
    job = subprocess.run(
        [sys.executable, *command, *cases],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count(" passed ") == len(cases) * ranks
    return job.stdout


def test_eight_ranks_stay_together(simulator):
    run([PROGRAM, "--fork", "8"], (*BAD_BATCHES, "ddp-phases", "during-a-recovery"), 8)


def test_other_settings_and_failures(simulator):
    run([PROGRAM, "--fork", "3"], ("fsdp-phases", *SETTINGS, *OTHERS), 3)


def test_trainers_skip_together(simulator):
    if not all(map(importlib.util.find_spec, ["transformers", "lightning"])):
        pytest.skip("it needs transformers and Lightning")
    run([*TORCHRUN, PROGRAM, "gloo"], TRAINERS, 2)


def test_torchrun_takes_over_when_a_rank_cannot_recover(simulator):
    printed = run([*TORCHRUN, "--max-restarts=1", PROGRAM, "gloo"], ["unrecoverable"], 2)
    assert "rank 0 stops" in printed and "rank 1 stops" in printed


@pytest.mark.parametrize(
    ("backend", "cases"),
    [("nccl", it) for it in (("ddp", "watchdog"), ("fsdp",), PHASES, SETTINGS, OTHERS, TRAINERS)]
    + [("gloo", ("ddp",))],
)
def test_two_ranks_on_a_gpu(backend, cases):
    if gpu.is_simulated():
        pytest.skip("it needs a GPU")
    run([*TORCHRUN, PROGRAM, backend], cases, 2, **DEADLINE)
