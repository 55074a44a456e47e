"""What a transaction costs, and what it saves: python3 benches/training.py MEASUREMENT...

cost-small   a step of GPT-2 small, plain and in a transaction
cost-large   the same at ten times the parameters, which needs an 80 GB GPU
cost-host    the large model, with the copy in 15 GB of host memory
restart-1    from a fault to the next finished step, beside a restart by torchrun; 10 faults
restart-2    the same on two ranks of DDP, which can share a GPU; 10 faults
agreement    the vote of a thousand ranks, as threads of this machine; it needs no GPU

It needs relight, PyTorch and transformers. Each figure is a median.
"""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import relight

# The process that torchrun starts again is a plain one.
IS_RESTARTED = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
if not IS_RESTARTED:
    relight.enable()

import torch
import torch.distributed as dist

# The rows of a batch of 1024 tokens each, and what differs from GPT-2 small.
SMALL: tuple[int, dict[str, int]] = 16, {}
LARGE = 4, {"n_layer": 38, "n_embd": 1600, "n_head": 25}
# Ranks that share a GPU talk through sockets, where larger gradients would take most of the time.
TINY = 16, {"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 4096}
TRIALS = 3
THOUSAND, PROCESSES, VOTES = 1000, 8, 50


class Training:
    def __init__(self, rows: int, sizes: dict[str, int]) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        config = GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes)
        with torch.device("cuda"):
            self.model = GPT2LMHeadModel(config)
            self.tokens = torch.randint(config.vocab_size, (rows, 1024))
        if dist.is_initialized() and dist.get_world_size() > 1:
            self.model = torch.nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.bad_labels = self.tokens.clone()
        self.bad_labels[0, 5] = config.vocab_size + 5

    def step(self, labels: Callable[[], torch.Tensor] | None = None) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = self.model(self.tokens, labels=labels() if labels else self.tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def transaction(self, **options: Any) -> Callable[..., None]:
        return relight.torch.transaction(self.model, self.optimizer, **options)(self.step)


def milliseconds(step: Callable[[], None], count: int) -> float:
    """Of each of `count` steps, with no wait between them. One more first fills the GPU's queue."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    start.record()
    for _ in range(count):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end) / count)


def cost(size: tuple[int, dict[str, int]], turns: int, count: int, on_host: bool = False) -> None:
    torch.cuda.empty_cache()
    training = Training(*size)
    steps, peaks = (training.step, training.transaction(on_host=on_host)), []
    for step in steps:
        torch.cuda.reset_peak_memory_stats()
        milliseconds(step, 1)
        peaks.append(torch.cuda.max_memory_allocated() / 1e9)
    times = [[milliseconds(step, count) for step in steps] for _ in range(turns)]
    plain, ours = map(median, zip(*times, strict=True))
    parameters = sum(it.numel() for it in training.model.parameters()) / 1e6
    print(
        f"{parameters:.0f} M parameters, with the copy on the {'host' if on_host else 'GPU'}: "
        f"{ours:.1f} ms a step and {peaks[1]:.2f} GB; plain {plain:.1f} ms and {peaks[0]:.2f} GB; "
        f"{ours / plain:.3f}x",
        flush=True,
    )


def restart(ranks: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        options = [f"--nproc-per-node={ranks}", "--max-restarts=1"]
        command = [*torchrun, *options, __file__, "--rank", folder]
        job = subprocess.run(command, capture_output=True, text=True, check=False)
    if job.returncode:
        sys.exit(job.stdout + job.stderr)
    lines = (line.split()[1:] for line in job.stdout.splitlines() if line.startswith("seconds "))
    seconds = {kind: median(map(float, times)) for kind, *times in lines}
    for kind in "passing-fault", "bad-batch":
        ours, plain = seconds[kind], seconds["restart"]
        print(
            f"{ranks} rank(s), {kind}: {ours:.2f} s; a restart {plain:.1f} s; "
            f"{plain / ours:.1f}x sooner",
            flush=True,
        )


def join_job() -> int:
    store, rank, size = next(dist.rendezvous("env://"))
    if size > torch.cuda.device_count():
        # NCCL lets ranks share a GPU only if it takes them to be on different machines.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    # The store of torchrun still has the addresses of the ranks before a restart.
    store = dist.PrefixStore(str(IS_RESTARTED), store)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size)
    return int(rank)


def as_rank(folder: str) -> None:
    """Each time runs from the start of the step that faults. The last rank has the faults."""
    rank = join_job()
    is_faulty = rank == dist.get_world_size() - 1
    training = Training(*(SMALL if dist.get_world_size() == 1 else TINY))
    parts = training.model, training.optimizer
    checkpoint, began = f"{folder}/checkpoint", f"{folder}/began"

    def report(kind: str, times: list[float]) -> None:
        if is_faulty:
            print("\nseconds", kind, *times, flush=True)

    def labels(faults: int) -> Callable[[], torch.Tensor]:
        bad = [training.bad_labels] * faults * is_faulty
        return lambda: bad.pop() if bad else training.tokens

    def trial(faults: int) -> float:
        step()
        start = time.time()
        try:
            step(labels(faults))
        except relight.KernelFault:
            step()
        return time.time() - start

    if IS_RESTARTED:
        for part, state in zip(parts, torch.load(checkpoint, "cuda"), strict=True):
            part.load_state_dict(state)
        training.step()
        torch.cuda.synchronize()
        report("restart", [time.time() - torch.load(began)])
        dist.destroy_process_group()
        # NCCL's monitor has found the last run's failure in the store, and would hold up the exit.
        os._exit(0)
    step = training.transaction()
    step()
    if rank == 0:
        torch.save([part.state_dict() for part in parts], checkpoint)
    report("passing-fault", [trial(1) for _ in range(TRIALS)])
    report("bad-batch", [trial(2) for _ in range(TRIALS)])
    if is_faulty:
        torch.save(time.time(), began)
    try:
        training.step(labels(1))
        torch.cuda.synchronize()
    finally:
        # The quickest end that a failed rank can have.
        os._exit(1)


def voters(port: int) -> None:
    from relight.torch._ranks import vote

    def voter(store: Any) -> None:
        for number in range(VOTES):
            assert vote(store, number, THOUSAND)

    stores = [dist.TCPStore("127.0.0.1", port) for _ in range(THOUSAND // PROCESSES)]
    with ThreadPoolExecutor(len(stores)) as pool:
        list(pool.map(voter, stores))


def agreement() -> None:
    # PyTorch would ask a name server about each connection.
    os.environ["RES_OPTIONS"] = "attempts:0"
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    with multiprocessing.get_context("fork").Pool(PROCESSES) as pool:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        start = time.process_time()
        pool.map(voters, [store.port] * PROCESSES, chunksize=1)
        # The voters share this machine's cores, so the time that passes would be mostly theirs.
        busy = (time.process_time() - start) / VOTES
    print(f"A vote of {THOUSAND} ranks keeps the store's thread busy for {busy * 1e3:.0f} ms")


MEASUREMENTS: dict[str, Callable[[], None]] = {
    "cost-small": lambda: cost(SMALL, turns=3, count=5),
    "cost-large": lambda: cost(LARGE, turns=2, count=2),
    "cost-host": lambda: cost(LARGE, turns=1, count=2, on_host=True),
    "restart-1": lambda: restart(1),
    "restart-2": lambda: restart(2),
    "agreement": agreement,
}

if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--rank", folder]:
            as_rank(folder)
        case [*names] if names and MEASUREMENTS.keys() >= {*names}:
            for name in names:
                MEASUREMENTS[name]()
        case _:
            sys.exit(__doc__)
